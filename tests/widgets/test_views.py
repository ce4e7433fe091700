"""The views' state, without a browser. These run on ipywidgets 7 and 8."""

import json
import re
import threading
from html.parser import HTMLParser

import ipywidgets
import pytest
import tiny
from live_kernel import kernel, left_on_screen, shown

import gpt2nb
from gpt2nb import widgets
from gpt2nb.events import Event, History
from gpt2nb.memory.parts import COLOURS
from gpt2nb.widgets import dashboard
from gpt2nb.widgets.pieces import text_box
from gpt2nb.widgets.view import Subject

pytestmark = pytest.mark.widgets
NASTY = "<script>alert(1)</script> &amp; $x$ \\(y\\)"


def within(widget):
    return [widget, *(each for child in getattr(widget, "children", ()) for each in within(child))]


def html_of(widget):
    return "".join(each.value for each in within(widget) if isinstance(each, ipywidgets.HTML))


def assert_shown_as_typed(html):
    nodes, parser = [], HTMLParser()
    parser.handle_data = nodes.append
    parser.feed(html)
    assert NASTY in "".join(nodes) and "<script" not in html
    assert not any(re.search(r"\$.*\$|\\\(", node) for node in nodes)  # or MathJax would take it for a formula


class Parrot(gpt2nb.LanguageModel):
    def stream(self, prompt, **options):
        self.options = options
        return iter(NASTY)


@pytest.mark.slow
def test_the_planner_follows_its_controls_and_makes_it_fit():
    panel = widgets.planner("gpt2-medium", machine="colab-t4", batch_size=1)
    assert "Fits" in panel.verdict.value and all(COLOURS[part] in panel.bars.value for part in panel.plan.parts)
    panel.controls["batch_size"].value = panel.controls["micro_batch"].value = 32
    assert "Does not fit" in panel.verdict.value
    panel.make_it_fit.click()
    assert panel.plan.fits and panel.plan.settings["batch_size"] == 32 and not panel.messages.value
    panel.controls["model"].value = "gpt2-xl"
    panel.make_it_fit.click()
    assert "Fits" in panel.verdict.value and "changes what is learned" in panel.messages.value
    call = re.sub("<.*?>", "", panel.call.value).replace("&#x27;", "'").replace("run = gpt2nb.finetune", "gpt2nb.plan")
    assert eval(call.replace("data,", "machine='colab-t4',")).parts == panel.plan.parts


@pytest.mark.slow
def test_every_choice_of_the_planner_draws_or_explains():
    panel = widgets.planner(tiny.model())
    panel.controls["step_in_backward"].value = True
    for control in panel.controls.values():
        for option in getattr(control, "options", ()):
            control.value = option[1] if isinstance(option, tuple) else option
            assert ("<svg" in panel.curve.value) != bool(panel.messages.value)
    assert "overflows in fp16" in panel.messages.value


@pytest.mark.slow
def test_measure_draws_measured_beside_forecast():
    panel = widgets.planner(tiny.model(), machine="colab-t4", batch_size=2)
    panel.measure.click()
    assert "forecast for this machine" in panel.bars.value and "measured on this machine" in panel.bars.value


def test_the_profiler_moves_through_time_and_by_block():
    options = {"batch_size": 4, "context": 64, "workers": 0, "device": "cpu"}
    panel = widgets.profiler(*(gpt2nb.profile(tiny.model(), naive=naive, **options) for naive in (True, False)))
    naive, lean = panel.columns
    assert "256 × 257" in naive.tensors.value and all(phase in lean.chart.value for phase in ("forward", "backward"))
    naive.slider.value = 0
    assert "256 × 257" not in naive.tensors.value and "wte.weight" in naive.tensors.value
    panel.view.value = "Blocks"
    assert "block, at the peak" in lean.chart.value
    with pytest.raises(gpt2nb.Error, match="one or more profiles"):
        widgets.profiler("gpt2")


def test_the_playground_writes_side_by_side_and_marks_copies():
    run = tiny.finetune(data=["red fox"] * 40, steps=60, lr=1e-2, validation=0)
    panel = widgets.playground(base := tiny.model(), run)
    panel.controls["temperature"].value = 0
    panel.write.click()
    assert ">red fox</mark>" in panel.outputs[1].value and "<mark" not in panel.outputs[0].value
    assert gpt2nb.display.html_text(base.generate(temperature=0, max_new_tokens=60)) in panel.outputs[0].value
    for data in (None, ["red fox", "owl"]):
        reopened = widgets.playground(gpt2nb.open_run(run.out), data=data)
        reopened.controls["temperature"].value = 0
        reopened.write.click()
        html = reopened.outputs[0].value
        assert ("Not checked" in html, ">red fox</mark>" in html) == (data is None, data is not None)


def test_the_chat_streams_keeps_turns_and_resets():
    panel, frames = widgets.chat(tiny.model(), persona=NASTY, seed=0, max_new_tokens=10), []
    panel.bubbles.observe(lambda change: frames.append(change.new), "value")
    tiny.say(panel, NASTY)
    assert panel.conversation.turns == [NASTY, tiny.model().chat(NASTY, persona=NASTY, seed=0, max_new_tokens=10)]
    assert len(frames) >= 3
    assert_shown_as_typed(panel.bubbles.value)
    panel.reset_button.click()
    assert panel.conversation.turns == []
    panel.send_state()  # as when a reloaded page asks for it


def test_a_failure_shows_in_the_view_and_keeps_the_message():
    panel = widgets.chat(tiny.model(), best_of=0)
    tiny.say(panel, "hello", "again")
    assert "best_of must be" in panel.messages.value and panel.conversation.turns == []
    assert re.search(">hello<.*Not answered.*>again<.*Not answered", panel.bubbles.value)
    assert not panel.reset_button.disabled


