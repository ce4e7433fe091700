"""Compare LoRA on a chat model in gpt2nb and in transformers with peft: first loss, peak memory and speed.

Products are in fp32 on the CPU, with rank 8 on every matrix of the blocks and four dialogues a step. The replies are
the starts of the topics in Python's manual. The peer holds its weights in fp32, since without bf16 instructions it is
many times slower in bf16. Memory is measured in a fresh process for each case, and speed with the sides taking turns.
"""

from pydoc_data.topics import topics
from statistics import median
from typing import Any

import torch
from common import GiB, arguments, header, in_fresh_process, introduce, quiet_run, row, spread, verdict
from racing import race, step_done

import gpt2nb
from gpt2nb.events import Event
from gpt2nb.model.hub import config_of
from gpt2nb.runtime.hardware.host import resident_peak

BATCH = 4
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


def transformers_steps(name: str, checkpointing: bool, steps: int) -> tuple[float, int]:
    """Train in transformers, and return the first loss and the resident peak.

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
    losses = [0.0] * steps
    for step in range(steps):
        for ids, start in examples:
            logits = model(ids[:, :-1], logits_to_keep=ids.numel() - start).logits
            loss = torch.nn.functional.cross_entropy(logits[0], ids[0, start:], reduction="sum") / count
            del logits
            loss.backward()
            losses[step] += loss.item()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        step_done()
    return losses[0], resident_peak()


def our_steps(name: str, settings: dict[str, int], steps: int) -> tuple[float, int]:
    """Train in gpt2nb, and return the first loss and the worker's resident peak."""

    def on_event(event: Event) -> None:
        if event.kind == "step":
            step_done()

    data = gpt2nb.read_dialogues(dialogues()[:BATCH])
    # The clock runs on while a process is suspended, which would bring on a save.
    usual = {"lora": RANK, "batch_size": BATCH, "validation": 0, "save_minutes": 1e6}
    run = quiet_run(name, data, steps=steps, on_event=on_event, **usual, **settings)
    return run.losses[0], run.peak_memory


if __name__ == "__main__":
    options = arguments(__doc__, model="HuggingFaceTB/SmolLM2-135M-Instruct", rounds=3, only="")
    introduce("transformers", "peft")
    name = options.model
    header("Case", "First loss", "The peer's", "Peak", "The peer's", "Below it", "Speed, against the peer's", "1.1x")
    for label, settings in {
        "No settings": {},
        "Micro-batches of 1": {"micro_batch": 1},
        "And every block recomputed": {"micro_batch": 1, "recompute": config_of(name).n_layer},
    }.items():
        if options.only not in label:
            continue
        sides = [(our_steps, (name, settings)), (transformers_steps, (name, "recompute" in settings))]
        (loss, peak), (their_loss, their_peak) = (in_fresh_process(side, *args, 2) for side, args in sides)
        rounds = race([(side, (*args, options.rounds + 2)) for side, args in sides], options.rounds)
        ratios = [theirs / ours for ours, theirs in rounds]
        memory = f"{peak / GiB:.2f} GiB", f"{their_peak / GiB:.2f} GiB", verdict(peak < their_peak)
        speed = f"{median(ratios):.2f}x ({spread(ratios)})", verdict(median(ratios) >= 1.1)
        row(label, f"{loss:.5f}", f"{their_loss:.5f}", *memory, *speed)
