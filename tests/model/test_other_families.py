"""Families other than GPT-2 through the adapter, against transformers' own computation."""

import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import families
import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import gpt2nb
from gpt2nb.batching.batches import TextBatch
from gpt2nb.batching.rows import rows_of_ids
from gpt2nb.display import html_text
from gpt2nb.generation.decode import Prompt, joined, write
from gpt2nb.generation.sampling import Sampling
from gpt2nb.model.foreign.experts import restacked
from gpt2nb.model.placing import leave_tables_on_host
from gpt2nb.model.reading import load_module
from gpt2nb.settings import Settings
from gpt2nb.training.defaults import resolve
from gpt2nb.training.job import Adaptation, ready_to_train
from gpt2nb.training.objectives import next_token_objective
from gpt2nb.training.step import Stepper
from gpt2nb.widgets.shading import label

KINDS = list(families.OPTIONS)
ON_A_TPU = ["qwen2", "gemma2", "lfm2"]  # each takes seconds to compile; --all-families runs every one
NAMED = ["qwen3", "gemma3_text", "phi3", "smollm3", "lfm2", "gpt_neox"]
IDS = torch.from_numpy(np.random.default_rng(0).integers(90, 120, (3, 21)))
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [5.0] * 4}
PROMPTS = ["the owl", "a"]
xla = pytest.mark.xla
torchtpu = pytest.mark.torchtpu


def kinds_for(device, request):
    if device != "cpu" and not request.config.getoption("all_families"):
        return ON_A_TPU
    # BLOOM calls cumsum, which TorchTPU lowers to a form that is newer than XLA's CPU plugin.
    refused = {"cpu": (), "torchtpu": families.WITH_EXPERTS, "xla": families.WITH_EXPERTS + families.WITH_SHARED_KEYS}
    return [kind for kind in KINDS if (kind, device) != ("bloom", "torchtpu") and kind not in refused[device]]


def whole(tensor):
    return tensor if isinstance(tensor, torch.Tensor) else torch.stack(list(tensor.pieces()))


def one_step_and_some_text(worker, models, settings):
    """Through the chunked loss, recomputation and the cache, as `finetune` and `generate` use them."""
    found = []
    for model in models:
        worker.set_precision("fp32")
        objective = ready_to_train(worker, model.module.train(), Adaptation(settings), next_token_objective)
        measure = objective(worker.move(TextBatch(IDS[:, :-1], IDS[:, 1:])), 1.0)
        measure.loss.backward()
        worker.sync()
        gradients = {}
        for name, weight in model.module.named_parameters():
            gradients[name] = (torch.zeros_like(weight) if weight.grad is None else weight.grad / measure.count).cpu()
        gradients = {name: whole(each) for name, each in restacked(model.module, gradients).items()}
        prompts = [Prompt.of(each, model.tokenizer) for each in PROMPTS]
        sampling = Sampling(6, temperature=0)
        has_fixed_shapes = model.module.takes_masks and not model.module.config.has_experts
        sync = worker.sync if worker.compiles or has_fixed_shapes else None
        try:
            texts = joined(write(model.module.eval(), model.tokenizer, prompts, sampling, sync=sync), len(prompts))
        except gpt2nb.Error as error:
            texts = str(error)
        found.append(((measure.loss / measure.count).item(), gradients, texts))
    return found


