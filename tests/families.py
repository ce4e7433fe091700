"""Tiny random models that transformers builds and saves, one of each family. The template is model-written."""

import json
from pathlib import Path

import tiny
import torch

SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
GROUPED = {"num_key_value_heads": 2}
SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
SHARING = GROUPED | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "head_dim": 16, "sliding_window": 6}
SHARING |= {
    "layer_types": 2 * SLIDING["layer_types"],
    "vocab_size_per_layer_input": 264,
    "hidden_size_per_layer_input": 8,
}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
LINEAR |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
OPTIONS = {
    "llama": GROUPED | {"tie_word_embeddings": True, "pad_token_id": 101},
    "mistral": {"num_key_value_heads": 1, "sliding_window": 7},
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 16, "tie_word_embeddings": True},
    "gpt_neox": {},
    "gemma3_text": GROUPED | SLIDING | {"head_dim": 16},
    "phi3": GROUPED | {"pad_token_id": 0},
    "smollm3": GROUPED | {"pad_token_id": 0, "no_rope_layer_interval": 2},
    "gemma": GROUPED | {"head_dim": 8},
    "granite": GROUPED | {"logits_scaling": 2.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5},
    "cohere": GROUPED | {"logit_scale": 0.5},
    "olmo2": GROUPED,
    "starcoder2": GROUPED,
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "gpt_bigcode": {},
    "glm4": GROUPED | {"head_dim": 8, "pad_token_id": 0},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "falcon": {},
    "bloom": {},
    "phi": {},
    "gemma2": GROUPED | SLIDING | {"head_dim": 16, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    "gemma3n_text": SHARING
    | {"intermediate_size": [48] * 4, "laurel_rank": 8, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": SHARING | {"global_head_dim": 32, "final_logit_softcapping": 3.0},
    "qwen3_5_text": GROUPED | LINEAR | {"head_dim": 16},
    "granitemoehybrid": GROUPED
    | MAMBA
    | EXPERTS
    | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    "qwen3_moe": GROUPED | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "gpt_oss": GROUPED | SLIDING | EXPERTS | {"head_dim": 16},
    "falcon_h1": GROUPED | MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "exaone": GROUPED,
}
WITH_OWN_CACHE = ("lfm2", "falcon", "bloom", "qwen3_5_text", "falcon_h1")
WITH_SHARED_KEYS = ("gemma3n_text", "gemma4_text")
WITH_EXPERTS = ("granitemoehybrid", "qwen3_moe", "gpt_oss")
TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|open|>system\nBe brief<|close|>\n{% endif %}"
    "{% for each in messages %}<|open|>{{ each.role }}\n{{ each.content }}<|close|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)


def folder(kind="llama", template=None, name=None, dtype=torch.float32, **changes):
    """Save a tiny model of a family. Its vocabulary is padded beyond the tokenizer's, as most published ones are."""
    from transformers import AutoConfig, AutoModelForCausalLM

    usual = {"vocab_size": 264, "max_position_embeddings": 128, "bos_token_id": 256, "eos_token_id": 256}
    config = AutoConfig.for_model(kind, **SIZES | usual | OPTIONS.get(kind, {}) | changes)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)  # torch.manual_seed would claim a TPU
        net = AutoModelForCausalLM.from_config(config)
        for each in net.parameters():
            each += 0.2 * torch.randn_like(each)
        net.get_output_embeddings().weight[94:] *= 0.3  # so that it writes letters, and no half characters
    path = Path(name or kind)
    net.to(dtype).save_pretrained(path)
    tokenizer = tiny.tokenizer().with_tokens(["<|open|>", "<|close|>"] if template else [])
    (path / "tokenizer.json").write_bytes(b"".join(tokenizer.files()["tokenizer.json"]))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>", "chat_template": template}
    (path / "tokenizer_config.json").write_text(json.dumps(settings), "utf-8")
    return path


def theirs(path):
    from transformers import AutoModelForCausalLM

    eager = {"attn_implementation": "eager"} if "softcapping" in Path(path, "config.json").read_text("utf-8") else {}
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, **eager)  # its fused attention has no cap


def greedy(net, tokenizer, prompt, count=12):
    """Return the greedy text that transformers writes, among the ids that the tokenizer has."""
    ids = torch.tensor([tokenizer.encode(prompt)])
    unknown = list(range(len(tokenizer), net.config.vocab_size)) or None
    options = {"do_sample": False, "max_new_tokens": count, "suppress_tokens": unknown}
    new = net.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :].tolist()
    return tokenizer.continuation([each for each in new if each not in tokenizer.end_ids]).rstrip("\ufffd")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | changes), "utf-8")
