"""Compare LoRA on a chat model in gpt2nb and in transformers with peft: first loss, peak memory and learning.

fp32 on the CPU, rank 8 on every matrix of the blocks, eight dialogues a step, each case a fresh process. The replies
are the starts of the topics in Python's manual. It needs peft.
"""

from pydoc_data.topics import topics
from typing import Any

import torch
from common import GiB, arguments, header, in_fresh_process, introduce, quiet_run, row, verdict

import gpt2nb
from gpt2nb.model.hub import config_of
from gpt2nb.runtime.host import resident_peak

BATCH = 8
RANK = 8


def dialogues() -> list[list[str]]:
    replies = {" ".join(text.replace("*", "").split())[:600].strip(): topic for topic, text in topics.items()}
    return [[f"What does Python's manual say under {topic}?", reply] for reply, topic in replies.items()]


def example(tokenizer: Any, question: str, reply: str) -> tuple[torch.Tensor, int]:
    """Tokenize an exchange with transformers alone. Return the ids up to the end of the reply, and its start."""
    asked = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template([*asked, {"role": "assistant", "content": reply}])["input_ids"]
    return torch.tensor([ids[: ids.index(tokenizer.eos_token_id, len(prompt)) + 1]]), len(prompt)


def transformers_steps(name: str, checkpointing: bool) -> tuple[float, int]:
    """Train two steps in transformers, and return the first loss and the resident peak.

    It is tuned to save memory: no cache, SDPA, fused AdamW, one row at a time, and logits for the replies only.
    """
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa", use_cache=False)
    if checkpointing:
        model.gradient_checkpointing_enable()
    model = get_peft_model(model, LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    examples = [example(tokenizer, *each) for each in dialogues()[:BATCH]]
    count = sum(ids.numel() - start for ids, start in examples)
    losses = [0.0, 0.0]
    for step in range(2):
        for ids, start in examples:
            logits = model(ids[:, :-1], logits_to_keep=ids.numel() - start).logits
            loss = torch.nn.functional.cross_entropy(logits[0], ids[0, start:], reduction="sum") / count
            del logits
            loss.backward()
            losses[step] += loss.item()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return losses[0], resident_peak()


if __name__ == "__main__":
    options = arguments(__doc__, model="HuggingFaceTB/SmolLM2-135M-Instruct", steps=6)
    introduce("transformers", "peft")
    name = options.model
    data = gpt2nb.read_dialogues(dialogues()[:BATCH])
    theirs = {recomputes: in_fresh_process(transformers_steps, name, recomputes) for recomputes in (False, True)}
    header("Case", "First loss", "Peak", "Tuned transformers' first loss", "Its peak", "Below it")
    for label, settings in {
        "As planned, with memory to spare": {},
        "Micro-batches of 1": {"micro_batch": 1},
        "And every block recomputed": {"micro_batch": 1, "recompute": config_of(name).n_layer},
        '`memory="1.5GiB"`': {"memory": "1.5GiB"},
    }.items():
        run = quiet_run(name, data, lora=RANK, batch_size=BATCH, steps=2, validation=0, **settings)
        loss, peak = theirs[bool(settings.keys() & {"recompute", "memory"})]
        figures = f"{run.losses[0]:.5f}", f"{run.peak_memory / GiB:.2f} GiB", f"{loss:.5f}", f"{peak / GiB:.2f} GiB"
        row(label, *figures, "yes" if run.peak_memory < peak else "no")
    losses = quiet_run(name, gpt2nb.read_dialogues(dialogues()), lora=RANK, steps=options.steps).validation_losses
    first = losses[0]
    last = losses[options.steps]
    print(f"\nValidation loss: {first:.3f}, and {last:.3f} after {options.steps} steps: {verdict(last < first)}")