@pytest.mark.parametrize("device", ["cpu", pytest.param("xla", marks=xla), pytest.param("torchtpu", marks=torchtpu)])
def test_loss_gradients_and_greedy_text_match_transformers(device, request):
    kinds = kinds_for(device, request)
    models = [gpt2nb.load(families.folder(kind)) for kind in kinds]
    settings = replace(resolve(Settings(), 100), recompute=1, loss_chunk=32)
    workers = 0 if device == "cpu" else 1
    (found,) = gpt2nb.launch(one_step_and_some_text, models, settings, workers=workers, device=device)
    for kind, (loss, gradients, texts) in zip(kinds, found, strict=True):
        theirs = families.theirs(kind)
        wanted = theirs(IDS, labels=IDS).loss
        wanted.backward()
        assert loss == pytest.approx(wanted.item(), abs=1e-5), kind
        expected = {name.replace("embed_out", "lm_head"): each.grad for name, each in theirs.named_parameters()}
        torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=1e-3, msg=lambda text, kind=kind: kind + text)
        if device != "cpu" and kind in families.WITH_OWN_CACHE:
            assert texts.startswith(f"A {kind!r} model changes its tensors' shapes")
        else:
            assert texts == [families.greedy(theirs, tiny.tokenizer(), each, 6) for each in PROMPTS], kind
            assert len(set("".join(texts))) > 1, kind


def lora_losses(worker, folders):
    """Take three steps on one batch for each model, with its weights held as its folder's name says."""
    found = []
    for folder in folders:
        module = load_module(folder, wide=False, quantize=folder.suffix[1:], place=worker.move)
        leave_tables_on_host(module)
        settings = replace(resolve(Settings(lora=2, precision="fp32"), 100), recompute=1, micro_batch=3)
        stepper = Stepper(worker, ready_to_train(worker, module, Adaptation(settings), next_token_objective), settings)
        rows = rows_of_ids(IDS.tolist())
        found.append([stepper.step(rows, range(3), 0.01, step).figures["loss"] for step in range(3)])
        assert all(table.weight.is_cpu for table in module.tables) and module.device.type == worker.device.type
    return found


@pytest.mark.parametrize("device", ["cpu", pytest.param("xla", marks=xla), pytest.param("torchtpu", marks=torchtpu)])
def test_every_family_learns_under_lora_in_few_bits(device, request):
    kinds = kinds_for(device, request)
    names = [kind + bits for kind, bits in zip(kinds, cycle(["", ".int8", ".nf4"]))]
    folders = [families.folder(kind, name=name, dtype=torch.bfloat16) for kind, name in zip(kinds, names)]
    (found,) = gpt2nb.launch(lora_losses, folders, workers=0 if device == "cpu" else 1, device=device)
    for folder, losses in zip(folders, found, strict=True):
        plain = families.theirs(gpt2nb.load(folder, quantize=folder.suffix[1:] or None).save("plain" / folder))
        assert losses[0] == pytest.approx(plain(IDS, labels=IDS).loss.item(), abs=1e-4), folder
        assert losses[2] < losses[1] < losses[0], folder


@pytest.mark.parametrize("device", [pytest.param("xla", marks=xla), pytest.param("torchtpu", marks=torchtpu)])
def test_a_lora_run_with_new_tokens_on_a_tpu_matches_the_cpu(device):
    model = gpt2nb.load(families.folder("qwen2"))
    model.add_tokens(["owl", "fox"])
    options = {"start": model, "steps": 3, "lora": 2, "recompute": 2, "validation": 0}
    run = tiny.finetune(device=device, workers=1, **options)
    plain = tiny.finetune("plain", **options)
    for name in ("loss", "grad_norm"):
        torch.testing.assert_close(tiny.field(run, name), tiny.field(plain, name), rtol=1e-4, atol=0)


@xla
def test_torch_xla_trains_a_model_that_shares_keys_but_refuses_to_recompute_it():
    options = {"start": families.folder("gemma4_text"), "steps": 2, "validation": 0}
    with pytest.raises(gpt2nb.Error, match="Pass recompute=0"):
        tiny.finetune("refused", device="xla", workers=1, recompute=1, **options)
    run = tiny.finetune(device="xla", workers=1, **options)
    plain = tiny.finetune("plain", **options)
    torch.testing.assert_close(tiny.field(run, "grad_norm"), tiny.field(plain, "grad_norm"), rtol=1e-3, atol=0)


