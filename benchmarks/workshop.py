"""A character model from nothing, at the size of nanoGPT's recipe for CPUs, and how fast the inspector answers."""

import time

from common import arguments, corpus, header, introduce, quiet_run, row, verdict

import gpt2nb


def from_nothing(text: str, seed: int) -> None:
    model = gpt2nb.new(text, layers=4, heads=4, width=128, context=64, vocabulary="characters", seed=seed)
    began, effort = time.monotonic(), time.process_time()
    run = quiet_run(model, text, steps=2000, batch_size=12, validation=0.1, seed=seed, workers=0)
    took = f"{time.monotonic() - began:.0f} s, {time.process_time() - effort:.0f} s of CPU"
    loss = run.validation_losses[2000]
    row("Validation loss after 2,000 steps", f"{loss:.3f} in {took}", f"1.75: {verdict(loss <= 1.75)}")


def sliders() -> None:
    model = gpt2nb.load("gpt2")
    panel = gpt2nb.widgets.inspector(model, model, text="The tide came in, and the boats rose with it. " * 20)
    times = []
    for slider in panel.sliders.values():
        for value in (slider.max, slider.min, slider.max):
            began = time.monotonic()
            slider.value = value
            times.append(1000 * (time.monotonic() - began))
    row("Slowest answer to a slider, two gpt2", f"{max(times):.0f} ms", f"150 ms: {verdict(max(times) <= 150)}")


if __name__ == "__main__":
    options = arguments(__doc__, text=str(corpus("tinyshakespeare.txt")), seed=0, only="")
    introduce()
    header("What", "Measured", "Target")
    if options.only in ("", "training"):
        from_nothing(options.text, options.seed)
    if options.only in ("", "sliders"):
        sliders()
