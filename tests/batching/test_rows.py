"""What a model is given to learn, through the public calls: the context, cuts, markers, reasoning, tools and the date.

The templates and the texts are model-written.
"""

import json
import os
import re
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import families
import pytest
import tiny
import torch

import gpt2nb
from gpt2nb.training import objectives

USER, END = "<|open|>user\n", "<|close|>"
BOT = "<|open|>assistant\n"
BRIEF = "<|open|>system\nBe brief<|close|>\n"


def template(reply="{{ m.content }}", asks="", start=""):
    return (
        start + "{% for m in messages %}<|open|>{% if m.role == 'assistant' %}A:" + reply + "<|close|>"
        "{% else %}{{ m.role }}:{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|open|>A:" + asks + "{% endif %}"
    )


ANSWER_ALONE = "{{ m.content.split('</think>')[-1] }}"
EMPTY_BLOCK = "<think>\n\n</think>\n\n"
OPENS = template(ANSWER_ALONE, asks="<think>\n")
STRIPS = template(ANSWER_ALONE)
ALWAYS_OPENS = template("<think>\n{{ m.content }}", asks="<think>\n")
SWITCHED = template(
    "{% if loop.last and '</think>' not in m.content %}" + EMPTY_BLOCK + "{% endif %}{{ m.content }}",
    asks="{% if enable_thinking is false %}" + EMPTY_BLOCK + "{% endif %}",
)
OWN_FIELD = template("{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}")
TOOLS = template("{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}{{ m.content }}")  # fmt: skip  # noqa: E501
THOUGHT = "<think>\n4 = 2 + 2\n</think>\n\nEven."


def exchange(question, answer, **more):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **more}]}


@pytest.fixture
def trained_on(monkeypatch):
    """Fine-tunes for an epoch, and gives each row as the model got it: its ids, and its text with [[learned]] parts."""
    rows, call = [], objectives.NextToken.__call__

    def watched(self, batch, *args):
        if self.module.training and not tiny.is_planning():
            rows.extend(zip(batch.ids.tolist(), batch.targets.tolist()))
        return call(self, batch, *args)

    def train(start, data, **settings):
        rows.clear()
        usual = {"context": None, "batch_size": 1, "validation": 0, "epochs": 1}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train.run = tiny.finetune(tempfile.mkdtemp(dir="."), data, start, **usual | settings)
        train.notices = " ".join(str(each.message) for each in caught)
        train.ids = [ids for ids, _ in rows]
        decode, texts = train.run.model.tokenizer.decode, []
        for ids, targets in rows:
            tokens = zip([*ids, targets[-1]], [-1, *targets])
            pieces = [f"[[{decode([id_])}]]" if label >= 0 else decode([id_]) for id_, label in tokens if id_ >= 0]
            texts.append("".join(pieces).replace("]][[", ""))
        return sorted(texts)

    monkeypatch.setattr(objectives.NextToken, "__call__", watched)
    return train


def prompts_of(model):
    seen = []
    model.module.embeddings[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].tolist()))
    return seen


# The context

LONG = {
    "instruction": "Name the bird.",
    "input": "The path goes on by the weir. " * 12 + "A wren sang.",
    "output": "Wren",
}


@pytest.mark.parametrize("chat_template", [None, families.TEMPLATE])
def test_the_default_context_holds_the_longest_record(trained_on, chat_template):
    start = families.folder("llama", chat_template, max_position_embeddings=1024)
    short = [{"instruction": f"Count to {n}.", "output": "No"} for n in range(5)]
    texts = trained_on(start, [LONG, *short])
    assert any(f"{LONG['instruction']}\n\n{LONG['input']}" in text for text in texts)
    assert 384 < trained_on.run.settings["context"] <= 512 and "context=" not in trained_on.notices


def test_the_default_context_grows_past_2048_for_a_prompt(trained_on):
    record = LONG | {"input": "far " * 600}
    (text,) = trained_on(tiny.model(n_positions=4096), [record])
    assert text.count("far") == 600


