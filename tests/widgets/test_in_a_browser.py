import os
import random
import re
from pathlib import Path

import pytest
import tiny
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
    "gpt2nb.errors.notice('A guess.')\ngpt2nb.widgets.compare(run, tiny.finetune(steps=2))",
    """import time
class Endless(gpt2nb.LanguageModel):
    def stream_reply(self, conversation, message, **options):
        yield f'Re: {message}'
        while message == 'first':
            time.sleep(0.05)
gpt2nb.widgets.chat(Endless(tiny.module(), tiny.tokenizer()))""",
    """wordy = tiny.model()
wordy.add_tokens(['Incomprehensibilities'])
gpt2nb.widgets.inspector(wordy, wordy, text='Incomprehensibilities' * 20)""",
    "gpt2nb.widgets.playground(tiny.model(), prompt='a line\\n' * 80)",
    """import shutil
for number in range(15):
    shutil.copytree(run.out, f'many/a_long_name_for_the_folder_of_a_run_that_is_one_of_many_{number}')
varied = {'lr': 1e-3, 'batch_size': 2, 'weight_decay': 0.2, 'context': 16, 'seed': 1, 'lora': 2, 'dropout': 0.2}
gpt2nb.widgets.compare('many', tiny.finetune(start=tiny.model(n_layer=1, n_embd=16), steps=2, **varied))""",
]
SLOW_CONNECTION = """() => {
    const send = WebSocket.prototype.send;
    WebSocket.prototype.send = function (data) { setTimeout(() => send.call(this, data), 300) };
}"""
WIDER_THAN_ITS_CELL = """output => [...output.querySelectorAll('.jp-OutputArea-output')].some(
    each => each.scrollWidth > each.clientWidth + 1)"""
TABLES_OVERLAP = """output => {
    const boxes = [...output.querySelectorAll('table')].map(each => each.getBoundingClientRect());
    return boxes.some(a => boxes.some(
        b => a !== b && a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom));
}"""
HIDES_A_PART = """output => [...output.querySelectorAll('table')].some(
    each => each.getBoundingClientRect().right > output.getBoundingClientRect().right + 1)"""
SHOWS_ITS_END = """text => {
    const box = text.parentElement;
    const is_too_long = box.scrollHeight > box.clientHeight;
    return is_too_long && text.getBoundingClientRect().bottom <= box.getBoundingClientRect().bottom + 1;
}"""


@pytest.fixture
def expect():
    expect = pytest.importorskip("playwright.sync_api").expect
    if not chromium():
        pytest.skip("needs Chromium on the PATH")
    expect.set_options(timeout=120_000)
    return expect


@pytest.mark.parametrize("version", [7, 8])
def test_fifty_bursts_of_typing_arrive_whole_once_and_in_order(version, expect, tmp_path, request):
    environment = {}
    if version == 7:
        prefix = request.config.getoption("ipywidgets7") or pytest.skip("needs --ipywidgets7")
        packages = next(Path(prefix).glob("lib/*/site-packages"))
        paths = os.pathsep.join(map(str, (packages, tiny.ROOT / "tests", tiny.ROOT)))
        environment = {"PYTHONPATH": paths, "JUPYTER_PATH": f"{prefix}/share/jupyter"}
    draw = random.Random(0)
    messages = [f"{number // 2} the {draw.choice(tiny.ANIMALS[:2])}" for number in range(50)]  # some come twice
    with jupyterlab(tmp_path, environment=environment) as lab:
        start = "import gpt2nb, ipywidgets, tiny\nprint(ipywidgets.__version__)\n"
        lab.open("chat.ipynb", start + "gpt2nb.widgets.chat(tiny.model(), min_new_tokens=30, max_new_tokens=30)")
        chat = lab.run(0)
        expect(chat).to_contain_text(re.compile(rf"^{version}\.\d"))
        box = chat.get_by_label("Message")
        box.click()
        lab.page.evaluate(SLOW_CONNECTION)
        keyboard = lab.page.keyboard
        for number, message in enumerate(messages):
            keyboard.type(message, delay=draw.choice([0, 0, 20]))
            if number % 7 == 1:  # with the caret in the middle, as after mending a typo
                keyboard.press("ArrowLeft")
            if number % 7 == 2:
                chat.get_by_role("button", name="Send").click()
            else:
                keyboard.press("Enter")
        keyboard.type("a draft")
        expect(chat.locator("[style*='flex-end']")).to_have_text(messages)
        expect(chat.get_by_role("button", name="Reset")).to_be_enabled()
        expect(box).to_have_value("a draft")


def test_the_widgets_in_jupyterlab(expect, tmp_path):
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

        (chat := lab.run(4)).get_by_label("Message").fill(NASTY)
        chat.get_by_label("Message").press("Enter")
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

        expect((comparison := lab.run(7)).get_by_role("note").first).to_have_text("A guess.")
        expect(comparison).to_contain_text("unfinished")
        assert not comparison.locator("[data-mime-type$='stderr']").count()

        box = (endless := lab.run(8)).get_by_label("Message")
        box.fill("first")
        box.press("Enter")
        expect(endless).to_contain_text("Re: first")
        box.fill(NASTY)
        box.press("Enter")
        expect(waiting := endless.locator("[data-waiting] > div")).to_have_text([NASTY])
        lab.command("notebook:interrupt-kernel")
        expect(endless.locator("[style*='align-self']")).to_have_text(["first", "Re: first", NASTY, f"Re: {NASTY}"])
        expect(endless).to_contain_text("cut short")
        expect(waiting).to_have_count(0)

        lab.page.set_viewport_size({"width": 1280, "height": 1400})
        expect((wide := lab.run(9)).locator("table")).to_have_count(4)
        assert not wide.evaluate(TABLES_OVERLAP)

        (long := lab.run(10)).get_by_role("button", name="Write").click()
        expect(long).to_contain_text("Not checked")
        assert long.locator("[dir=auto]").evaluate(SHOWS_ITS_END)

        expect(many := lab.run(11)).to_contain_text("weight_decay")
        assert not many.evaluate(HIDES_A_PART)

        lab.page.set_viewport_size({"width": 700, "height": 1400})
        lab.page.wait_for_timeout(1000)
        assert [index for index in range(len(CELLS)) if lab.output(index).evaluate(WIDER_THAN_ITS_CELL)] == []
        assert lab.page.evaluate("window.hacked") is None and not lab.page.locator("mjx-container").count()