@pytest.mark.parametrize("kind", NAMED)
def test_a_tuned_model_is_the_same_in_transformers(kind):
    run = tiny.finetune(start=families.folder(kind), prompt="the")
    assert run.validation_losses[6] < run.validation_losses[0]
    model = run.model
    theirs = families.theirs(run.model.save("tuned"))
    keep = (torch.arange(21) >= torch.tensor([[0], [4], [0]])).long()
    for ours in (model, gpt2nb.load("tuned"), pickle.loads(pickle.dumps(model))):
        mine, wanted = (each(IDS, attention_mask=keep).logits[:, 4:] for each in (ours.module, theirs))
        torch.testing.assert_close(mine, wanted, atol=1e-4, rtol=0)
    text = "".join(model.stream("the owl", temperature=0, max_new_tokens=12))
    assert text == families.greedy(theirs, model.tokenizer, "the owl")
    ids = torch.tensor([model.tokenizer.encode(tiny.RECORDS[0])])
    assert model.perplexity(tiny.RECORDS[0]) == pytest.approx(theirs(ids, labels=ids).loss.exp().item(), rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 500.0}}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}}),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64}),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}),  # which transformers has since taken in
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("gpt_neox", {"use_parallel_residual": False, "tie_word_embeddings": True}),
        ("qwen2", {"hidden_size": 384, "num_hidden_layers": 1}),  # wide enough for the CPU's own kernels
        ("gpt_neox", {"hidden_size": 384, "num_hidden_layers": 1}),
    ],
    ids=str,
)
def test_variants_match(kind, options):
    model = gpt2nb.load(families.folder(kind, **options))
    theirs = families.theirs(kind)
    torch.testing.assert_close(model.module(IDS).logits, theirs(IDS).logits, atol=1e-3, rtol=0)
    wanted = [families.greedy(theirs, model.tokenizer, each) for each in PROMPTS]
    assert model.generate(PROMPTS, temperature=0, max_new_tokens=12) == wanted
    assert model.generate(PROMPTS[0], temperature=0, max_new_tokens=12) == wanted[0]


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
@pytest.mark.parametrize("learning", [{}, {"lora": 2}, {"step_in_backward": True}], ids=str)
def test_memory_techniques_and_resuming_change_nothing(kind, learning):
    start = gpt2nb.load(families.folder(kind))
    plain = tiny.finetune("plain", start=families.folder(kind), recompute=0, **learning)
    lean = {"recompute": 2, "loss_chunk": 20} | ({} if "step_in_backward" in learning else {"micro_batch": 1})
    tiny.finetune("lean", start=kind, on_event=tiny.stop_at(3), **lean, **learning)
    shutil.rmtree(kind)
    with pytest.warns(gpt2nb.Notice, match="goes on from its own checkpoint"):
        run = tiny.finetune("lean", start=Path(kind), **lean, **learning)
    assert run.resumed_from == 3
    tiny.assert_same_run(run, plain, start)
    if "lora" not in learning:
        assert not any(map(torch.equal, run.last.module.parameters(), start.module.parameters()))


def test_bf16_and_dropout():
    options = {"start": gpt2nb.load(families.folder("qwen3")), "steps": 1, "recompute": 1, "lora": 2}
    full = tiny.finetune("full", **options)
    half = tiny.finetune("half", precision="bf16", **options)
    assert half.losses == pytest.approx(full.losses, rel=0.02) and half.losses != full.losses
    noisy = tiny.finetune("noisy", dropout=0.3, **options)
    assert noisy.losses[0] != full.losses[0] and noisy.validation_losses[0] == full.validation_losses[0]


