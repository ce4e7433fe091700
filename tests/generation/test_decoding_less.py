"""What decoding leaves out, each against the plain computation."""

import pickle

import pytest
import tiny
import torch

import gpt2nb
from gpt2nb.generation import cpu_kernels
from gpt2nb.generation import device as placing
from gpt2nb.generation.decode import Prompt, joined, write
from gpt2nb.generation.sampling import Sampling
from gpt2nb.runtime import weight_cache
from gpt2nb.runtime.hardware.host import Host

GREEDY = {"temperature": 0, "max_new_tokens": 12, "device": "cpu"}
needs_fbgemm = pytest.mark.skipif("fbgemm" not in torch.backends.quantized.supported_engines, reason="needs fbgemm")


def watched(model, monkeypatch):
    """The shape of each pass, seen without a hook."""
    shapes = []
    plain = type(model.module).hidden_states

    def hidden_states(self, ids, *inputs, **options):
        shapes.append(tuple(ids.shape))
        return plain(self, ids, *inputs, **options)

    monkeypatch.setattr(type(model.module), "hidden_states", hidden_states)
    return shapes


@pytest.fixture
def packings(monkeypatch):
    counted = []
    plain = cpu_kernels._fbgemm_fp16
    monkeypatch.setattr(cpu_kernels, "_fbgemm_fp16", lambda *layer: (counted.append(1), plain(*layer))[1])
    assert cpu_kernels.works(cpu_kernels._fbgemm_fp16)
    counted.clear()
    return counted


@needs_fbgemm
@pytest.mark.widgets  # so that it also runs on the older torch of a twin
def test_fp16_is_the_exact_computation_on_rounded_weights():
    net = tiny.module(n_embd=384)
    rounded = tiny.module(n_embd=384)
    ids = torch.arange(20)[None]
    for name, each in rounded.named_parameters():
        if ".h." in name and each.dim() == 2:
            each.data = each.half().float()
    with torch.no_grad(), cpu_kernels.decoding(net, 1, 1, 2**40, "fp16") as fast:
        found = fast.logits(fast.hidden_states(ids))
        wanted = rounded.hidden_states(ids) @ rounded.output_weight.half().float().t()
        assert 20 * (found - wanted).abs().max() < (found - net(ids).logits).abs().max() < 0.05
    assert torch.equal(tiny.flat(net), tiny.flat(tiny.module(n_embd=384)))


@needs_fbgemm
def test_fp16_weights_are_packed_once_until_they_change_or_training_begins(packings):
    model = tiny.model(n_embd=384)
    exact = model.generate("the owl", **GREEDY)
    assert not packings
    assert model.generate("the owl", precision="fp16", **GREEDY) == exact and len(packings) == 9
    assert "".join(model.stream("the owl", precision="fp16", **GREEDY)) == exact
    model.chat("the owl", precision="fp16", **GREEDY)
    assert len(packings) == 9
    model.module.transformer.h[0].mlp.c_proj.weight.data.neg_()
    assert exact != model.generate("the owl", precision="fp16", **GREEDY) == model.generate("the owl", **GREEDY)
    assert len(packings) == 18 and weight_cache.holds(model.module, cpu_kernels._fbgemm_fp16)
    pickle.dumps(model)
    tiny.finetune(steps=1)
    assert not weight_cache.holds(model.module, cpu_kernels._fbgemm_fp16)


@needs_fbgemm
def test_without_room_for_the_copy_fp16_is_exact(packings, monkeypatch):
    model = tiny.model(n_embd=384)
    monkeypatch.setattr(placing, "inspect_host", lambda *_: Host(2**30, tiny.flat(model).nbytes, 2))
    assert model.generate("a", precision="fp16", **GREEDY) == model.generate("a", **GREEDY) and not packings


@needs_fbgemm
def test_the_playground_and_the_chat_decode_in_fp16(packings):
    gpt2nb.widgets.playground(tiny.model(n_embd=384)).write.click()
    assert len(packings) == 9
    chat = gpt2nb.widgets.chat(tiny.model(n_embd=384), max_new_tokens=2)
    tiny.say(chat, "a")
    assert len(packings) == 18


def test_equal_prompts_are_read_once_and_finished_rows_leave(monkeypatch):
    model = tiny.model()
    options = {"seed": 0, "max_new_tokens": 40, "stop": list("abcdefgh"), "device": "cpu"}
    prompts = ["the owl", "a", "the owl"]
    shapes = watched(model, monkeypatch)
    texts = model.generate(prompts, samples=3, **options)
    rows = [count for count, _ in shapes[1:]]
    assert shapes[0] == (2, 7) and rows == sorted(rows, reverse=True) and rows[0] > 6 and rows[-1] < 5
    shapes.clear()
    sampling = Sampling(40, stop=options["stop"], seed=0)
    every = [Prompt(model.tokenizer.encode(prompt)) for prompt in prompts for _ in range(3)]
    plain = joined(write(model.module, model.tokenizer, every, sampling, sync=lambda: None), 9)
    assert {count for count, _ in shapes} == {9} and [text for each in texts for text in each] == plain


@pytest.mark.filterwarnings("ignore::gpt2nb.Notice")
@pytest.mark.parametrize("best_of", [1, 3])
@pytest.mark.parametrize("segments", [(), (1, 2, 3)])
def test_a_chat_reads_only_what_is_new_and_answers_as_if_it_had_read_all(best_of, segments, monkeypatch):
    model, forgetful = (tiny.model(n_positions=128, segments=segments) for _ in range(2))
    shapes = watched(model, monkeypatch)
    options = {"max_new_tokens": 6, "seed": 0, "best_of": best_of, "device": "cpu"}
    read = []
    whole = []
    for turn, message in enumerate(tiny.RECORDS[:7]):  # which outgrow the window
        if turn == 3:
            for each in (model, forgetful):
                each.module.transformer.wte.weight.data.mul_(1.5)
        shapes.clear()
        reply = model.chat(message, **options)
        read.append(shapes[0][1])
        shapes.clear()
        with forgetful.module.register_forward_hook(lambda *_: None):
            assert forgetful.chat(message, **options) == reply
        whole.append(shapes[0][1])
    assert read[0] == whole[0] and read[1] < whole[1] - 10 and read[2] < whole[2] - 30 and read[3] == whole[3]
