"""Generation and scoring take memory in bounded portions, and refuse what could never end."""

import pytest
import tiny

import gpt2nb
from gpt2nb.generation import decode, kv_cache, scoring


def shapes_read(model):
    shapes = []
    model.module.embeddings[0].register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    return shapes


def test_long_prompts_go_in_smaller_batches_and_give_the_same_texts(monkeypatch):
    model = tiny.model()
    prompts = [f"{n} " + "owl " * (12 if n % 7 == 0 else 1) for n in range(30)]
    wanted = model.generate(prompts, max_new_tokens=4, seed=0)
    monkeypatch.setattr(decode, "_BATCH_BYTES", 2**18, raising=False)
    shapes = shapes_read(model)
    assert model.generate(prompts, max_new_tokens=4, seed=0) == wanted
    bytes_a_token = 4 * (2 * 2 * 32 + 3 * 128)
    assert max(shape.numel() for shape in shapes) * bytes_a_token <= 2**18 and max(shapes)[0] > 1


def test_room_for_a_long_text_is_not_set_aside_at_once(monkeypatch):
    model = tiny.model(n_positions=2**15)
    rooms = []
    begin = kv_cache.KVCache.start
    monkeypatch.setattr(kv_cache.KVCache, "start", lambda self, *args: rooms.append(self.room) or begin(self, *args))
    next(model.stream("a", max_new_tokens=30_000, seed=0))
    assert rooms[0] < 2000


def test_a_long_window_is_scored_in_bounded_parts(monkeypatch):
    monkeypatch.setattr(scoring, "_LONGEST_WINDOW", 50, raising=False)
    model = tiny.model(n_positions=2048)
    shapes = shapes_read(model)
    model.perplexity(tiny.TEXT[0])
    assert max(shape[1] for shape in shapes) == 50
    model.perplexity(tiny.TEXT[0], stride=200)
    assert max(shape[1] for shape in shapes) == 200


def test_a_long_text_gets_the_ids_that_it_would_get_at_once(monkeypatch):
    model = tiny.model()
    wanted = model.perplexity(tiny.TEXT[0])
    monkeypatch.setattr("gpt2nb.batching.tokens.CHUNK", 50)
    assert model.perplexity(tiny.TEXT[0]) == wanted == model.perplexity(tiny.TEXT)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.generate("a", samples=10**12),
        lambda model: model.generate(["a"] * 1000, max_new_tokens=10**6),
        lambda model: model.chat("a", best_of=10**12),
        lambda model: model.perplexity("an owl " * 200_000, stride=1),
    ],
)
def test_an_absurd_size_is_refused(call):
    with pytest.raises(gpt2nb.Error, match="at most|the limit is"):
        call(tiny.model(n_positions=1024))
