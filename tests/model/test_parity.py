"""Our model against transformers', through folders in both directions."""

import copy
import io
import pickle

import pytest
import tiny
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2DoubleHeadsModel, GPT2LMHeadModel

import gpt2nb
from gpt2nb.model.config import PUBLISHED
from gpt2nb.model.gpt2 import GPT2
from gpt2nb.model.lora import add_lora, merge_lora
from gpt2nb.model.loss import chunked_loss, lookup
from gpt2nb.model.output import Head

SENTENCE = "The ferry left at dawn, and señor Ruiz wasn't on it. 🤗"
SIZES = {"n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": 64, "vocab_size": 257}


def from_transformers(theirs, folder):
    tiny.model().save(folder)  # for its tokenizer
    theirs.save_pretrained(folder)
    return gpt2nb.load(folder).module


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilgpt2", "gpt2"])
def test_real_logits_match_both_ways(name):
    ours = gpt2nb.load(name)
    ids = torch.tensor([ours.tokenizer.encode(SENTENCE)])
    with torch.no_grad():
        for source in (name, ours.save("saved")):
            theirs = AutoModelForCausalLM.from_pretrained(source)
            assert AutoTokenizer.from_pretrained(source).encode(SENTENCE) == ids[0].tolist()
            torch.testing.assert_close(ours.module(ids).logits, theirs(ids).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("direction", ["load", "save"])
@pytest.mark.parametrize(
    "options", [{}, {"n_inner": 48, "activation_function": "gelu", "scale_attn_by_inverse_layer_idx": True}]
)
def test_loss_and_gradients_match(direction, options):
    if direction == "load":
        theirs = GPT2LMHeadModel(GPT2Config(**SIZES, **options, initializer_range=0.1)).eval()
        ours = from_transformers(theirs, "folder")
    else:
        ours = tiny.model(**options)
        theirs = GPT2LMHeadModel.from_pretrained(ours.save("folder"))
        ours = ours.module
    ids = torch.randint(257, (3, 20))
    keep = torch.ones(3, 20, dtype=torch.long)
    keep[1, 15:] = 0
    keep[2, :4] = 0
    labels = ids.masked_fill(keep == 0, -100)
    labels[2, 4] = -100  # predicted from padding
    losses = [each(ids, labels=labels, attention_mask=keep).loss for each in (ours, theirs)]
    sum(losses).backward()
    torch.testing.assert_close(*losses, atol=1e-5, rtol=0)
    gradients = [{name: p.grad for name, p in each.named_parameters()} for each in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)


@pytest.mark.parametrize("direction", ["load", "save"])
def test_both_heads_match(direction):
    if direction == "load":
        theirs = GPT2DoubleHeadsModel(GPT2Config(**SIZES, initializer_range=0.1)).eval()
        ours = from_transformers(theirs, "folder")
    else:
        ours = tiny.model(head="double")
        theirs = GPT2DoubleHeadsModel.from_pretrained(ours.save("folder"))
        ours = ours.module
    ids = torch.randint(257, (2, 3, 12))
    more = {"token_type_ids": torch.randint(257, ids.shape), "mc_token_ids": torch.randint(12, (2, 3))}
    mine, wanted = (each(ids, labels=ids, mc_labels=torch.tensor([2, 0]), **more) for each in (ours, theirs))
    for name in ("logits", "loss", "mc_logits", "mc_loss"):
        torch.testing.assert_close(getattr(mine, name), getattr(wanted, name), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "count"),
    [("gpt2", 124_439_808), ("gpt2-medium", 354_823_168), ("gpt2-large", 774_030_080), ("gpt2-xl", 1_557_611_200)],
)
def test_every_size_has_its_published_weights_and_computes_alike(name, count):
    config = PUBLISHED[name]
    with torch.device("meta"):
        shapes = [tuple(each.shape) for each in GPT2(config).parameters()]
    assert sum(torch.Size(shape).numel() for shape in shapes) == count
    ours = tiny.model(n_layer=1, n_embd=config.n_embd, n_head=config.n_head)
    ids = torch.randint(257, (1, 9))
    theirs = GPT2LMHeadModel.from_pretrained(ours.save("folder"))
    torch.testing.assert_close(ours.module(ids).logits, theirs(ids).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("head", ["lm", "double"])
@pytest.mark.parametrize("lora", [False, True])
def test_models_pickle_and_copy_after_training(head, lora):
    model = tiny.model(head=head)
    ids = torch.randint(257, (2, 8))
    if lora:
        add_lora(model.module, 2, seed=0)
    model.module(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.module.parameters(), 0.1).step()
    buffer = io.BytesIO()
    torch.save(model, buffer)
    buffer.seek(0)
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), torch.load(buffer, weights_only=False)):
        assert torch.equal(twin.module(ids).logits, model.module(ids).logits)
        assert twin.generate("a", seed=1, max_new_tokens=5) == model.generate("a", seed=1, max_new_tokens=5)