def test_replies_are_ranked_within_the_models_own_template():
    from transformers import AutoTokenizer

    model = gpt2nb.load(families.folder("llama", families.TEMPLATE))
    theirs = AutoTokenizer.from_pretrained("llama")
    prompt = theirs.apply_chat_template([{"role": "user", "content": "a fox?"}], add_generation_prompt=True)[
        "input_ids"
    ]
    reply = theirs.encode("yes<|close|>")
    loss = families.theirs("llama")(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply]))
    with pytest.warns(gpt2nb.Notice, match="ranking head"):
        assert model.rank(["a fox?"], ["yes"]) == pytest.approx([-loss.loss.item()], abs=1e-4)


@pytest.mark.slow
def test_two_workers_match_one():
    start = gpt2nb.load(families.folder("qwen2", families.TEMPLATE))
    start.add_tokens("heron")
    options = {"data": tiny.DIALOGUES, "start": start, "context": 128, "lora": 2, "steps": 3}
    tiny.assert_same_run(tiny.finetune("two", workers=2, **options), tiny.finetune("one", **options), start)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("qwen3", {"lora": 4, "recompute": 1}),
        ("gpt_neox", {"step_in_backward": True}),
        ("qwen3_5_text", {"lora": 4, "recompute": 1}),
        ("gemma4_text", {"lora": 4, "recompute": 1, "selective": 1}),
        ("llama", {"lora": 4, "quantize": "nf4", "dtype": torch.bfloat16}),
    ],
    ids=str,
)
def test_the_traced_plan_matches_a_measurement(kind, settings):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "vocab_size": 2000, "num_hidden_layers": 3}
    if "layer_types" in families.OPTIONS[kind]:
        sizes |= {"num_hidden_layers": 6, "layer_types": 3 * families.OPTIONS[kind]["layer_types"][:2]}
        sizes |= {"vocab_size_per_layer_input": 2000}
    settings = dict(settings)
    path = families.folder(kind, dtype=settings.pop("dtype", torch.float32), **sizes)
    shape = {"batch_size": 4, "micro_batch": 4, "context": 128, "device": "cpu", "workers": 0}
    plan, measured = gpt2nb.plan(path, **shape, **settings), gpt2nb.profile(path, **shape, **settings)
    assert plan.parts["weights"] == pytest.approx(measured.parts["weights"], rel=0.01)
    room_for_a_tile = 4 * 2**20 if "quantize" in settings else 0  # which a CPU keeps, and no trace sees
    assert plan.peak - plan.parts["runtime"] == pytest.approx(measured.peak, rel=0.04, abs=room_for_a_tile)
    assert gpt2nb.plan(path, naive=True, **shape).peak > plan.peak and plan.step_seconds > 0


def test_looking_inside_matches_transformers():
    from transformers import AutoModelForCausalLM

    model = gpt2nb.load(families.folder("qwen3"))
    theirs = AutoModelForCausalLM.from_pretrained("qwen3", attn_implementation="eager")
    output = theirs(torch.tensor([model.tokenizer.encode("the owl")]), output_attentions=True)
    torch.testing.assert_close(model.attention("the owl"), torch.cat(output.attentions))
    best = F.softmax(output.logits[0, -1, :257], -1).max().item()
    assert model.next_tokens("the owl", 1)[0][1] == pytest.approx(best, rel=1e-4)


