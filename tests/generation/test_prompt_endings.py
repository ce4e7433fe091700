"""Where a prompt or a sample ends within a token or a character."""

import pytest
import tiny
import torch

from gpt2nb.generation.decode import TextStream


@pytest.mark.slow
@pytest.mark.parametrize("prompt", ["The ferry left the harbour at", "She opened the"])
def test_a_prompt_that_ends_in_a_space_goes_on_as_it_would_without(distilgpt2, prompt):
    options = {"temperature": 0, "max_new_tokens": 5}
    wanted = prompt + distilgpt2.generate(prompt, **options)
    assert f"{prompt} " + "".join(distilgpt2.stream(f"{prompt} ", **options)) == wanted


@pytest.mark.slow
def test_the_space_is_kept_where_the_model_would_rather_write_none(distilgpt2):
    prompt = "It rained. On the other hand"
    options = {"temperature": 0, "max_new_tokens": 1}
    assert not distilgpt2.generate(prompt, **options).startswith(" ")
    logits = distilgpt2.module(torch.tensor([distilgpt2.tokenizer.encode(prompt)])).logits[0, -1]
    pieces = (distilgpt2.tokenizer.decode([each]) for each in logits.argsort(descending=True))
    likeliest_with_a_space = next(each for each in pieces if each.startswith(" "))
    assert " " + distilgpt2.generate(f"{prompt} ", **options) == likeliest_with_a_space


def test_a_sample_never_ends_in_half_a_character(tokenizer):
    stream = TextStream(tokenizer)
    assert [stream.add(each, last=each == 97) for each in (*tokenizer.encode("Hi"), 8582, 97)] == ["Hi", "", ""]
    texts = tiny.model().generate("a", samples=32, max_new_tokens=5, top_k=0, seed=0)
    assert any("\ufffd" in each for each in texts) and not any(each.endswith("\ufffd") for each in texts)
