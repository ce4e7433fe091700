"""The inspector, the comparison, and the chat's box, without a browser."""

import re
import shutil
from pathlib import Path

import pytest
import tiny
from test_views import NASTY, assert_shown_as_typed, html_of, within

import gpt2nb
from gpt2nb import widgets
from gpt2nb.events import Event, History
from gpt2nb.generation.inside import piece_after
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
    for button, (piece, _) in zip(first.buttons, wanted):
        assert button.description.startswith("… (token") if piece == "\ufffd" else button.description == label(piece)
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
    assert re.findall(r">([^<>]+)</th>", panel.table.value) == ["run", "best loss", "lr", "time", "memory"]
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


def test_the_chat_answers_each_message_once_and_in_order():
    panel = widgets.chat(tiny.model(), max_new_tokens=2)
    tiny.say(panel, "one")
    tiny.say(panel, "two", "two", "a\u2028b")  # as they come after the kernel has been busy
    assert panel.conversation.turns[::2] == ["one", "two", "two", "a\u2028b"]


def test_the_inspector_says_what_it_leaves_out_and_keeps_characters_whole():
    column = widgets.inspector(tiny.model(), text="сова " * 40).columns[0]
    assert "Only the last 48 of 360 tokens were read" in column.surprise.value
    assert "The last 16 of 48 tokens" in column.attention.value and "The last 6 of 48" in column.guesses.value
    assert "in 2 tokens" in column.surprise.value and "…" not in column.surprise.value
    labels = [each.description for each in column.buttons]
    assert len(set(labels)) == len(labels) and not any("\ufffd" in each for each in labels)
    assert not widgets.inspector(tiny.model(), text="owl").columns[0].guesses.value.count("The last")


def test_the_inspector_completes_a_character_from_its_parts():
    panel = widgets.inspector(tiny.model(), text="a")
    first, second = tiny.tokenizer().encode("я")
    panel._write_on(panel.columns[0], first)
    assert panel.text.value == "a" and piece_after(tiny.tokenizer(), panel.columns[0].ids, second) == "я"
    panel._write_on(panel.columns[0], second)
    assert panel.text.value == "aя"


def test_ten_runs_with_one_unfinished_and_two_damaged():
    whole = tiny.finetune("runs/0", steps=2)
    for number in range(1, 10):
        shutil.copytree(whole.out, f"runs/{number}")
    tiny.finetune("runs/stopped", on_event=tiny.stop_at(3))
    next(Path("runs/1").glob("checkpoints/*/model.safetensors")).write_bytes(b"cut")
    shutil.rmtree("runs/2/checkpoints")
    Path("runs/2/run.json").write_text("{", "utf-8")
    with pytest.warns(gpt2nb.Notice, match="2 is left out"):
        panel = widgets.compare("runs")
    assert [panel.table.value.count(f">{state}<") for state in ("finished", "unfinished", "damaged")] == [8, 1, 1]
    assert len(set(re.findall(r'color:(#\w+)">■', panel.chart.value))) == 10


def test_many_runs_all_look_different():
    whole = tiny.finetune("runs/0", steps=2)
    for number in range(1, 15):
        shutil.copytree(whole.out, f"runs/{number}")
    chart = widgets.compare("runs").chart.value
    assert len(set(re.findall(r'color:(#\w+)">■', chart))) == 15
    assert chart.count("stroke-dasharray") == chart.count("(dashed)") == 4


def test_many_differing_settings_share_one_column():
    usual = tiny.finetune("a", steps=1)
    other = tiny.finetune("b", steps=2, lr=1e-3, batch_size=2, seed=1, weight_decay=0.2)
    table = widgets.compare(usual, usual, other).table.value
    assert re.findall(r">([^<>]+)</th>", table) == ["run", "best loss", "settings", "time", "memory"]
    assert re.search(r"(>the usual<.*){2}lr=0\.001.*The usual settings.*lr=0\.003", table)


