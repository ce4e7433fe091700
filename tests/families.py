"""Tiny random models that transformers builds and saves, one of each family. The template is model-written."""

import json
from pathlib import Path

import tiny
import torch

SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
OPTIONS = {
    "llama": {"num_key_value_heads": 2, "tie_word_embeddings": True, "pad_token_id": 101},
    "mistral": {"num_key_value_heads": 1, "sliding_window": 96},
    "qwen2": {"num_key_value_heads": 2},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": True},
    "gpt_neox": {},
}
TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|open|>system\nBe brief<|close|>\n{% endif %}"
    "{% for each in messages %}<|open|>{{ each.role }}\n{{ each.content }}<|close|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)


def folder(kind="llama", template=None, name=None, **changes):
    """Save a tiny model of a family. Its vocabulary is padded beyond the tokenizer's, as most published ones are."""
    from transformers import AutoConfig, AutoModelForCausalLM

    usual = {"vocab_size": 264, "max_position_embeddings": 128, "bos_token_id": 256, "eos_token_id": 256}
    config = AutoConfig.for_model(kind, **SIZES | usual | OPTIONS[kind] | changes)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)  # torch.manual_seed would claim a TPU
        net = AutoModelForCausalLM.from_config(config)
        for each in net.parameters():
            each += 0.2 * torch.randn_like(each)
        net.get_output_embeddings().weight[94:] *= 0.3  # so that it writes letters, and no half characters
    path = Path(name or kind)
    net.save_pretrained(path)
    tokenizer = tiny.tokenizer().with_tokens(["<|open|>", "<|close|>"] if template else [])
    (path / "tokenizer.json").write_bytes(b"".join(tokenizer.files()["tokenizer.json"]))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>", "chat_template": template}
    (path / "tokenizer_config.json").write_text(json.dumps(settings), "utf-8")
    return path


def theirs(path):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(path)


def greedy(net, tokenizer, prompt, count=12):
    """Return the greedy text that transformers writes, among the ids that the tokenizer has."""
    ids = torch.tensor([tokenizer.encode(prompt)])
    unknown = list(range(len(tokenizer), net.config.vocab_size)) or None
    options = {"do_sample": False, "max_new_tokens": count, "suppress_tokens": unknown}
    new = net.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :].tolist()
    return tokenizer.continuation([each for each in new if each not in tokenizer.end_ids]).rstrip("\ufffd")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | changes), "utf-8")
