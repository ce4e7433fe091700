"""A model is asked as it was taught, by every call and export. The templates and samples are model-written."""

import json
import warnings
from pathlib import Path

import pytest
import tiny
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import gpt2nb
from gpt2nb.batching.templated import turn_format
from gpt2nb.tokenizer.reasoning import THINK, AnswerStream, Marks

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::gpt2nb.Notice")

TURN = "{% for m in messages %}<|open|>{{ m.role }}\n"
BLOCK = "{% if m.role == 'assistant' and loop.last %}<think>\n{{ m.reasoning_content or '' }}\n</think>\n\n{% endif %}"
REST = "{{ m.content }}<|close|>{% endfor %}{% if add_generation_prompt %}<|open|>assistant\n"
TEMPLATES = {
    "plain": TURN + REST + "{% endif %}\n",
    "thinks": TURN + BLOCK + REST + "{% endif %}",
    "switch": TURN + BLOCK + REST + "<think>\n{{ '' if enable_thinking else '\n</think>\n\n' }}{% endif %}",
    "brackets": (
        "{% for m in messages %}{% if m.role != 'assistant' %}[Q]{{ m.content }}[/Q]{% else %}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ '[THINK]' ~ p.thinking ~ '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}"
        "<|close|>{% endif %}{% endfor %}"
    ),
    "channels": (
        "{% for m in messages %}{% if m.role == 'assistant' %}{% if m.thinking and loop.last %}"
        "<|open|>bot<|on|>notes<|text|>{{ m.thinking }}<|end|>{% endif %}<|open|>bot<|on|>final<|text|>{{ m.content }}"
        "{{ '<|close|>' if loop.last else '<|end|>' }}{% else %}<|open|>{{ m.role }}<|text|>{{ m.content }}<|end|>"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<|open|>bot{% endif %}"
    ),
    "no closer": (
        "{% for m in messages %}{{ '[Q]' if m.role != 'assistant' else '[/Q]' }}{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}[/Q]{% endif %}"
    ),
    "tools": "{% if tools %}{{ tools | map(attribute='function.name') | join }}{% endif %}"
    + TURN
    + REST
    + "{% endif %}",
}
SPECIAL = ["<|close|>", "<|open|>", "[Q]", "[/Q]", "[THINK]", "[/THINK]", "<|on|>", "<|text|>", "<|end|>"]
WORDS = {"owl?": "up", "a fox?": "down", "big cat?": "up", "newt?": "down"}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"properties": {}}, "strict": True}}]


def folder(template, ends=(256,)):
    """A GPT-2 with one token a byte, and with a template of its own."""
    path = tiny.model(vocab_size=256 + len(SPECIAL), n_positions=512).save("base")
    engine = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    engine.pre_tokenizer, engine.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    engine.add_special_tokens(SPECIAL)
    (path / "tokenizer.json").write_text(engine.to_str(), "utf-8")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL[0]}
    settings |= {"chat_template": TEMPLATES[template]} if template else {}
    (path / "tokenizer_config.json").write_text(json.dumps(settings), "utf-8")
    (path / "generation_config.json").write_text(json.dumps({"eos_token_id": list(ends)}), "utf-8")
    return path


def records(system=None, reasoning=None, inline="", **more):
    def messages(question, word):
        reply = {"role": "assistant", "content": inline.format(f"so {word}") + word}
        reply |= {"reasoning_content": reasoning.format(word)} if reasoning else {}
        return [*[{"role": "system", "content": system}] * bool(system), {"role": "user", "content": question}, reply]

    return [{"messages": messages(*each), **more} for each in WORDS.items()]


def tuned(template, data, **settings):
    usual = {"steps": 120, "lr": 0.01, "context": 256, "validation": 0}
    return tiny.finetune("run", data, folder(template), **usual | settings)


