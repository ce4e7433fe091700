"""Every call sees the same part of a long text, and none predicts from the positions that pretraining leaves out."""

import copy
import math

import pytest
import tiny
import torch

import gpt2nb
from gpt2nb.generation import inside
from gpt2nb.generation.inside import piece_after

pytestmark = pytest.mark.filterwarnings("ignore::gpt2nb.Notice")
LONG = tiny.TEXT[0][:200]


def likeliest_in_the_inspector(model, text):
    found = model.inspect(model.tokenizer.encode(text))
    chance, token = found.logits.softmax(0).max(0)
    piece = piece_after(model.tokenizer, found.ids, int(token))
    assert found.guesses[-1][-1] == (piece, pytest.approx(float(chance), abs=1e-4))
    return piece, float(chance)


@pytest.fixture(scope="module")
def pair():
    """A model, and a copy whose last two positions would spoil whatever is predicted from them."""
    spoiled = tiny.model()
    with torch.no_grad():
        spoiled.module.transformer.wpe.weight[-2:] = 50 * torch.linspace(-1, 1, 32)
    return tiny.model(), spoiled


@pytest.mark.parametrize("length", [61, 62, 63, 64, 65, 150])
def test_the_inspector_next_tokens_and_generate_agree(pair, length):
    model, spoiled = pair
    text = LONG[: length - 1] + "x"
    ((piece, chance),) = model.next_tokens(text, 1)
    assert spoiled.next_tokens(text, 1) == [(piece, chance)]
    assert likeliest_in_the_inspector(spoiled, text) == (piece.rstrip("\ufffd"), pytest.approx(chance))
    assert spoiled.generate(text, temperature=0, max_new_tokens=1) == piece.rstrip("\ufffd")
    assert spoiled.generate(text, seed=0, max_new_tokens=40) == model.generate(text, seed=0, max_new_tokens=40)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.chat(LONG, reset=True, temperature=0, min_new_tokens=9, max_new_tokens=9),
        lambda model: model.ask(LONG, min_new_tokens=9, max_new_tokens=9),
        lambda model: model.probabilities(LONG, ["yes", "no"]),
        lambda model: model.rank(LONG, ["yes", "no"]),
    ],
    ids=["chat", "ask", "probabilities", "rank"],
)
def test_a_question_that_fills_the_window_is_not_answered_from_its_last_positions(pair, call):
    model, spoiled = pair
    assert call(spoiled) == call(model)


@pytest.mark.parametrize("call", ["generate", "stream", "next_tokens"])
def test_a_cut_prompt_is_reported(call, recwarn):
    ask = getattr(tiny.model(), call)
    ask("x" * 62)
    assert not recwarn.list
    with pytest.warns(gpt2nb.Notice, match="start of 1 prompt is left out.* last 48 tokens"):
        ask("x" * 63)


def test_a_cut_text_keeps_the_bos_that_the_model_expects():
    tokenizer = copy.copy(tiny.tokenizer())
    tokenizer.bos_id = tokenizer.eos_id
    model = gpt2nb.LanguageModel(tiny.module(), tokenizer)
    rows = []
    model.module.embeddings[0].register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0][0].tolist()))
    text = LONG + "x"
    model.next_tokens(text)
    model.generate(text, max_new_tokens=1)
    found = model.inspect(tokenizer.encode(text))
    assert set(map(tuple, rows)) == {(tokenizer.bos_id, *tokenizer.encode(text)[-48:])}
    assert "".join(found.pieces) == "<|endoftext|>" + text[-48:]


def test_with_a_long_window_the_inspector_still_predicts_from_the_whole_text(monkeypatch):
    monkeypatch.setattr(inside, "_MOST_INSPECTED", 32)
    model = tiny.model()
    found = model.inspect(model.tokenizer.encode(LONG[:50]))
    assert len(found.ids) == 24 and found.is_read_further_back
    assert math.isclose(found.logits.softmax(0).max(), model.next_tokens(LONG[:50], 1)[0][1], rel_tol=1e-5)


@pytest.mark.slow
def test_distilgpt2_does_not_end_a_text_because_its_window_is_full(distilgpt2):
    text = " ".join(tiny.RECORDS * 8)
    ids = distilgpt2.tokenizer.encode(text)[:1023]
    found = dict(distilgpt2.next_tokens(distilgpt2.tokenizer.decode(ids), k=1000))
    assert len(ids) == 1023 and found.get("<|endoftext|>", 0) < 0.001
