import io

import pytest
import tiny
import torch

import gpt2nb
from gpt2nb import cli
from gpt2nb.batching.turn_format import ChatHistory, Reply
from gpt2nb.generation import choosing

QUESTIONS = [f"{'is it ' * (number % 3)}a {animal}?" for number, animal in enumerate(tiny.ANIMALS * 4)]
TPUS = [pytest.param("xla", marks=pytest.mark.xla), pytest.param("torchtpu", marks=pytest.mark.torchtpu)]


@pytest.fixture(scope="module", params=[{"speakers": ("A: ", "B: ")}, {"head": "double"}], ids=["speakers", "segments"])
def bot(request, tmp_path_factory):
    data = gpt2nb.read_dialogues(tiny.DIALOGUES)
    settings = {"steps": 30, "lr": 1e-2, "context": 64, "validation": 0, **request.param}
    return tiny.finetune(tmp_path_factory.mktemp("bot"), data, **settings).model


@pytest.mark.parametrize("options", [{}, {"persona": "You count the animals."}, {"temperature": 1, "seed": 3}])
def test_it_equals_chat_with_a_reset(bot, options):
    options = {"max_new_tokens": 8, **options}
    bot.conversation.persona, bot.conversation.turns = [], ["kept", "too"]
    answers = bot.ask(QUESTIONS, **options)
    assert bot.conversation.turns == ["kept", "too"] and len(set(answers)) > 1
    assert bot.ask(QUESTIONS[3], **options) == answers[3]
    assert answers == [bot.chat(each, reset=True, **{"temperature": 0, **options}) for each in QUESTIONS]


def test_choices_are_scored_as_if_each_stood_alone(bot, monkeypatch):
    monkeypatch.setattr(choosing, "_CHOICE_TOKENS_AT_ONCE", 8)
    bot.conversation.persona = []
    choices = ["yes, owl!", "no", "yes, heron!", "yes", "y"]
    turns, history = bot.asker().turns, ChatHistory.of([], ["a owl?"])
    plain = []
    for choice in choices:
        reply = turns.reply(history, Reply({"role": "assistant", "content": choice}))
        ids, segments = turns.flatten([*turns.prompt(history), reply])
        hidden = bot.module.hidden_states(torch.tensor([ids]), segments=segments and torch.tensor([segments]))
        logits = bot.module.logits(hidden)[0, -len(reply.ids) - 1 : -1]
        plain.append(torch.nn.functional.cross_entropy(logits, torch.tensor(reply.ids), reduction="sum").item())
    wanted = pytest.approx((-torch.tensor(plain)).softmax(0).tolist(), rel=1e-3)
    assert list(bot.probabilities(["no?", "a owl?", "a ox?"], choices)[1].values()) == wanted
    asked = choosing.questions(bot.asker(), [history], choices, [""])
    assert next(choosing.probabilities(bot.module, asked, 0, sync=lambda: None))[1] == wanted
    assert bot.ask(["a owl?"], choices=choices) == [choices[plain.index(min(plain))]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"choices": "yes"}, "list of the allowed"),
        ({"choices": []}, "list of the allowed"),
        ({"choices": [1, 2]}, "list of strings"),
        ({"choices": ["a" * 40]}, "Shorten"),
        ({"choices": ["a"], "top_k": 3}, "top_k would have no effect"),
        ({"temprature": 1}, "temperature"),
    ],
)
def test_what_it_refuses(arguments, message):
    assert tiny.model().ask([]) == []
    with pytest.raises(gpt2nb.Error, match=message):
        tiny.model().ask(["a?"], **arguments)


def test_the_terminal_chat_remembers_until_a_reset(bot, monkeypatch, capsys):
    bot.conversation.persona = []
    bot.save("bot")
    monkeypatch.setattr("sys.stdin", io.StringIO("a owl?\n\nand fox?\n/reset\nand fox?\n/quit\nunheard\n"))
    assert cli.main(["chat", "bot", "--temperature", "0", "--max-new-tokens", "8"]) == 0
    said = [("a owl?", True), ("and fox?", False), ("and fox?", True)]
    expected = [bot.chat(message, reset=reset, temperature=0, max_new_tokens=8) for message, reset in said]
    assert [line.rstrip() for line in capsys.readouterr().out.splitlines()] == expected


@pytest.mark.parametrize("device", TPUS)
def test_on_a_tpu_runtime_it_answers_and_evaluates_as_on_the_cpu(device):
    exchanges = gpt2nb.read_dialogues([turns[:2] for turns in tiny.DIALOGUES])
    run = tiny.finetune(data=exchanges, lora=2, steps=10, lr=0.03, validation=0)
    choices = ["yes, owl!", "yes, fox!"]
    assert run.model.ask(QUESTIONS[:2], choices=choices, device=device) == run.model.ask(QUESTIONS[:2], choices=choices)
    there, here = (run.evaluate(exchanges[:4:3], max_new_tokens=3, device=each) for each in (device, "cpu"))
    assert there.examples == here.examples
    assert (there.before, there.after) == (pytest.approx(here.before, rel=1e-3), pytest.approx(here.after, rel=1e-3))
