"""A whole LoRA job on a large model in int8, measured from outside, beside its forecast.

The weights are random, and have Qwen3's shapes and file layout. The job loads them from a folder, takes a short step in
a worker, generates from `run.model` and saves the adapter. The figure is the greatest sum of the resident memory of
all its processes, read every 50 ms. The forecast is `plan.host` plus what the calling process held after planning.
For 8B it needs 45 GB of disk.
"""

import json
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from common import GiB, arguments, command, header, introduce, manual, row, verdict

import gpt2nb
from gpt2nb.model.folder import read_config
from gpt2nb.model.hub import fetch
from gpt2nb.model.meta import meta_model
from gpt2nb.tensorfile import tensor_content
from gpt2nb.tokenizer import Tokenizer

QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "dtype": "bfloat16",
}
SIZES = {
    "1.7B": {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16},
    "8B": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
}
TARGETS = {"1.7B": 3.5 * GiB, "8B": 12 * GiB}
SETTINGS = {"lora": 16, "quantize": "int8", "batch_size": 1, "context": 64, "device": "cpu", "precision": "fp32"}


def write_random_model(size: str, folder: Path) -> None:
    """Write a folder in which all tensors of one shape are equal. As in Qwen3's files, a tied matrix is there twice."""
    folder.mkdir()
    config = QWEN3 | SIZES[size] | {"tie_word_embeddings": size == "1.7B"}
    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    shapes = {name: each.shape for name, each in meta_model(read_config(folder)).state_dict().items()}
    shapes["lm_head.weight"] = shapes["model.embed_tokens.weight"]
    drawn = {shape: torch.empty(shape, dtype=torch.bfloat16).normal_(0, 0.02) for shape in set(shapes.values())}
    files = Tokenizer.from_folder(fetch("gpt2", weights=False)).files()
    files["model.safetensors"] = tensor_content({name: drawn[shape] for name, shape in shapes.items()})
    for name, content in files.items():
        with (folder / name).open("wb") as file:
            file.writelines(content)


def whole_job(folder: str) -> list[int]:
    """Run the job, and return the forecasts of its memory and of its run's folder."""
    model = Path(folder, "model")
    plan = gpt2nb.plan(model, **SETTINGS)
    forecast = plan.host + psutil.Process().memory_info().rss
    quiet = {"validation": 0, "prompt": False, "progress": False}
    run = gpt2nb.finetune(model, [manual()[:2000]], Path(folder, "run"), steps=1, **SETTINGS, **quiet)
    run.model.generate("The", max_new_tokens=4)
    run.save_adapter(Path(folder, "adapter"))
    return [forecast, plan.disk]


def resident(process: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            total += each.memory_info().rss
    return total


if __name__ == "__main__":
    options = arguments(__doc__, sizes=",".join(SIZES))
    introduce("transformers")
    header("Size", "Peak", "Forecast", "Its error", "Target", "The run's folder", "Forecast, at most", "Minutes")
    for size in options.sizes.split(","):
        with tempfile.TemporaryDirectory() as folder:
            write_random_model(size, Path(folder, "model"))
            began = time.monotonic()
            job = subprocess.Popen(command(whole_job, [folder]), stdout=subprocess.PIPE, encoding="utf-8")
            peak = 0
            while job.poll() is None:
                peak = max(peak, resident(psutil.Process(job.pid)))
                time.sleep(0.05)
            forecast, disk_forecast = json.loads(job.stdout.read().splitlines()[-1])
            disk = sum(each.stat().st_size for each in Path(folder, "run").rglob("*"))
            minutes = (time.monotonic() - began) / 60
        error = forecast / peak - 1
        met = verdict(peak < TARGETS[size] and abs(error) <= 0.1)
        gib = [f"{each / GiB:.2f} GiB" for each in (peak, forecast, TARGETS[size], disk, disk_forecast)]
        row(size, *gib[:2], f"{error:+.1%}", f"{gib[2]}, {met}", *gib[3:], f"{minutes:.1f}")
