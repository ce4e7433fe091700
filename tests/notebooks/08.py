"""Run as the last cell of notebook 8, after its solutions."""

assert first.model.labels == sorted(TOPICS) and len(first_result.examples) == 40 and not first_result.seen
assert first_result.after["loss"] < first_result.before["loss"] and not new.before
assert mended_test is test and second is not first
assert {each.turns for each in mended_training} == {each.turns for each in read_table(messages(PATTERNS[:6], {}))}
assert set(shares) == set(TOPICS) and set(picked) <= set(TOPICS) and mistakes.total() == len(first_result.misses)
assert learned.settings["memorize"] and learned.settings["replay"]
