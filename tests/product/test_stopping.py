"""Pressing Stop gives one plain line, whatever was running."""

import re
import signal
import sys
import time
import weakref
from pathlib import Path

import pytest
import tiny
import torch
from live_kernel import kernel, shown

import gpt2nb
from gpt2nb.errors import Interrupted, stoppable

CALLS = {
    "model.generate('a')": "text so far was not kept",
    "list(model.stream('a'))": "pieces so far",
    "model.chat('a')": "conversation is as it was",
    "model.ask(['a'])": "text so far was not kept",
    "model.perplexity('a b')": "nothing was changed",
    "model.surprise('a b')": "nothing was changed",
    "run.evaluate()": "nothing was changed",
    "gpt2nb.profile(model, workers=0)": "nothing was changed",
    "tiny.finetune('other')": "Stopped before",
}


def interrupt(*_, **__):
    raise KeyboardInterrupt


@pytest.mark.parametrize("call", CALLS)
def test_computing(call, monkeypatch):
    names = {"gpt2nb": gpt2nb, "tiny": tiny, "run": tiny.finetune(steps=1), "model": tiny.model()}
    monkeypatch.setattr("gpt2nb.model.gpt2.Transformer.forward", interrupt)
    with pytest.raises(Interrupted, match=CALLS[call]) as caught:
        eval(call, names)
    assert "Run the cell again" in str(caught.value) and not names["model"].conversation.turns


@pytest.mark.parametrize("call", ["repr(plan)", "plan._repr_html_()", "plan.prices()", "plan.alternatives", "held()"])
def test_showing_memory(call, monkeypatch):
    plan = gpt2nb.plan("gpt2-xl", machine="colab-t4")
    monkeypatch.setattr("gpt2nb.memory.forecast.plans.with_change", interrupt)
    monkeypatch.setattr("gpt2nb.memory.measure.holders._search", interrupt)
    with pytest.raises(Interrupted, match="nothing was changed"):
        eval(call, {"plan": plan, "held": gpt2nb.held})


def test_tracking_keeps_what_it_measured():
    with pytest.raises(Interrupted, match="measured so far is kept"), gpt2nb.track() as measured:
        interrupt(torch.ones(1000))
    assert measured.peak >= 4000


def test_tracking_while_it_sums_up(monkeypatch):
    monkeypatch.setattr("gpt2nb.memory.measure.tracking.CodeTracker.ending", interrupt)
    with pytest.raises(Interrupted, match="Run the cell again"), gpt2nb.track():
        pass


@pytest.mark.parametrize("call", [gpt2nb.load, lambda name: tiny.finetune(start=name)])
def test_downloading(call, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", interrupt)
    with pytest.raises(Interrupted, match="while downloading. Whole files are kept"):
        call("owl/model")


def test_saving_leaves_the_folder_as_it_was(monkeypatch):
    before = {path: path.read_bytes() for path in tiny.model().save("saved").iterdir()}
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(Interrupted, match="the folder is as it was"):
        tiny.model(1).save("saved")
    assert {path: path.read_bytes() for path in Path("saved").iterdir()} == before


@pytest.mark.parametrize("seconds_after", [0, 60])
def test_an_import_is_finished_first(seconds_after, monkeypatch, request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores the signal
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    Path("slow_module.py").write_text(
        "import signal, time\nsignal.raise_signal(2)\ntime.sleep(0.3)\nwhole = 1", "utf-8"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    rounds = 0
    with pytest.raises(Interrupted), stoppable():
        __import__("slow_module")
        while rounds < 10 * seconds_after:
            time.sleep(0.1)
            rounds += 1
    assert sys.modules.pop("slow_module").whole and rounds < 600
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("seconds_after", [0, 60])
def test_an_interrupt_that_lands_in_a_finalizer_is_not_lost(seconds_after, request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    hook = sys.unraisablehook
    rounds = 0
    with pytest.raises(Interrupted), stoppable():
        weakref.finalize(torch.ones(1), signal.raise_signal, signal.SIGINT)
        while rounds < 10 * seconds_after:
            time.sleep(0.1)
            rounds += 1
    assert rounds < 600 and sys.unraisablehook is hook


def test_a_view_says_that_it_was_stopped(monkeypatch):
    chat = gpt2nb.widgets.chat(tiny.model())
    monkeypatch.setattr("gpt2nb.model.gpt2.Transformer.forward", interrupt)
    tiny.say(chat, "hello")
    assert "Stopped." in chat.messages.value and re.search(">hello<.*Not answered", chat.bubbles.value)


@pytest.mark.slow
def test_in_a_kernel_there_is_no_traceback_and_a_notice_is_no_error():
    with kernel() as notebook:
        noticed = notebook.run("import gpt2nb, tiny\nmodel = tiny.model()\nmodel.rank('a', ['b']);")
        assert 'role="note"' in shown(noticed, "text/html") and shown(noticed).startswith("Note: This model has no")
        notebook.run("model.module.transformer.register_forward_hook(lambda *_: print('busy', flush=True))")
        endless = "model.generate('a', min_new_tokens=10**6, max_new_tokens=10**6)"
        messages = notebook.run(endless, interrupt_at="busy", fails=True)
        (error,) = [each["content"]["traceback"] for each in messages if each["msg_type"] == "error"]
        assert len(error) == 1 and error[0].startswith("Stopped, and the text so far")

        # A name that the stopped cell was to set is explained, until it is set. Any other is a plain NameError.
        notebook.run("[each for each in 'a']\ntext = " + endless, interrupt_at="busy", fails=True)
        assert shown(notebook.run("len(text)", fails=True)) == (
            "There is no `text` yet, because the cell that makes it was stopped. "
            "Run that cell again, and then this one."
        )
        assert "name 'each' is not defined" in shown(notebook.run("each", fails=True))
        notebook.run("text = 'set'")
        assert "name 'text' is not defined" in shown(notebook.run("del text\ntext", fails=True))
        assert shown(notebook.run("get_ipython().custom_exceptions")) == "()"
