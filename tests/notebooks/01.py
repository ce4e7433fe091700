"""Run as the last cell of notebook 1, after its solutions."""

assert min(run.validation_losses.values()) < run.validation_losses[0]
assert gpt2nb.load(folder).perplexity(PROMPT + " day") == run.model.perplexity(PROMPT + " day")
assert (len(set(timid)), len(set(bold))) == (1, 3)
assert scores[own][1] < scores[own][0]
