"""Run as the last cell of notebook 7, after its solutions."""

assert abs(run.validation_losses[0] - math.log(len(model.tokenizer))) < 0.3
assert min(run.validation_losses.values()) < run.validation_losses[0] - 0.5
assert [each.settings["lr"] for each in trials] == RATES and not gpt2nb.widgets.compare(*trials).messages.value
assert len(wordy.tokens(line)) < len(model.tokens(line)) / 2
assert "the tokenizers differ" in comparison.messages.value
assert len(samples) >= 20
