import math

import pytest
import tiny
import torch
from transformers import GPT2LMHeadModel
from transformers.generation import logits_process as theirs

import gpt2nb
from gpt2nb.generation import cpu_kernels
from gpt2nb.generation.decode import TextStream
from gpt2nb.generation.sampling import Sampling

PROMPTS = ["The river", "On the first cold morning of the year, she", "1, 2, 3,", "Hola, ¿cómo"]


@pytest.fixture(scope="module")
def oracle():
    return GPT2LMHeadModel.from_pretrained("distilgpt2")


@pytest.mark.slow
@pytest.mark.parametrize("fast", [True, False])
def test_greedy_equals_transformers_alone_and_in_batches(distilgpt2, oracle, fast, monkeypatch):
    if not fast:
        monkeypatch.setattr(cpu_kernels, "works", lambda kernel: False)
    with cpu_kernels.decoding(distilgpt2.module, 4, 24, 0) as used:
        assert (used is not distilgpt2.module) == (fast and torch.backends.mkldnn.is_available())
    wanted = []
    options = {"max_new_tokens": 24, "repetition_penalty": 1.3 if fast else 1.0}
    for prompt in PROMPTS:
        ids = torch.tensor([distilgpt2.tokenizer.encode(prompt)])
        new = oracle.generate(ids, do_sample=False, pad_token_id=50256, **options)[0, ids.shape[1] :].tolist()
        wanted.append(distilgpt2.tokenizer.decode(each for each in new if each != 50256))
    assert distilgpt2.generate(PROMPTS, temperature=0, **options) == wanted
    assert distilgpt2.generate(PROMPTS[1], temperature=0, **options) == wanted[1]


def test_the_fast_path_is_dropped_if_its_operator_fails():
    assert not cpu_kernels.works(lambda *_: lambda x: x[:, :3]) and not cpu_kernels.works(lambda *_: torch.ops.no.such)


def test_generation_sees_changed_weights():
    model = tiny.model(n_embd=384)
    before = model.generate(["a"] * 4, temperature=0, max_new_tokens=30)
    fresh = tiny.model(1, n_embd=384)
    for each, other in zip(model.module.parameters(), fresh.module.parameters()):
        each.data.copy_(other)
    after = model.generate(["a"] * 4, temperature=0, max_new_tokens=30)
    assert before != after == fresh.generate(["a"] * 4, temperature=0, max_new_tokens=30)


@pytest.mark.parametrize(("temperature", "k", "p", "penalty"), [(1, 0, 1, 1), (0.7, 40, 0.9, 1.3), (1.5, 0, 0.3, 0.8)])
def test_filters_agree_with_transformers(temperature, k, p, penalty):
    logits = 3 * torch.randn(500, generator=torch.Generator().manual_seed(0))
    seen = list(range(0, 500, 3))
    processors = [
        theirs.RepetitionPenaltyLogitsProcessor(float(penalty)),
        theirs.TemperatureLogitsWarper(float(temperature)),
    ]
    processors += [theirs.TopKLogitsWarper(k or 500), theirs.TopPLogitsWarper(p)]
    wanted = theirs.LogitsProcessorList(processors)(torch.tensor([seen]), logits[None].clone())[0].softmax(0)
    sampling = Sampling(temperature=temperature, top_k=k, top_p=p, repetition_penalty=penalty)
    ids, chances = sampling.shortlist(sampling.penalised(logits, seen))
    torch.testing.assert_close(torch.zeros(500).index_put((ids,), chances), wanted)


def test_shapes_seeds_and_empty_prompts():
    model = tiny.model()
    options = {"max_new_tokens": 12, "seed": 3}
    text = model.generate("a", **options)
    assert text == "".join(model.stream("a", **options)) != model.generate("a", max_new_tokens=12, seed=4)
    assert model.generate(["a", "longer"], **options)[0] == text
    assert len(set(model.generate("", samples=20, **options))) > 17
    assert [len(each) for each in model.generate(["a", "b"], samples=3, **options)] == [3, 3]
    assert model.generate([]) == [] and model.generate("a", max_new_tokens=0) == ""
    assert model.generate("a", max_new_tokens=12) != model.generate("a", max_new_tokens=12)


@pytest.mark.slow
def test_stop_strings_span_tokens_and_are_never_streamed(distilgpt2):
    options = {"temperature": 0, "max_new_tokens": 12}
    whole = distilgpt2.generate("1, 2, 3,", **options)
    stop = whole[4:9]
    assert "".join(distilgpt2.stream("1, 2, 3,", stop=["zebra", stop], **options)) == whole[: whole.index(stop)]


def test_an_emoji_streams_whole(tokenizer):
    stream = TextStream(tokenizer)
    assert [stream.add(each) for each in (8582, 97, 245)] == ["", "", "\U0001f917"]


def test_the_window_slides_and_stays_cheap():
    model = tiny.model()
    lengths = []
    model.module.transformer.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    prompt = tiny.TEXT[0][:100]
    text = model.generate(prompt, temperature=0, max_new_tokens=200, repetition_penalty=1.0)
    assert len(lengths) == 200 and max(lengths) <= 62 and sum(lengths) < 200 * 5
    ids = model.tokenizer.encode(prompt)[-48:]
    for _ in range(30):
        ids = ids[-48:] if len(ids) > 62 else ids
        ids.append(int(model.module(torch.tensor([ids])).logits[0, -1].argmax()))
    assert model.tokenizer.decode(ids[-30:]) in text[:30]


@pytest.mark.parametrize("stride", [None, 24])
def test_perplexity_is_per_predicted_token(stride):
    model = tiny.model()
    text = tiny.TEXT[0][:150]
    ids = torch.tensor(model.tokenizer.encode(text))
    losses = {}
    for start in range(0, 150, stride or 64):
        window = ids[start : start + 64]
        each = torch.nn.functional.cross_entropy(
            model.module(window[None]).logits[0, :-1], window[1:], reduction="none"
        )
        losses = dict(enumerate(each.tolist(), start + 1)) | losses
    assert model.perplexity(text, stride) == pytest.approx(math.exp(sum(losses.values()) / len(losses)), rel=1e-5)


def test_calls_leave_the_module_as_it_was():
    model = tiny.model()
    model.module.train().set_dropout(0.5)
    assert model.generate("a", temperature=0) == tiny.model().generate("a", temperature=0)
    stream = model.stream("a")
    next(stream)
    assert torch.is_grad_enabled()
    stream.close()
    assert all(each.training for each in model.module.modules())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"top_p": 1.5}, "at most 1"),
        ({"precision": "int8"}, "one of 'fp32', 'fp16'"),
        ({"stop": ""}, "not empty"),
        ({"samples": 0}, "1 or more"),
        ({"prompt": 7}, "must be a string"),
        ({"device": "gpu"}, "one of 'cpu', 'cuda'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(gpt2nb.Error, match=message):
        tiny.model().generate(**options)