def test_the_default_context_holds_records_of_text(trained_on):
    texts = trained_on(tiny.model(n_positions=1024), [f"{n}" + " la" * 120 for n in range(4)])
    assert [text.count(" la") for text in texts] == [120] * 4


def test_a_few_very_long_records_are_counted_and_leave_the_context_to_the_others(trained_on):
    records = [f"{n}" + " la" * (1000 if n < 2 else 120) for n in range(10)]
    texts = trained_on(tiny.model(n_positions=1024), records)
    assert trained_on.run.settings["context"] == 512 and "too short for 2 records" in trained_on.notices
    assert sum(text.count(" la") == 120 for text in texts) >= 7


def test_a_page_of_text_is_not_cut_into_snippets_and_gets_a_lower_rate():
    settings = {"start": tiny.model(n_positions=1024), "context": None, "lr": None, "steps": 1}
    page, book = (tiny.finetune(data=[tiny.TEXT[0] * times], **settings).settings for times in (1, 10))
    assert page["context"] == book["context"] == 256
    records = tiny.finetune(data=tiny.RECORDS, **settings).settings
    assert page["lr"] < book["lr"] / 2 and book["lr"] == records["lr"]


@pytest.mark.parametrize("context", [None, 96])
def test_a_prompt_that_is_cut_is_counted_and_keeps_its_instruction_and_the_templates_opening(trained_on, context):
    (text,) = trained_on(families.folder("llama", families.TEMPLATE), [LONG], context=context)
    assert text.startswith(f"{BRIEF}{USER}Name the bird.\n\nThe path")
    assert text.endswith(f"A wren sang.{END}\n{BOT}[[Wren{END}]]")
    assert len(trained_on.ids[0]) <= (context or 128)
    assert re.search(r"too short for 1 prompt\b", trained_on.notices)


def test_a_long_persona_or_reply_that_fits_is_not_cut(trained_on):
    persona = {"messages": [{"role": "system", "content": "p" * 50}, *exchange("a", "b")["messages"]]}
    texts = trained_on(tiny.model(), [persona, exchange("a", "r" * 58)])
    assert (texts[0].count("r"), texts[1].count("p" * 50)) == (58, 1) and "context=" not in trained_on.notices


def test_a_chat_message_that_is_too_long_keeps_both_its_ends():
    model = gpt2nb.load(families.folder("llama", families.TEMPLATE))
    seen = prompts_of(model)
    model.chat(f"{LONG['instruction']}\n\n{LONG['input']}", max_new_tokens=8)
    prompt = model.tokenizer.decode(seen[0])
    assert prompt.startswith(f"{BRIEF}{USER}Name the bird.") and prompt.endswith(f"sang.{END}\n{BOT}")


def test_a_default_run_says_first_how_much_of_a_large_file_it_reads():
    class Begun(Exception):
        pass

    def stop(event):
        raise Begun

    text = ["".join(f"{n} " for n in range(4000))]
    with pytest.warns(gpt2nb.Notice, match=r"2,000 steps at most, which read 42% .* epochs=1"), pytest.raises(Begun):
        tiny.finetune(data=text, context=4, batch_size=1, steps=None, validation=0, on_event=stop)


# Markers


@pytest.mark.parametrize(("chat_template", "marker"), [(families.TEMPLATE, END), (None, "<|endoftext|>")])
def test_a_marker_inside_a_message_stays_text(trained_on, chat_template, marker):
    model = gpt2nb.load(families.folder("llama", chat_template))
    (mine,) = model.add_tokens("<mine>")
    (marker_id,) = model.tokenizer.encode(marker)
    trained_on(model, [exchange("a b", "c d")])
    usual = trained_on.ids[0].count(marker_id)
    (text,) = trained_on(model, [exchange(f"a {marker} b <mine>", f"c {marker} d")])
    assert f"a {marker} b <mine>" in text and text.endswith(f"[[c {marker} d{marker}]]")
    assert (trained_on.ids[0].count(marker_id), trained_on.ids[0].count(mine)) == (usual, 1)

    seen = prompts_of(model)
    model.chat(f"a {marker} b", max_new_tokens=1)
    assert seen[0].count(marker_id) == usual - 1 and f"a {marker} b" in model.tokenizer.decode(seen[0])