def test_no_torchscript_and_every_tensor_follows_the_input():
    net = tiny.module(head="double").to("meta")
    ids = torch.zeros(2, 3, 8, dtype=torch.long, device="meta")
    assert not any(isinstance(each, torch.jit.ScriptModule) for each in net.modules())
    output = net(ids, ids, torch.ones_like(ids), mc_labels=ids[:, 0, 0])
    assert {each.device.type for each in output} == {"meta"}


def test_embeddings_stay_tied_through_moves_and_files():
    model = tiny.model()
    ids = torch.randint(257, (2, 8))
    model.module.double().float()
    loaded = gpt2nb.load(model.save("folder")).module
    assert loaded(ids, labels=ids).loss == model.module(ids, labels=ids).loss
    assert [name for name, each in loaded.named_parameters() if len(each) == 257] == ["transformer.wte.weight"]
    theirs = GPT2LMHeadModel.from_pretrained("folder")
    assert theirs.lm_head.weight is theirs.transformer.wte.weight


@pytest.mark.parametrize("chunk", [1, 7, 1000])
def test_chunked_loss_equals_the_plain_one(chunk):
    ids, targets = torch.randint(1500, (2, 30))
    targets[::4] = -100
    plain, lean = (torch.randn(1500, 16, generator=torch.Generator().manual_seed(0)).requires_grad_() for _ in "ab")
    wanted = F.cross_entropy(plain[ids].tanh() @ plain.t(), targets, reduction="sum")
    found = chunked_loss(lookup(lean, ids).tanh(), Head(lean), targets, chunk, scale=3.0)
    (3 * wanted + 3 * found).backward()
    torch.testing.assert_close((found, lean.grad), (wanted, plain.grad), atol=1e-4, rtol=1e-5)


def test_the_fp16_scale_saves_small_gradients():
    torch.manual_seed(0)
    weight = torch.randn(4000, 16) * 1.6
    start = torch.randn(8, 16)
    targets = torch.randint(4000, (8,))

    def unlikely_rows_gradient(half, scale):
        matrix = weight.clone().requires_grad_()
        hidden = start.clone().requires_grad_()
        with torch.autocast("cpu", torch.float16, enabled=half):
            loss = chunked_loss(hidden, Head(matrix), targets, 4, scale)
        (loss * scale).backward()
        return matrix.grad[(start @ weight.t()).softmax(1).amax(0).index_fill(0, targets, 1) < 3e-8] / scale

    wanted = unlikely_rows_gradient(False, 1.0)
    assert len(wanted) > 0
    assert (unlikely_rows_gradient(True, 2.0**12) - wanted).norm() < 0.05 * wanted.norm()
    assert (unlikely_rows_gradient(True, 1.0) - wanted).norm() > 0.2 * wanted.norm()


def test_lora_equals_peft_and_merges():
    peft = pytest.importorskip("peft")
    ours = tiny.model()
    ids = torch.randint(257, (2, 8))
    adapters = peft.LoraConfig(r=2, lora_alpha=2, target_modules=["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True)
    theirs = peft.get_peft_model(GPT2LMHeadModel.from_pretrained(ours.save("folder")), adapters).eval()
    add_lora(ours.module, 2, seed=0)
    trained = {name: each for name, each in ours.module.named_parameters() if each.requires_grad}
    for name, each in trained.items():
        each.data.normal_(0, 0.1)
        theirs.get_parameter(f"base_model.model.{name[:-1]}{name[-1].upper()}.default.weight").data = each.data.t()
    merged = tiny.module()
    merge_lora(merged, trained)
    for other in (theirs, merged):
        torch.testing.assert_close(ours.module(ids).logits, other(ids).logits, atol=1e-5, rtol=0)
