"""Dialogues laid out by a model's own template. The templates are model-written."""

import families
import pytest
import tiny

import gpt2nb
from gpt2nb.batching.rows import make_rows
from gpt2nb.batching.templated import TemplateFormat, turn_format
from gpt2nb.tokenizer import IGNORED, Tokenizer

# This one puts the persona into the first turn, and shortens every reply but the last.
REWRITING = (
    "{% for each in messages if each.role != 'system' %}"
    "{% if each.role == 'user' %}<|open|>{{ messages[0].content if loop.first }} {{ each.content }}>"
    "{% else %}{{ each.content if loop.last else each.content[:2] }}<|close|>{% endif %}{% endfor %}"
)
TURNS = ["a fox?", "yes, fox!", "and owl?", "no owl", "newt?", "two of them"]


def tokenizer_with(template):
    files = tiny.tokenizer().with_tokens(["<|open|>", "<|close|>"]).files()
    return Tokenizer(b"".join(files["tokenizer.json"]).decode(), {"chat_template.jinja": template.encode()})


def learned_after(template, turns, context, replies_only=True):
    """Each stretch of text that is learned, with all that the model has read before it."""
    tokenizer = tokenizer_with(template)
    dialogues = gpt2nb.read_dialogues(
        ["System: Be kind", *(f"{('User', 'Bot')[i % 2]}: {t}" for i, t in enumerate(turns))]
    )
    rows = make_rows(list(dialogues), context, turns=turn_format(tokenizer, (), ()), replies_only=replies_only)
    found = []
    for index in range(len(rows)):
        batch = rows.batch([index], [index], fixed=False)
        ids, targets = batch.ids[0].tolist(), batch.targets[0].tolist()
        assert len(ids) <= context
        for place, target in enumerate(targets):
            if target != IGNORED and (place == 0 or targets[place - 1] == IGNORED):
                found.append([tokenizer.decode(ids[: place + 1]), ""])
            if target != IGNORED:
                found[-1][1] += tokenizer.decode([target])
    return found, len(rows)


@pytest.mark.parametrize(("template", "rows"), [(families.TEMPLATE, 1), (REWRITING, 3)], ids=["plain", "rewriting"])
def test_each_reply_alone_is_learned_after_the_prompt_that_transformers_makes(template, rows):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(families.folder("llama", template))
    messages = [{"role": "system", "content": "Be kind"}]
    messages += [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(TURNS)]
    prompts = [
        theirs.apply_chat_template(messages[:end], tokenize=False, add_generation_prompt=True) for end in (2, 4, 6)
    ]
    wanted = [[prompt, reply + "<|close|>"] for prompt, reply in zip(prompts, TURNS[1::2])]
    assert learned_after(template, TURNS, 256) == (wanted, rows)


def test_a_long_dialogue_loses_whole_turns_and_keeps_its_persona_and_every_reply():
    found, rows = learned_after(families.TEMPLATE, TURNS * 5, 100)
    assert rows > 3 and [reply for _, reply in found] == [each + "<|close|>" for each in TURNS[1::2] * 5]
    assert all(prompt.startswith("<|open|>system\nBe kind<|close|>\n<|open|>user\n") for prompt, _ in found)


def test_the_users_turns_can_be_learned_too():
    found, _ = learned_after(families.TEMPLATE, TURNS, 256, replies_only=False)
    assert "and owl?" in "".join(text for _, text in found)


def test_what_closes_a_reply_ends_generation():
    assert tokenizer_with(families.TEMPLATE).end_ids == (256, 258)


def test_a_template_that_says_what_our_format_says_leaves_the_data_as_it_was():
    tokenizer = tokenizer_with("{% for each in messages %}{{ each.content }}{{ eos_token }}{% endfor %}")
    assert not isinstance(turn_format(tokenizer, (), ()), TemplateFormat)


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ raise_exception('No system role') }}", "No system role"), ("{{ ''.__class__.__mro__ }}", "unsafe")],
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_reported(template, message):
    model = gpt2nb.LanguageModel(tiny.module(vocab_size=259), tokenizer_with(template))
    with pytest.raises(gpt2nb.Error, match=f"chat template failed.*{message}"):
        model.chat("Hello")
    assert tiny.finetune(data=tiny.DIALOGUES, start=model, speakers=("A: ", "B: "), steps=1).model.chat("Hi", seed=0)