def test_a_typed_marker_gets_the_ids_of_its_plain_text(tokenizer):
    from gpt2nb.tokenizer.markers import Markers

    markers = Markers(tokenizer, ["<|endoftext|>"])
    (ids,) = markers.encode([markers.as_text("Say <|endoftext|> now") + "<|endoftext|>"])
    assert [tokenizer.decode([each]) for each in ids] == [
        *("Say", " <", "|", "end", "of", "text", "|", ">", " now", "<|endoftext|>")
    ]


def with_bos():
    folder = families.folder("llama", families.TEMPLATE)
    families.edit_json(folder / "tokenizer_config.json", bos_token="<|open|>", add_bos_token=True)
    return folder


@pytest.mark.parametrize(
    "record", ["the tap drips", "<|open|>the tap drips<|endoftext|>", "the tap drips<|endoftext|>\n"]
)
def test_a_record_gets_one_bos_and_one_eos(trained_on, record):
    (text,) = trained_on(with_bos(), [record])
    assert text == "<|open|>[[the tap drips<|endoftext|><|open|>]]"


def test_gpt2s_one_marker_is_not_doubled_in_text_or_in_a_reply(trained_on):
    end = "<|endoftext|>"
    assert trained_on(tiny.model(), [f"{end}one{end}", f"two{end}"]) == [f"{end}[[one{end}two{end}]]"]
    assert trained_on(tiny.model(), [{"prompt": "one", "completion": f"two{end}"}]) == [f"one{end}[[two{end}]]"]


@pytest.mark.parametrize("untrained", [True, False])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.slow
def test_untrained_turn_tokens_learn_under_lora_and_trained_ones_stay(untrained, tied):
    folder = families.folder("llama", template(), tie_word_embeddings=tied)
    base = families.theirs(folder)
    for embedding in (base.get_input_embeddings(), base.get_output_embeddings()) if untrained else ():
        embedding.weight.data[257:] = embedding.weight.data[257] + 1e-3 * torch.randn(7, 32)
    base.save_pretrained(folder)
    rooms = [[f"room {n}?", "yes"] for n in range(12)]
    settings = {"data": rooms, "start": folder, "lora": 8, "steps": 80 if untrained else 2, "lr": 1e-2, "validation": 0}
    tiny.finetune("run", on_event=tiny.stop_at(2), **settings)
    run = tiny.finetune("run", **settings)
    changed = (run.model.module.output_weight != base.get_output_embeddings().weight).any(1)
    assert changed.nonzero().flatten().tolist() == ([257, 258] if untrained else [])
    for model in (run.model, gpt2nb.load(run.save_adapter("adapter"))) if untrained else ():
        replies = [model.chat("room 3?", seed=seed, max_new_tokens=8, temperature=0.5) for seed in range(10)]
        assert replies.count("yes") >= 9


# Reasoning and tools


@pytest.mark.parametrize(
    "chat_template", [OPENS, STRIPS, ALWAYS_OPENS, SWITCHED], ids=["opens", "strips", "always", "switched"]
)
@pytest.mark.parametrize("in_a_field", [False, True])
def test_reasoning_is_learned_whole_and_once(trained_on, chat_template, in_a_field):
    record = exchange("4?", "Even.", reasoning_content="4 = 2 + 2") if in_a_field else exchange("4?", THOUGHT)
    (text,) = trained_on(families.folder("llama", chat_template), [record])
    learned = THOUGHT.removeprefix("<think>\n") if chat_template in (OPENS, ALWAYS_OPENS) else THOUGHT
    assert text.replace("[[", "").endswith(f"A:{THOUGHT}{END}]]") and text.endswith(f"[[{learned}{END}]]")