def test_each_objective_has_its_own_chart_and_table(capsys):
    pairs = [{"prompt": f"a {animal}?", "chosen": "yes", "rejected": "no"} for animal in tiny.ANIMALS]
    short = {"steps": 2, "context": 64, "validation": 0.3}
    rewards = {"reward": lambda answer, expected: len(answer), "samples": 2, "max_new_tokens": 4}
    runs = [
        tiny.finetune("a", steps=2),
        tiny.finetune("b", pairs, objective="dpo", **short),
        tiny.finetune("c", [each["prompt"] for each in pairs], **rewards, **short),
        tiny.finetune("d", steps=2, lr=1e-3),
    ]
    panel = widgets.compare(runs)
    for html, tag in ((panel.chart.value, "<svg"), (panel.table.value, "<table")):
        names = [re.findall(r"\d\. [a-d]\b", part) for part in html.split(tag)[1:]]
        assert names == [["1. a", "4. d"], ["2. b"], ["3. c"]]
    assert "validation reward" in panel.chart.value and "best reward" in panel.table.value
    assert f"{tiny.field(runs[2], 'metrics', 'validation')[-1]['reward']:.3f} at step 2" in panel.table.value
    assert "different objectives" in panel.messages.value and "differs" not in panel.messages.value
    assert re.search(r"(?s)4\. d.*DPO.*2\. b.*GRPO.*3\. c", capsys.readouterr().out)


def test_namesakes_get_different_headings():
    runs = [tiny.finetune(out, steps=1) for out in ("first", "second")]
    for view in (widgets.inspector, widgets.playground):
        found = dict.fromkeys(re.findall(r"<b>([^<]*tiny[^<]*)</b>", html_of(view(*runs, runs[0].model))))
        assert list(found) == ["1. tiny on text (first)", "2. tiny on text (second)", "3. tiny on text"]
        assert "<b>tiny on text</b>" in html_of(view(tiny.model(), runs[0]))


class Stopped(gpt2nb.LanguageModel):
    """The user presses Stop just after it has begun to answer "stop"."""

    def stream(self, prompt, **options):
        yield from ["red", " fox"]
        raise KeyboardInterrupt

    def stream_reply(self, conversation, message, **options):
        return self.stream("") if message == "stop" else super().stream_reply(conversation, message, **options)


def test_stop_keeps_every_message_and_the_reply_so_far():
    panel = widgets.chat(Stopped(tiny.module(), tiny.tokenizer()), seed=0, max_new_tokens=2)
    tiny.say(panel, "stop", "waiting")
    assert "What is shown is kept" in panel.messages.value and panel.conversation.turns == ["stop", "red fox"]
    tiny.say(panel, "later")  # which the browser held back while the kernel was busy
    assert re.search(">stop<.*>red fox<.*cut short.*>waiting<.*Not answered.*>later<", panel.bubbles.value)
    assert panel.conversation.turns[:3] == ["stop", "red fox", "later"] and len(panel.conversation.turns) == 4
    panel.reset_button.click()
    assert "stop" not in panel.bubbles.value


def test_a_stopped_text_is_kept_and_checked_for_copies():
    panel = widgets.playground(Stopped(tiny.module(), tiny.tokenizer()), data=["red fox", "owl"])
    panel.write.click()
    assert "What is shown is kept" in panel.messages.value and ">red fox</mark>" in panel.outputs[0].value


@pytest.mark.parametrize(
    ("kind", "objective", "must_be_told"), [("finetune", "", False), ("finetune", "grpo", True), ("train", "", True)]
)
def test_a_stopped_run_says_how_to_carry_on(kind, objective, must_be_told):
    history = History([Event("end", 1, text="interrupted")], kind, objective=objective)
    assert ("resume=True" in dict(history.summary())["to carry on"]) == must_be_told


def test_a_preview_gives_each_turn_a_line():
    html = gpt2nb.read_dialogues([["a fox?", "yes", "an owl?", "no"]])._repr_html_()
    lines = [re.sub("<.*?>|&lt;.*?&gt;", "", line) for line in html.partition("example")[2].split("<br>")]
    assert lines[:3] == ["a fox?", "yes", "an owl?"] and len(lines) == 4
    assert "<br>" not in gpt2nb.read(["one", "two"])._repr_html_()


def test_a_run_says_that_it_resumed_and_that_it_was_finished(capsys):
    tiny.finetune(on_event=tiny.stop_at(3))
    run = tiny.finetune(progress=True)
    assert "resumed from step 3" in capsys.readouterr().err
    tiny.finetune(progress=True)
    assert re.search(
        f"(?s){run.validation_losses[6]:.3f} after.*already finished.*a new `out`", capsys.readouterr().err
    )
    tiny.finetune()
    assert not capsys.readouterr().err
