import html
import random
import re

import pytest
import tiny
import torch
from live_browser import chromium, jupyterlab

import gpt2nb
from gpt2nb.memory.forecast.text_tracing import _cached_trace
from gpt2nb.widgets.charts import timeline_chart

OWN = """import gpt2nb, tiny, torch
from torch import nn
net = nn.Sequential(nn.Linear(64, 256), nn.GELU())
net.add_module('$out$ <b>', nn.Linear(256, 1))
data, loss = torch.randn(64, 32, 64), lambda net, x: net(x).square().mean()
"""
NASTY = "<img src=x>$a$ \\(b\\) <script>window.hacked = 1</script>"
CELLS = [
    OWN + "gpt2nb.widgets.planner('gpt2-medium', machine='colab-t4', batch_size=32)",
    "gpt2nb.widgets.planner(net, data, loss, batch_size=16, workers=0, device='cpu')",
    "gpt2nb.widgets.profiler(gpt2nb.profile(tiny.model(), naive=True, workers=0, device='cpu'))",
    "%%memory\nw = torch.randn(600, 600, requires_grad=True)\n(torch.ones(8, 600) @ w).sum().backward()\nw.grad.shape",
    "%%memory\ngpt2nb.launch(lambda worker: len(torch.ones(2**27 * worker.rank)), workers=2, device='cpu');",
    f"%%memory memory=20MiB\nkept = []\nwhile True:\n    kept.append(net(data).mean())  # {NASTY}",
    f"kept = {{{NASTY[:22]!r}: kept}}\ngpt2nb.held()",
]


@pytest.mark.widgets
def test_the_timeline_holds_its_peak_long_enough_to_be_seen():
    found = gpt2nb.profile(tiny.model(), workers=0, device="cpu")
    chart = timeline_chart(found, found.peak)
    totals, edges = list(map(sum, zip(*(layer.y for layer in chart.layers)))), chart.layers[0].x
    at = totals.index(max(totals))
    assert max(totals) == pytest.approx(chart.top) and edges[at + 1] - edges[at] > found.seconds / 400
    assert edges[at] <= found.peak_time <= edges[at + 1]


@pytest.mark.widgets
def test_two_profiles_show_what_changed_by_part_and_by_line():
    def measure(rows):
        with gpt2nb.track() as measured:
            same = torch.ones(2**18, requires_grad=True)
            return measured, same, torch.ones(rows, 2**18)  # <b>

    before, after = measure(5)[0], measure(2)[0]
    changes = gpt2nb.widgets.profiler(before, after).changes.value
    text = html.unescape(re.sub("(<.*?>)+", " ", changes))
    assert re.search(r"6 MiB 3 MiB −3 MiB the peak 5 MiB 2 MiB −3 MiB ■ +other 5 MiB 2 MiB −3 MiB return .*<b>", text)
    assert "weights" not in text and "same = " not in text
    assert not gpt2nb.widgets.profiler(before).changes.value


@pytest.mark.widgets
def test_making_it_fit_keeps_the_longest_context_and_its_note_while_that_stands():
    model = tiny.model(n_positions=8192)
    settings = {"machine": "colab-t4", "batch_size": 1, "lora": 4}
    leanest = gpt2nb.plan(model, context=2048, memory="1MiB", **settings).peak
    assert {"context": 2048} in gpt2nb.plan(model, context=8192, memory=leanest, **settings).alternatives

    panel = gpt2nb.widgets.planner("gpt2-xl", machine="colab-t4")
    for _ in range(2):
        panel.make_it_fit.click()
        assert "adafactor" in panel.messages.value
    panel.controls["batch_size"].value = 2
    assert "changes what is learned" in panel.messages.value
    panel.controls["optimizer"].value = "adamw"
    assert not panel.messages.value


@pytest.mark.widgets
def test_no_slider_needs_a_new_trace():
    panel = gpt2nb.widgets.planner(tiny.model(n_embd=24), machine="binder", batch_size=4)
    traces = _cached_trace.cache_info().misses
    for name, value in (("context", 32), ("batch_size", 1), ("batch_size", 8), ("recompute", 1), ("loss_chunk", 32)):
        panel.controls[name].value = value
    assert _cached_trace.cache_info().misses == traces


def shown_call(panel):
    return html.unescape(re.sub("<.*?>", "", panel.call.value))


@pytest.mark.widgets
def test_the_planners_call_runs_in_the_users_own_names():
    def mean_square(net, x):
        return net(x).square().mean()

    def sgd(weights):
        return torch.optim.SGD(weights, 0.1)

    net, points, others = torch.nn.Linear(4, 1), torch.randn(32, 4), torch.randn(8, 4)
    settings = {"steps": 2, "workers": 0, "device": "cpu"}
    panel = gpt2nb.widgets.planner(net, points, mean_square, optimizer=sgd, validation=others, **settings)
    names = {"gpt2nb": gpt2nb, "net": net, "points": points, "others": others, "mean_square": mean_square, "sgd": sgd}
    exec(shown_call(panel), names)
    assert len(names["run"].losses) == 2 and "validation=others" in shown_call(panel)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gpt2nb.Notice")