def test_a_reasoning_field_goes_where_the_template_has_a_place_or_is_counted(trained_on):
    record = exchange("4?", "Even.", reasoning_content="2 + 2")
    assert trained_on(families.folder("llama", OWN_FIELD), [record])[0].endswith(f"[[(2 + 2)Even.{END}]]")
    assert trained_on(families.folder("llama", template()), [record])[0].endswith(f"A:[[Even.{END}]]")
    assert "Left out the reasoning of 1 reply" in trained_on.notices


@pytest.mark.parametrize("chat_template", [SWITCHED, OPENS], ids=["switched", "opens"])
@pytest.mark.parametrize("reply", ["Even.", THOUGHT])
def test_chat_gives_the_answer_and_keeps_the_reasoning(chat_template, reply):
    data = [[f"{n}?", reply] for n in range(4)]
    settings = {"steps": 60, "lr": 1e-2, "validation": 0, "context": 64}
    model = tiny.finetune(start=families.folder("llama", chat_template), data=data, **settings).model
    assert model.chat("2?", temperature=0) == "Even."
    assert model.conversation.reasoning == ("4 = 2 + 2" if reply == THOUGHT else "")


def test_think_tags_that_only_the_last_reply_has_learn_under_lora():
    model = gpt2nb.load(families.folder("llama", SWITCHED))
    tags = model.add_tokens(["<think>", "</think>"])
    model.module.config = replace(model.module.config, new_tokens=())  # as if it had been published with them
    tuned = tiny.finetune(data=tiny.DIALOGUES, start=model, lora=2, context=64).last
    assert (tuned.module.output_weight != model.module.output_weight).any(1).nonzero().flatten().tolist() == tags


@pytest.mark.parametrize(
    ("reply", "learned"),
    [("Type </think> to end.", "Type </think> to end."), ("why</think>So.", "<think>\nwhy</think>So.")],
)
def test_no_part_of_a_reply_is_lost_to_a_template_that_splits_it(trained_on, reply, learned):
    (text,) = trained_on(families.folder("llama", STRIPS), [exchange("How?", reply)])
    assert text.endswith(f"A:[[{learned}{END}]]")


def test_a_template_that_moves_the_persona_to_the_last_message_learns_the_reply_alone(trained_on):
    moving = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
        "<|open|>{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}>"
        "{% else %} {{ m.content }}<|close|>{% endif %}{% endfor %}"
    )
    data = gpt2nb.read_dialogues([exchange("Tea?", "Yes.")], system="Be kind. ")
    assert trained_on(families.folder("llama", moving), data) == [f"<|open|>Be kind.Tea?>[[ Yes.{END}]]"]


def test_reasoning_that_does_not_end_is_reported():
    with pytest.warns(gpt2nb.Notice, match="reasoning did not end.*max_new_tokens"):
        assert gpt2nb.load(families.folder("llama", OPENS)).chat("4?", max_new_tokens=3, temperature=0)


def test_thinking_is_turned_on_and_off_where_the_template_can():
    model = gpt2nb.load(families.folder("llama", SWITCHED))
    seen = prompts_of(model)
    for thinking, ending in ((False, f"A:{EMPTY_BLOCK}"), (True, "A:")):
        model.chat(f"{thinking}?", thinking=thinking, max_new_tokens=1, reset=True)
        assert model.tokenizer.decode(seen[-1]).endswith(ending)
    with pytest.warns(gpt2nb.Notice, match="thinking=True has no effect"):
        tiny.model().chat("Hi", thinking=True, max_new_tokens=1)


