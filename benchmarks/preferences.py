"""Preferences and a reward on a real model: what the defaults achieve, and what a step costs beside trl's.

--part takes "dpo", "reward" or "race". The race needs trl and peft, and a step of its reward has so many --prompts,
with replies of up to --tokens. Times are processor time.
"""

import resource
import statistics
import tempfile
import time
from typing import Any

import habits
from common import MiB, arguments, header, in_fresh_process, introduce, row, spread, verdict

import gpt2nb

TRAINED, HELD_OUT = habits.THINGS[: -habits.HELD_OUT], habits.THINGS[-habits.HELD_OUT :]
RANK = 16
RATE = 1e-4
PAIRS_A_STEP = 8
SAMPLES = 8


def general_answers(model: gpt2nb.LanguageModel) -> str:
    answers = model.ask(list(habits.GENERAL), max_new_tokens=32)
    right = sum(word in answer.lower() for answer, word in zip(answers, habits.GENERAL.values()))
    return f"{right} of {len(answers)}"


def with_defaults(name: str, part: str) -> None:
    """Train on some things, and judge on others, which did not pick the best step either."""
    make = habits.pairs if part == "dpo" else habits.prompts
    objective: dict[str, Any] = {"objective": "dpo"} if part == "dpo" else {"reward": habits.one_short_sentence}
    figure = "preferred_wins" if part == "dpo" else "score"
    with tempfile.TemporaryDirectory() as out:
        began = time.process_time()
        run = gpt2nb.finetune(name, make(TRAINED), out, lora=RANK, workers=0, progress=False, **objective)
        seconds = time.process_time() - began
        result = run.evaluate(make(HELD_OUT), **{"max_new_tokens": 16} if part == "dpo" else {})
        before, after = general_answers(gpt2nb.load(name)), general_answers(run.model)
    held_out = f"{result.before[figure]:.0%} to {result.after[figure]:.0%} of {len(result.examples)}"
    row(part, len(run.losses), f"{seconds:.0f}", held_out, f"{before} to {after}", f"{result.forgotten:.2f}")


def peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def long_pairs(count: int) -> list[dict[str, str]]:
    """Pairs of a usual length: about 150 tokens of prompt, and 60 in each reply."""
    texts = [
        " ".join(each["rejected"] for each in habits.pairs(TRAINED[start : start + 8])) for start in range(count + 2)
    ]
    return [
        {"prompt": texts[at], "chosen": texts[at + 1][:260], "rejected": texts[at + 2][:260]} for at in range(count)
    ]


def length(answer: str, expected: None = None) -> float:
    return len(answer) / 100


def ours(name: str, part: str, steps: int, prompts: int, tokens: int) -> tuple[float, int]:
    """Return the seconds of a whole call, after the imports, and the peak of memory."""
    import transformers.models.llama.modeling_llama  # noqa: F401

    settings: dict[str, Any] = {"objective": "dpo", "anchor": 0, "replay": 0, "batch_size": PAIRS_A_STEP}
    data: list[Any] = long_pairs(steps * PAIRS_A_STEP)
    if part == "reward":
        settings = {"reward": length, "batch_size": prompts, "samples": SAMPLES, "max_new_tokens": tokens}
        data = habits.prompts(TRAINED)[: steps * prompts]
    usual = {"lora": RANK, "lr": RATE, "steps": steps, "precision": "bf16", "validation": 0, "prompt": False}
    with tempfile.TemporaryDirectory() as out:
        began = time.process_time()
        gpt2nb.finetune(name, data, out, workers=0, progress=False, **usual, **settings)
        return time.process_time() - began, peak()


def theirs(name: str, part: str, steps: int, prompts: int, tokens: int, checkpointing: bool) -> tuple[float, int]:
    import datasets
    import peft
    import transformers.models.llama.modeling_llama  # noqa: F401
    from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

    def said(role: str, text: str) -> list[dict[str, str]]:
        return [{"role": role, "content": text}]

    def reward(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
        return [length(each[0]["content"]) for each in completions]

    lora = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    with tempfile.TemporaryDirectory() as out:
        usual = {"output_dir": out, "max_steps": steps, "learning_rate": RATE, "use_cpu": True, "bf16": True}
        usual |= {"gradient_checkpointing": checkpointing, "model_init_kwargs": {"dtype": "bfloat16"}}
        usual |= {"report_to": [], "disable_tqdm": True}
        began = time.process_time()
        if part == "dpo":
            roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
            rows = [{key: said(roles[key], each[key]) for key in roles} for each in long_pairs(steps * PAIRS_A_STEP)]
            config = DPOConfig(per_device_train_batch_size=PAIRS_A_STEP, **usual)
            trainer = DPOTrainer(name, args=config, train_dataset=datasets.Dataset.from_list(rows), peft_config=lora)
        else:
            rows = [{"prompt": said("user", each)} for each in habits.prompts(TRAINED)[: steps * prompts]]
            sizes = {"num_generations": SAMPLES, "max_completion_length": tokens}
            config = GRPOConfig(per_device_train_batch_size=prompts * SAMPLES, beta=0.04, **sizes, **usual)
            trainer = GRPOTrainer(name, reward, config, datasets.Dataset.from_list(rows), peft_config=lora)
        trainer.train()
        return time.process_time() - began, peak()


def race(name: str, part: str, sizes: tuple[int, int, int], rounds: int) -> None:
    """trl runs with gradient checkpointing, its default, and without."""
    results: dict[str, list[Any]] = {"gpt2nb": [], "trl": [], "trl, no checkpointing": []}
    for _ in range(rounds):
        results["gpt2nb"].append(in_fresh_process(ours, name, part, *sizes))
        results["trl"].append(in_fresh_process(theirs, name, part, *sizes, True))
        results["trl, no checkpointing"].append(in_fresh_process(theirs, name, part, *sizes, False))
    for who, own in results.items():
        times = [mine[0] / other[0] for mine, other in zip(results["gpt2nb"], own)]
        memory = max(each[1] for each in results["gpt2nb"]) / max(each[1] for each in own)
        seconds = statistics.median(each[0] for each in own)
        shares = [
            f"{statistics.median(times):.2f} ({spread(times)}): {verdict(statistics.median(times) <= 2 / 3)}",
            f"{memory:.2f}: {verdict(memory <= 0.5)}",
        ]
        row(
            part, who, f"{seconds:.1f}", max(each[1] for each in own) // MiB, *(shares if who != "gpt2nb" else ["", ""])
        )


def main() -> None:
    options = arguments(
        __doc__, model="HuggingFaceTB/SmolLM2-135M-Instruct", part="", steps=3, prompts=4, tokens=48, rounds=2
    )
    introduce("transformers", "trl", "peft")
    if options.part != "race":
        header("Objective", "Steps", "Seconds", "Held out", "General answers", "Forgotten")
        for part in [options.part] if options.part else ["dpo", "reward"]:
            with_defaults(options.model, part)
    if options.part in ("", "race"):
        header("Objective", "Library", "Seconds", "Peak MiB", "Our share of the time", "Of the memory")
        for part in ("dpo", "reward"):
            race(options.model, part, (options.steps, options.prompts, options.tokens), options.rounds)


if __name__ == "__main__":
    main()
