"""Run as the last cell of notebook 6, after its solutions."""

assert dict(surprises)[" crocod"] > dict(surprises)[" tea"] > dict(surprises)["ile"]
assert to_previous[layer, head] > 0.9
assert min(run.validation_losses.values()) < run.validation_losses[0]
assert math.isclose(by_hand, base.perplexity(sentence), rel_tol=1e-3)
assert second_time < 0.6 * first_time
assert text == PROMPT + base.generate(PROMPT, temperature=0, max_new_tokens=5)