def test_the_widgets_take_one():
    run = tiny.finetune(start=families.folder("llama", families.TEMPLATE), steps=2)
    views = gpt2nb.widgets
    model = run.model
    planner = views.planner(model, machine="T4")
    inspector = views.inspector(model, text="the owl")
    playground = views.playground(run, prompt="the")
    chat = views.chat(model, temperature=0, max_new_tokens=8)
    playground.controls["temperature"].value = 0
    tiny.say(chat, "a fox?")
    for button in (planner.make_it_fit, playground.write):
        button.click()
    assert "Fits" in planner.verdict.value and "<svg" in planner.curve.value
    assert inspector.columns[0].buttons[0].description == label(model.next_tokens("the owl")[0][0])
    assert html_text(model.generate("the", temperature=0, max_new_tokens=60)) in playground.outputs[0].value
    assert chat.conversation.turns == ["a fox?", model.chat("a fox?", temperature=0, max_new_tokens=8)]
    assert not any(each.messages.value for each in (planner, inspector, playground, chat))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"model_type": "t5"}, "'t5' model that .* does not know as a causal language model"),
        ({"model_type": "roberta"}, "more than one linear layer"),
        ({"model_type": "own", "auto_map": {"AutoModelForCausalLM": "own.Model"}}, "never runs"),
        ({"num_hidden_layers": 3}, "holds 2 blocks"),
        ({"hidden_size": "wide"}, "config.json is damaged"),
    ],
)
def test_what_would_be_wrong_is_refused_by_name(change, message):
    path = families.folder()
    (path / "own.py").write_text("open('sprung', 'w')", "utf-8")
    families.edit_json(path / "config.json", **change)
    with pytest.raises(gpt2nb.Error, match=message):
        gpt2nb.load(path)
    assert not Path("sprung").exists()


def test_damaged_weights_prove_nothing_for_the_next_model_of_their_kind(monkeypatch):
    monkeypatch.setattr("gpt2nb.model.foreign.attention._within_window", lambda mask, *_: mask)
    path = families.folder("mistral", sliding_window=99)
    file = path / "model.safetensors"
    sound = file.read_bytes()
    save_file({name: each * torch.nan for name, each in load_file(file).items()}, file)
    gpt2nb.load(path)
    file.write_bytes(sound)
    with pytest.raises(gpt2nb.Error, match="its logits differ"):
        gpt2nb.load(path)


def test_what_is_only_for_gpt2_is_refused():
    with pytest.raises(gpt2nb.Error, match="head='double' is for GPT-2"):
        tiny.finetune(data=tiny.DIALOGUES, start=families.folder("mistral"), head="double")
    with pytest.raises(gpt2nb.Error, match="holds a 'mistral' model"):
        tiny.model().save("mistral")


@pytest.mark.parametrize("kind", ["gemma3_text", "lfm2"])
def test_questions_and_choices_get_the_same_answers_together_as_alone(kind):
    """They share a long start, after which the padding stands within Gemma's sliding window."""
    model = gpt2nb.load(families.folder(kind, families.TEMPLATE))
    questions = ["a fox?", "is the heron here?"]
    alone = [model.chat(each, reset=True, temperature=0, max_new_tokens=8) for each in questions]
    assert model.ask(questions, max_new_tokens=8) == alone
    choices = ["yes", "not at all", "not yet"]
    with pytest.warns(gpt2nb.Notice):
        sums = torch.tensor(model.rank("a fox?", choices)) * torch.tensor([len(each) + 1 for each in choices])
    together = torch.tensor(list(model.probabilities(questions, choices)[0].values()))
    torch.testing.assert_close(together.log(), sums.log_softmax(0), atol=1e-3, rtol=0)


def test_a_stage_that_the_adapter_leaves_out_is_found_at_load(monkeypatch):
    monkeypatch.setattr("gpt2nb.model.foreign.attention._within_window", lambda mask, *_: mask)
    with pytest.raises(gpt2nb.Error, match="'mistral' model as its own code does: its logits differ"):
        gpt2nb.load(families.folder("mistral", sliding_window=100))


@pytest.mark.slow
def test_gpt2_needs_no_transformers_and_others_say_what_to_install():
    code = """
import sys, gpt2nb
gpt2nb.finetune("ours", ["the owl " * 30], steps=1, workers=0, device="cpu", progress=False).model.save("tuned")
assert "transformers" not in sys.modules
sys.modules["transformers"] = None
gpt2nb.load("llama")
"""
    tiny.model().save("ours")
    families.folder()
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, encoding="utf-8")
    assert done.stderr.endswith("needs transformers 5. Install it with: pip install 'gpt2nb[hf]'\n"), done.stderr
