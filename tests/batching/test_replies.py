"""Replies that are a tool call, are indented, or speak of a think tag. All samples are model-written."""

import json

import families
import pytest
import tiny

import gpt2nb
from gpt2nb.batching.dialogue_rows import Packer
from gpt2nb.batching.survey import have_reasoning
from gpt2nb.data.turns import Dialogue
from gpt2nb.tokenizer.reasoning import THINK

pytestmark = pytest.mark.filterwarnings("ignore::gpt2nb.errors.Notice")

TEMPLATE = (
    "{% for m in messages %}<|open|>{{ m.role }}:{{ m.content | trim }}{% for c in m.tool_calls %}"
    "CALL {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}<|close|>{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant:{% endif %}"
)


def learned(model, dialogue):
    """The text that a model would learn from a dialogue."""
    packer = Packer(model.asker().turns, 128, True, None)
    ids = [id_ for row in packer.rows(dialogue) for id_, is_learned in zip(row.ids, row.learned) if is_learned]
    return model.tokenizer.decode(ids)


def calling(trays):
    call = {"id": "c1", "type": "function", "function": {"name": "bake", "arguments": json.dumps({"trays": trays})}}
    return {"messages": [{"role": "user", "content": f"Bake {trays}."}, {"role": "assistant", "tool_calls": [call]}]}


def test_a_call_that_ends_a_record_is_learned_like_a_reply(tmp_path):
    path = tmp_path / "calls.jsonl"
    path.write_text("".join(json.dumps(calling(trays)) + "\n" for trays in range(4)), "utf-8")
    run = tiny.finetune(data=path, start=families.folder("llama", TEMPLATE), context=64, steps=1, validation=0.25)
    assert learned(run.model, gpt2nb.read_dialogues(path)[2]) == 'CALL bake {"trays": 2}<|close|>'
    assert repr(run.evaluate())
    with pytest.raises(gpt2nb.Error, match="no reply to train on.*no place for the call"):
        tiny.finetune("without tools", path)


def test_a_records_reasoning_comes_before_its_closing_call():
    (dialogue,) = gpt2nb.read_dialogues([calling(2) | {"reasoning": "Two will do."}])
    template = TEMPLATE.replace("{{ m.content | trim }}", "{{ m.reasoning_content }}{{ m.content }}")
    assert learned(gpt2nb.load(families.folder("llama", template)), dialogue).startswith("Two will do.CALL bake")


def test_a_reply_is_learned_with_its_indentation():
    (dialogue,) = gpt2nb.read_dialogues([{"prompt": "def twice(x):", "completion": "    return x + x"}])
    for model in tiny.model(), gpt2nb.load(families.folder("llama", TEMPLATE)):
        assert learned(model, dialogue).startswith("    return x + x<|")


QUOTING = ["It ends at `</think>`.", 'Type "</think>" next.', "Use <think>why</think> first.", "Type </think> then."]


@pytest.mark.parametrize("reply", [*QUOTING, "Like so:\n```\n</think>\n```"])
def test_one_reply_that_quotes_a_tag_makes_no_reasoning_model(reply):
    dialogues = [Dialogue(("How?", text)) for text in (reply, "Slowly.", "With care.")]
    assert not have_reasoning(dialogues)
    assert learned(gpt2nb.load(families.folder("llama", TEMPLATE)), dialogues[0]) == reply + "<|close|>"


@pytest.mark.parametrize("reply", QUOTING)
def test_a_quoted_tag_closes_nothing(reply):
    assert THINK.split(reply) == ("", reply)


def test_reasoning_is_known_by_one_whole_block_or_by_most_replies():
    plain, whole, opened = (Dialogue(("4?", text)) for text in ("Even.", "<think>2</think>Even.", '"2"</think>Even.'))
    assert have_reasoning([whole, plain, plain]) and have_reasoning([opened, opened, plain])
