"""Run as the last cell of notebook 10, after its solutions."""

assert four.has_margin and not eight[None].fits and eight["int8"].has_margin
assert round(four.download / 1e9) == 8 and round(16 * four.download / 2 / 2**30) == 60
assert wide.parts["optimizer"] > 3 * four.parts["optimizer"] and wide.parts["weights"] < 1.1 * four.parts["weights"]
assert wide.settings | {"lora": 16} != four.settings
assert plan.fits and run.settings["lora"] == 16 and result.after["loss"] < result.before["loss"]
assert abs(gpt2nb.load(adapter).perplexity(question) / run.model.perplexity(question) - 1) < 1e-3