def test_the_planners_call_trains_if_and_only_if_its_verdict_says_so():
    small = tiny.model(n_embd=64)
    settings = {"steps": 1, "workers": 0, "device": "cpu", "prompt": False}
    budget = gpt2nb.plan(small, batch_size=16, micro_batch=16, context=64, recompute=0, **settings).peak
    panel = gpt2nb.widgets.planner(small, memory=budget, **settings)
    draw, verdicts = random.Random(0), []
    for turn in range(16):
        with panel._quietly():  # one drawing for all the changes
            for name in ("batch_size", "context", "optimizer", "loss_chunk", "lora", "micro_batch"):
                options = range(len(panel.controls[name].options))
                panel.controls[name].index = options[-1] if draw.random() < 0.5 else draw.choice(options)
            panel.controls["step_in_backward"].value = turn % 4 == 0
        panel._redraw()
        names = {"gpt2nb": gpt2nb, "small": small, "data": [tiny.TEXT[0] * 30]}
        verdicts.append("✓" in panel.verdict.value)
        if verdicts[-1]:
            exec(shown_call(panel), names)
            assert len(names["run"].losses) == 1
        else:
            with pytest.raises(gpt2nb.OutOfMemory):
                exec(shown_call(panel), names)
    assert set(verdicts) == {True, False}


@pytest.mark.browser
def test_the_memory_views_in_jupyterlab(tmp_path):
    expect = pytest.importorskip("playwright.sync_api").expect
    if not chromium():
        pytest.skip("needs Chromium on the PATH")
    expect.set_options(timeout=120_000)
    with jupyterlab(tmp_path) as lab:
        lab.open("memory.ipynb", *CELLS)

        def slider(view, label):
            return view.locator(".widget-slider").filter(has=lab.page.get_by_text(label, exact=True))

        def drag(view, label, share):
            track = slider(view, label).locator(".slider")
            track.click(position={"x": share * track.bounding_box()["width"], "y": 2})

        planner = lab.run(0)
        expect(planner).to_contain_text(re.compile(r"Does not fit.*unmeasured.*recompute=24.*\+\d+%", re.DOTALL))
        planner.get_by_role("button", name="Make it fit").click()
        expect(planner).to_contain_text("Fits: ")
        taken, limit = map(float, re.search(r"Fits: (\S+) GiB of (\S+) GiB", planner.inner_text()).groups())
        assert limit - taken > 0.5

        own = lab.run(1)
        expect(own).to_contain_text(
            re.compile(r"\$out\$ <b>.*gpt2nb.train\(net, data, loss, .*micro_batch=16", re.DOTALL)
        )
        for batch, share in ((4, 2 / 8), (32, 5 / 8)):  # the micro-batch comes down with the batch, and stays
            drag(own, "batch", share)
            expect(own).to_contain_text(f"batch_size={batch},")
            expect(own.locator("pre")).to_contain_text("micro_batch=4")
            expect(slider(own, "micro-batch").locator(".widget-readout")).to_have_text("4")
        own.get_by_role("button", name="Measure").click()
        expect(own).to_contain_text("measured on this machine")

        planner.get_by_label("precision").select_option(label="fp16")
        planner.get_by_label("step in backward").check()
        expect(planner).to_contain_text("overflows in fp16")
        planner.get_by_role("button", name="Measure").click()

        profiler = lab.run(2)  # which runs only once that click has been dealt with
        expect(profiler.get_by_role("img", name="live tensors")).to_contain_text(re.compile(r"peak [\d.]+ MiB"))
        expect(profiler).to_contain_text(re.compile(r"512 × 257\s*loss: log_softmax"))
        expect(planner).to_contain_text("overflows in fp16")
        expect(planner).not_to_contain_text("these settings")

        expect(lab.run(3)).to_contain_text(
            re.compile(r"weights\s*1.37 MiB\s*gradients\s*1.37 MiB.*Size\(\[600", re.DOTALL)
        )
        expect(launched := lab.run(4)).to_contain_text("2 workers took up to")
        sizes = re.findall(r"([\d.]+) ([MG])iB with its runtime", launched.inner_text())
        first, second = (float(number) * (1024 if unit == "G" else 1) for number, unit in sizes)
        assert second - first == pytest.approx(512, abs=30) and "134217728" not in launched.inner_text()

        profiler.get_by_role("button", name="Lines").click()
        expect(profiler).to_contain_text(re.compile(r"What each line held.*MiB1gpt2nb.widgets.profiler", re.DOTALL))
        expect(failed := lab.run(5)).to_contain_text(f"{NASTY} ◀ stopped here")
        expect(failed).to_contain_text(re.compile(r"To save .*no_grad.*enough.*OutOfMemory", re.DOTALL | re.IGNORECASE))
        expect(lab.run(6)).to_contain_text(re.compile(r"kept\['<img src=x>\$a\$.*del kept", re.DOTALL))
        assert not lab.page.evaluate("window.hacked") and not lab.page.locator("img[src=x]").count()
        assert not lab.page.locator("mjx-container").count()