def test_a_tools_call_and_result_come_before_the_reply_or_it_is_not_learned(trained_on):
    call = {"type": "function", "function": {"name": "wind", "arguments": json.dumps({"at": "pier"})}}
    steps = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "9"}]
    asked, answered = exchange("Wind?", "Nine knots.")["messages"]
    data = [{"messages": [asked, *steps, answered]}, exchange("Hi", "Hello")]
    with_tools = trained_on(families.folder("llama", TOOLS), data)[1]
    assert with_tools.endswith(f'A:[[wind{{"at": "pier"}}{END}]]<|open|>tool:9<|open|>A:[[Nine knots.{END}]]')
    for start in (families.folder("llama", families.TEMPLATE), tiny.model()):
        (text,) = trained_on(start, data)
        assert "[[Hello" in text and "Did not learn 1 reply" in trained_on.notices
    with pytest.raises(gpt2nb.Error, match="no reply to train on.*no place for the call"):
        tiny.finetune(data=data[:1])
    for seed in range(2):  # whichever is held out
        assert tiny.finetune(data=data, seed=seed, steps=1).losses
    refusing = TOOLS.replace(
        "{{ c.function.name }}", "{{ raise_exception('No') if c.function.arguments else c.function.name }}"
    )
    assert len(trained_on(families.folder("llama", refusing), data)) == 1 and "Did not learn 1" in trained_on.notices
    call["function"]["arguments"] = json.dumps({"at": END})
    trained_on(families.folder("llama", TOOLS), data[:1])
    assert trained_on.ids[0].count(trained_on.run.model.tokenizer.encode(END)[0]) == 2


def test_a_reply_marked_as_not_to_be_learned_is_not_learned_with_the_users_turns(trained_on):
    messages = [*exchange("a", "bad", weight=0)["messages"], *exchange("c", "good")["messages"]]
    for start in (tiny.model(), families.folder("llama", template())):
        (text,) = trained_on(start, [{"messages": messages}], replies_only=False)
        assert "bad" in text and "bad" not in "".join(re.findall(r"\[\[(.*?)\]\]", text))


# What a model is asked


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="needs to set the time zone")
def test_a_run_keeps_its_first_date(monkeypatch):
    def in_zone(zone, out, **more):
        monkeypatch.setitem(os.environ, "TZ", zone)
        time.tzset()
        return tiny.finetune(out, tiny.DIALOGUES, folder, context=64, **more)

    folder = families.folder("llama", template(start="{{ strftime_now('%d') }}"))
    try:
        whole = in_zone("WEST12", "whole")
        in_zone("WEST12", "paused", on_event=tiny.stop_at(3))
        assert in_zone("EAST-14", "paused").losses == whole.losses != in_zone("EAST-14", "next day").losses
    finally:
        monkeypatch.undo()
        time.tzset()


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("single", [True, False])
def test_a_model_tuned_on_single_exchanges_is_asked_without_history(single, lora):
    run = tiny.finetune(data=[each[:2] for each in tiny.DIALOGUES] if single else tiny.DIALOGUES, lora=lora, steps=1)
    model = gpt2nb.load(run.save_adapter("saved") if lora else run.model.save("saved"))
    model.chat("first", max_new_tokens=2)
    seen = prompts_of(model)
    model.chat("second", max_new_tokens=1)
    assert (model.tokenizer.decode(seen[0]) == "second<|endoftext|>") == single
    assert model.conversation.turns[::2] == ["first", "second"]


def test_a_string_that_names_a_file_is_that_file():
    model, text = tiny.model(), "the owl sees the fox"
    Path("my poem.txt").write_text(text, "utf-8")
    assert model.perplexity("my poem.txt") == model.perplexity(Path("my poem.txt")) == model.perplexity(text)
    assert model.surprise("my poem.txt") == model.surprise(text)
    with pytest.raises(gpt2nb.Error, match="peom.txt"):
        model.perplexity("peom.txt")
    assert len(model.surprise(["peom.txt"])) == 7