CASES = {
    "our format, a persona": (None, records(system='Say "it" \\ {{ so }}')),
    "a persona": ("plain", records(system="Be brief")),
    "no closer": ("no closer", records()),
    "tools": ("tools", records(tools=TOOLS)),
    "thinks": ("thinks", records(reasoning="so {}")),
    "thinks at length": ("thinks", records(reasoning="{}" + "." * 110)),
    "could think": ("thinks", records()),
    "switch": ("switch", records(reasoning="so {}")),
    "brackets in the text": ("brackets", records(inline="[THINK]{}[/THINK]")),
    "brackets from a field": ("brackets", records(reasoning="so {}")),
    "channels": ("channels", records()),
    "channels from a think block": ("channels", records(inline="<think>{}</think>")),
}


@pytest.mark.parametrize("case", [pytest.param(each, marks=[pytest.mark.slow] * ("length" in each)) for each in CASES])
def test_every_call_and_export_gives_the_same_answers(case):
    template, data = CASES[case]
    questions, words = list(WORDS), list(WORDS.values())
    steps = 400 if "length" in case else 120
    first = tuned(template, data, steps=steps)
    run = tiny.finetune("second", data, first, lora=2, steps=1, lr=1e-4, context=256, validation=0)
    model = run.model
    assert model.labels == ["down", "up"]
    assert model.ask(questions) == model.ask(questions, choices=["up", "left", "down"]) == words
    assert [model.chat(each, reset=True) for each in questions] == words
    assert bool(model.conversation.reasoning) == model.module.config.thinking
    assert [each["after"] for each in run.evaluate(list(map(list, WORDS.items())), base=False).examples] == words

    saved, adapter = model.save("saved"), run.save_adapter("adapter")
    for again in (gpt2nb.open_run("second").model, gpt2nb.load(adapter), gpt2nb.load(gpt2nb.load(saved).save("again"))):
        assert again.ask(questions) == words
    assert Path("again/chat_template.jinja").read_bytes() == Path("saved/chat_template.jinja").read_bytes()
    assert Path("adapter/chat_template.jinja").read_bytes() == Path("saved/chat_template.jinja").read_bytes()
    pipe = transformers.pipeline("text-generation", str(saved), device="cpu", batch_size=4)
    replies = pipe([[{"role": "user", "content": each}] for each in questions])
    assert [each[0]["generated_text"][-1]["content"].rpartition("</think>\n\n")[2] for each in replies] == words


def test_a_system_prompt_is_announced_and_can_be_replaced():
    model = tuned("plain", records(system="Be brief"), steps=1).model
    with pytest.warns(gpt2nb.Notice, match="system prompt.*'Be brief'"):
        model.save("saved")
    theirs = transformers.AutoTokenizer.from_pretrained("saved")
    assert "chat_template" not in json.loads(Path("saved/tokenizer_config.json").read_bytes())
    for persona in ([], ["Be long"]):
        asker = model.asker()
        (prompt,) = asker.prompts([asker.history(persona, ["Hi"])])
        messages = [*({"role": "system", "content": each} for each in persona), {"role": "user", "content": "Hi"}]
        text = theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert text == model.tokenizer.decode(prompt.ids) and ("brief" in text) != bool(persona)


@pytest.mark.parametrize(
    ("template", "marks"),
    [
        ("plain", THINK),
        ("brackets", Marks("[THINK]", "[/THINK]")),
        ("channels", Marks("<|on|>notes<|text|>", "<|end|><|open|>bot<|on|>final<|text|>")),
    ],
)
def test_the_marks_come_from_the_template(template, marks):
    assert turn_format(gpt2nb.load(folder(template)).tokenizer, (), ()).marks == marks


@pytest.mark.parametrize("text", ["<think>a</think>\n\n    b\nc", "\n    b\nc", "LEAD    b\nc"])
def test_a_stream_keeps_indentation_however_it_is_cut(text):
    for pieces in ([text], list(text)):
        assert "".join(AnswerStream(THINK, False, "LEAD").answer(pieces)) == "    b\nc"