@pytest.fixture
def outputs(monkeypatch):
    bundles = []
    handle = type("Handle", (), {"update": staticmethod(lambda bundle, raw: bundles.append(bundle))})
    monkeypatch.setattr(dashboard, "display", lambda thing, **_: handle)
    return bundles


def test_text_stays_text_everywhere(outputs):
    corpus, model = gpt2nb.read([NASTY, "other"]), Parrot(tiny.module(), tiny.tokenizer(), NASTY)
    playground = widgets.playground(model, prompt=NASTY, data=corpus)
    playground.write.click()
    board = dashboard.Dashboard(Subject(NASTY, 100, corpus), History())
    assert "resumed from step 1" in html_of(dashboard.Dashboard(board.subject, History([Event("step", 1)])).widget)
    board.add(Event("sample", 0, prompt=NASTY, text=NASTY))
    live = html_of(board.widget)
    board.close()
    assert "<mark" in live
    cards = [corpus, corpus.copied(NASTY), gpt2nb.read_dialogues([[NASTY, NASTY]]), model, gpt2nb.plan(model)]
    cards += [tiny.finetune(start=model), gpt2nb.profile(model, workers=0, device="cpu")]
    views = [playground, widgets.profiler(cards[-1])]
    for html in [live, outputs[-1]["text/html"], *map(html_of, views), *(each._repr_html_() for each in cards)]:
        assert_shown_as_typed(html)
    assert all(NASTY in repr(each) for each in cards if each is not cards[1])


def test_the_dashboard_stays_small_over_10000_steps_and_leaves_matplotlib_alone(outputs):
    import matplotlib

    settings = {key: matplotlib.rcParams[key] for key in matplotlib.rcParams if key != "backend"}
    board = dashboard.Dashboard(Subject("long", 100), History())
    for step in range(1, 10_001):
        board.add(Event("step", step, loss=1 / step, tokens=8, step_seconds=1, progress=step / 10**4, memory=[50, 60]))
    board._text_redraw.due = board._chart_redraw.due = 0
    board.tick()
    live = html_of(board.widget)
    assert "step 10,000" in live and "worker 1: 60 B of 100 B" in live
    assert ">8,000</text>" in live and len(live) < 15_000
    board.close()
    assert sum(len(each) for bundle in outputs for each in bundle.values()) < 40_000
    assert settings == {key: matplotlib.rcParams[key] for key in settings}


def test_the_summary_shows_the_sample_of_the_model_that_is_returned(outputs, monkeypatch):
    monkeypatch.setattr("gpt2nb.widgets.progress.in_notebook", lambda: True)
    run = tiny.finetune(progress=True, prompt="the", validation=["ZQXJ" * 40], eval_every=1, lr=0.03)
    trained = {step: loss for step, loss in run.validation_losses.items() if step}
    best = min(trained, key=trained.get)
    assert best < 6 and f"Sample at step {best}:" in outputs[0]["text/plain"]


def test_only_core_widgets_and_only_from_the_calling_thread(outputs, monkeypatch):
    threads = set()
    monkeypatch.setattr(ipywidgets.Widget, "notify_change", lambda *_: threads.add(threading.current_thread()))
    monkeypatch.setattr("gpt2nb.widgets.progress.in_notebook", lambda: True)
    tiny.finetune(workers=1, progress=True)
    monkeypatch.undo()
    assert threads == {threading.main_thread()}
    views = [widgets.planner(), widgets.playground(tiny.model()), widgets.chat(tiny.model())]
    assert {each._view_module for view in views for each in within(view)} == {"@jupyter-widgets/controls"}


@pytest.mark.slow
def test_in_a_kernel_a_picture_stays_and_the_magic_measures():
    with kernel() as notebook:
        notebook.run("import gpt2nb, tiny, torch")
        messages = notebook.run("run = tiny.finetune(progress=True, prompt='the')")
        picture, summary = left_on_screen(messages)[-2:]
        assert picture["image/png"].startswith("iVBOR") and "Sample at step 6" in summary["text/html"]
        assert "widget-view" in str(messages) and "widget-view" not in str(left_on_screen(messages))
        assert "<svg" in json.dumps([each["content"] for each in messages if each["msg_type"] == "comm_msg"])
        again = notebook.run("run = tiny.finetune(progress=True, prompt='the')")
        assert "already finished" in shown(again, "text/html") and shown(again, "image/png").startswith("iVBOR")
        view = notebook.run("gpt2nb.widgets.chat(run)")
        assert "widget-view+json" in str(view) and "reloading the page" in shown(view, "text/html")
        assert shown(notebook.run("run.plot()"), "image/png").startswith("iVBOR")
        assert "peak at 8 MiB" in shown(notebook.run("%%memory found\nx = torch.ones(2**20) * torch.ones(1)[0].item()"))
        notebook.run("assert found.peak >= 2 * x.nbytes")
        for call in ("read(['owl', '', 'fox'])", "read_dialogues([['owl?', 'yes'], ['fox?']])"):
            for cell in (f"data = gpt2nb.{call}\ndata", "data"):  # a note is told once, and stays on a later card
                messages = notebook.run(cell)
                assert shown(messages).count("skipped 1") == shown(messages, "text/html").count("skipped 1") == 1


def test_empty_lines_at_a_samples_end_do_not_push_it_out_of_sight():
    assert text_box("An\n\nowl" + "\n" * 30) == text_box("An\n\nowl") != text_box("An\nowl")
