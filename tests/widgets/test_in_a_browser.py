import re

import pytest
from live_browser import chromium, jupyterlab

pytestmark = pytest.mark.browser
NASTY = "<script>window.hacked = 1</script> & $x$"
CELLS = [
    "import gpt2nb, pathlib, tiny\ngpt2nb.widgets.planner('gpt2-medium', machine='colab-t4', batch_size=1)",
    "gpt2nb.widgets.planner(tiny.model(), batch_size=2)",
    f"""def until_told(event):
    if pathlib.Path('enough').exists():
        raise KeyboardInterrupt
run = tiny.finetune(steps=10**6, eval_every=20, workers=1, progress=True, prompt={NASTY!r}, on_event=until_told)""",
    f"gpt2nb.widgets.playground(tiny.model(), run, prompt={NASTY!r})",
    "gpt2nb.widgets.chat(run, max_new_tokens=8)",
    "gpt2nb.widgets.profiler(gpt2nb.profile(tiny.model(), workers=0))",
    f"gpt2nb.widgets.inspector(tiny.model(), run, text={NASTY!r})",
]
SLOW_CONNECTION = """() => {
    const send = WebSocket.prototype.send;
    WebSocket.prototype.send = function (data) { setTimeout(() => send.call(this, data), 400) };
}"""


def test_the_widgets_in_jupyterlab(tmp_path):
    expect = pytest.importorskip("playwright.sync_api").expect
    if not chromium():
        pytest.skip("needs Chromium on the PATH")
    expect.set_options(timeout=120_000)
    with jupyterlab(tmp_path) as lab:
        lab.open("widgets.ipynb", *CELLS)

        def drag(output, index, share):
            track = output.locator(".noUi-target").nth(index)
            track.click(position={"x": share * track.bounding_box()["width"], "y": 2})

        planner = lab.run(0)
        expect(planner).to_contain_text("Fits: ")
        drag(planner, 0, 0.75)  # the batch
        drag(planner, 2, 0.75)  # the micro-batch
        expect(planner).to_contain_text("Does not fit")
        planner.get_by_role("button", name="Make it fit").click()
        expect(planner).to_contain_text(re.compile("Fits: .*batch_size=64", re.DOTALL))

        (small := lab.run(1)).get_by_role("button", name="Measure").click()
        expect(small).to_contain_text("measured on this machine")

        status = (board := lab.run(2)).get_by_text(re.compile(r"^step [1-9][\d,]*, \d+%"))
        expect(status).not_to_have_text(status.inner_text())
        expect(board).to_contain_text(NASTY)
        expect(lab.page.locator(".jp-InputPrompt").nth(2)).to_contain_text("*")
        (tmp_path / "enough").touch()
        expect(board).to_contain_text("interrupted")
        expect(board.locator("img")).to_be_visible()
        expect(board).to_contain_text(NASTY)

        (playground := lab.run(3)).get_by_role("button", name="Write").click()
        expect(playground).to_contain_text("copied from the training data")
        expect(playground.locator(".widget-html-content").last).to_contain_text(NASTY)

        (chat := lab.run(4)).get_by_placeholder("Say something").fill(NASTY)
        chat.get_by_placeholder("Say something").press("Enter")
        expect(chat.locator("[style*='align-self']")).to_have_count(2)
        expect(chat).to_contain_text(NASTY)
        chat.get_by_role("button", name="Reset").click()
        expect(chat).not_to_contain_text(NASTY)

        moment = (profiler := lab.run(5)).get_by_text("The largest tensors")
        at_the_peak = moment.inner_text()
        drag(profiler, 0, 0.97)
        expect(moment).not_to_have_text(at_the_peak, use_inner_text=True)

        expect(inspector := lab.run(6)).to_contain_text(NASTY)
        drag(inspector, 0, 0.01)  # the temperature, to 0
        expect(inspector.get_by_text("cut", exact=True).first).to_be_visible()
        inspector.locator(".widget-vbox .widget-vbox > button").first.click()
        expect(inspector.get_by_placeholder("Any text")).not_to_have_value(NASTY)

        lab.page.evaluate(SLOW_CONNECTION)
        box, bubbles = chat.get_by_placeholder("Say something"), chat.locator("[style*='align-self']")
        for turn, (draft, rest) in enumerate([("", "the owl sees the fox"), ("the heron", " waits for the newt")]):
            box.press_sequentially(draft)
            box.blur()
            box.press("End")
            box.press_sequentially(rest)
            box.press("Enter")
            expect(bubbles.nth(2 * turn)).to_have_text(draft + rest)
            expect(box).to_have_value("")
            expect(bubbles).to_have_count(2 * turn + 2)
        assert lab.page.evaluate("window.hacked") is None and not lab.page.locator("mjx-container").count()