@pytest.mark.parametrize("speakers", [None, ("A: ", "B: ")])
def test_indentation_is_kept_and_counts(speakers):
    table = [{"prompt": "def f():", "completion": "    y = 2\n    return y"}]
    run = tiny.finetune(data=table, steps=60, lr=0.01, context=64, speakers=speakers)
    assert run.model.ask("def f():") == run.model.chat("def f():", temperature=0) == table[0]["completion"]
    assert run.evaluate([["def f():", "y = 2\n    return y"]], base=False).after["exact_match"] == 0


def read_by(model, message, **options):
    seen = []
    hook = model.module.transformer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].tolist()))
    model.chat(message, **{"max_new_tokens": 1} | options)
    hook.remove()
    return model.tokenizer.decode(seen[0])


@pytest.mark.parametrize(("template", "keeps"), [("plain", True), (None, False)])
def test_a_chat_model_keeps_its_history_and_the_option_goes_first(template, keeps):
    model = tuned(template, records(), steps=1).model
    model.chat("earlier", max_new_tokens=1)
    assert [("earlier" in read_by(model, "now", history=each)) for each in (None, True, False)] == [keeps, True, False]
    theirs = transformers.AutoTokenizer.from_pretrained(model.save("saved"))
    messages = [{"role": role, "content": role} for role in ("user", "assistant", "user")]
    assert (theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True).count("user") > 1) == keeps


def test_tools_reach_the_template_or_are_reported():
    model = gpt2nb.load(folder("tools"))
    assert read_by(model, "Hi", tools=[{"name": "bake"}]).startswith("bake<|open|>")
    with pytest.raises(gpt2nb.Error, match="JSON schemas"):
        model.ask("Hi", tools=[print])
    with pytest.warns(gpt2nb.Notice, match="tools has no effect"):
        tiny.model().ask("Hi", tools=TOOLS, max_new_tokens=1)


def test_a_base_model_may_not_reason_where_the_run_taught_no_reasoning():
    assert gpt2nb.load(folder("thinks")).asker().sampling.max_new_tokens == 256
    model = tiny.finetune("run", records(), "base", steps=1, context=128).model
    assert model.asker().sampling.max_new_tokens == 100 and read_by(model, "Hi").endswith("</think>\n\n")
    assert read_by(model, "Hi", thinking=True, reset=True).endswith("assistant\n")


def test_an_adapter_with_a_tokenizer_keeps_its_bases_end_tokens():
    run = tiny.finetune("run", records(), folder("no closer", ends=(256, 258)), lora=2, steps=1)
    adapter = run.save_adapter("adapter")
    (adapter / "generation_config.json").unlink()
    assert (
        gpt2nb.load(adapter).tokenizer.end_ids == gpt2nb.load(run.model.save("saved")).tokenizer.end_ids == (256, 258)
    )


def test_ask_says_what_it_cuts_and_refuses_what_is_no_question():
    model = gpt2nb.load(folder("switch"))
    for options in ({"max_new_tokens": 2}, {"choices": ["a", "b"], "thinking": False}):
        with pytest.warns(gpt2nb.Notice, match="middle of 1 question is left out"):
            model.ask(["short", "long " * 200], **options)
    for options in ({}, {"choices": ["a", "b"]}):
        with pytest.warns(gpt2nb.Notice, match="reasoning did not end"):
            model.ask("Hi", thinking=True, max_new_tokens=2, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.ask("Hi", thinking=False, max_new_tokens=2)
    for table in (pytest.importorskip("pandas").DataFrame({"text": ["a"]}), {"role": "user", "content": "Hi"}):
        with pytest.raises(gpt2nb.Error, match="not a whole"):
            model.ask(table)
    with torch.no_grad():
        model.module.output_weight[:] = torch.nan
    with pytest.raises(gpt2nb.Error, match="NaN"):
        model.ask("Hi", choices=["a", "b"], thinking=False)
