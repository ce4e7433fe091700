"""The inspector, the comparison, and the chat's box, without a browser."""

import re
from pathlib import Path

import pytest
import tiny
from test_views import NASTY, assert_shown_as_typed, html_of, within

import gpt2nb
from gpt2nb import widgets
from gpt2nb.widgets.shading import label

pytestmark = pytest.mark.widgets


def percentages(column):
    return [float(each) for each in re.findall(r"</div>([\d.]+)%</div>", column.bars.value)]


def test_sliders_redraw_the_inspector_without_running_the_model():
    model, passes = tiny.model(), []
    model.module.transformer.register_forward_hook(lambda *_: passes.append(1))
    panel = widgets.inspector(model, tiny.model(n_layer=1), text="the owl")
    first, shallow = panel.columns
    wanted = model.next_tokens("the owl", temperature=0.5, top_k=4, top_p=0.9)
    before, grid = len(passes), first.attention.value
    for name, value in {"temperature": 0.5, "top_k": 4, "top_p": 0.9, "layer": 1, "head": 1}.items():
        panel.sliders[name].value = value
    assert len(passes) == before > 0
    assert percentages(first) == pytest.approx([100 * chance for _, chance in wanted], abs=0.06)
    assert [each.description for each in first.buttons[: len(wanted)]] == [label(piece) for piece, _ in wanted]
    weights = model.attention("the owl")[1, 1].flatten().tolist()
    assert re.findall(r">(\d+)</td>", first.attention.value) == [f"{100 * w:.0f}" for w in weights if w >= 0.05]
    assert first.attention.value != grid and "last layer is 0" in shallow.attention.value
    assert {each._view_module for each in within(panel)} == {"@jupyter-widgets/controls"}


def test_a_picked_token_is_written_on_even_if_it_is_half_a_character():
    model = tiny.model()
    panel = widgets.inspector(model, tiny.model(1))
    (first, second), ids = panel.columns, []
    for rank in range(10):
        ids.append(int(model.inspect(ids or [model.tokenizer.eos_id]).logits.topk(10).indices[rank]))
        first.buttons[rank].click()
    assert first.ids == ids and "\ufffd" in panel.text.value and panel.text.value == model.tokenizer.decode(ids)
    assert second.ids == model.tokenizer.encode(panel.text.value)
    panel.text.value = tiny.TEXT[0][:200]  # more than the window
    assert "(earlier)" in first.attention.value and not panel.messages.value


def test_text_stays_text_in_the_inspector_and_the_comparison():
    model = gpt2nb.LanguageModel(tiny.module(), tiny.tokenizer(), NASTY)
    model.add_tokens(["<script>", "$x$"])
    assert_shown_as_typed(html_of(widgets.inspector(model, text=NASTY)))
    assert_shown_as_typed(widgets.inspector(tiny.model(), text=NASTY).columns[0].surprise.value)
    assert_shown_as_typed(html_of(widgets.compare(tiny.finetune("<script>", start=model), tiny.finetune())))


def test_compare_shows_just_what_differs_of_runs_or_their_folder():
    runs = [tiny.finetune(f"trials/{name}", lr=lr) for name, lr in (("a", 1e-3), ("b", 1e-2))]
    Path("trials/notes.txt").touch()
    panel = widgets.compare(*runs)
    assert re.findall(r">([^<>]+)</th>", panel.table.value) == ["run", "lr", "best loss", "time", "memory"]
    assert all(f"{run.validation_losses[6]:.3f} at step 6" in panel.table.value for run in runs)
    assert html_of(widgets.compare("trials")) == html_of(widgets.compare(runs)) == html_of(panel)
    charts = {panel.chart.value}
    for control, value in ((panel.curve, "training"), (panel.axis, "seconds")):
        control.value = value
        charts.add(panel.chart.value)
    assert [len(re.findall("<path[^>]*stroke-width: 2", chart)) for chart in charts] == [2, 2, 2]
    assert not panel.messages.value


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda: {"data": tiny.RECORDS[:30]}, "same data"),
        (lambda: {"validation": 0.3}, "same data"),
        (lambda: {"seed": 1}, "same data"),
        (lambda: {"context": 16}, "context differs"),
        (lambda: {"start": gpt2nb.new(tiny.TEXT, 1, 1, 8, 32, 270)}, "tokenizers differ"),
        (lambda: {"start": tiny.model(n_layer=1)}, None),
    ],
)
def test_compare_warns_where_losses_are_not_comparable(change, reason):
    panel = widgets.compare(tiny.finetune(data=tiny.RECORDS), tiny.finetune(**{"data": tiny.RECORDS} | change()))
    assert reason in panel.messages.value if reason else not panel.messages.value


@pytest.mark.parametrize("call", [widgets.inspector, widgets.compare])
@pytest.mark.parametrize("arguments", [(), (3,), ("nowhere",)])
def test_what_cannot_be_shown_is_refused(call, arguments):
    with pytest.raises(gpt2nb.Error):
        call(*arguments)


@pytest.mark.parametrize(
    ("events", "sent"),
    [
        (["ENTER", "one", "ENTER", "two"], ["one", "two"]),
        (["one", "CLICK", "two", "CLICK"], ["one", "two"]),
        (["one"], []),
        (["one", "ENTER"], ["one"]),
        (["ENTER", "one", "tw", "ENTER", "two"], ["one", "two"]),
    ],
)
def test_the_chat_sends_whole_messages_in_whatever_order_a_browser_reports(events, sent):
    panel = widgets.chat(tiny.model(), max_new_tokens=2)
    for event in events:
        if event == "ENTER":
            panel.message._handle_custom_msg({"event": "submit"}, [])
        elif event == "CLICK":
            panel.send_button.click()
        else:
            panel.message.set_state({"value": event})
    assert panel.conversation.turns[::2] == sent


def test_a_run_says_that_it_resumed_and_that_it_was_finished(capsys):
    tiny.finetune(on_event=tiny.stop_at(3))
    run = tiny.finetune(progress=True)
    assert "resumed from step 3" in capsys.readouterr().err
    tiny.finetune(progress=True)
    assert re.search(f"(?s){run.validation_losses[6]:.3f} after.*already finished", capsys.readouterr().err)
    tiny.finetune()
    assert not capsys.readouterr().err
