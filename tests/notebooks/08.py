assert first_result.before["exact_match"] < 0.3 and len(first_result.examples) == 40
assert abs(second_result.before["loss"] - first_result.before["loss"]) < 1e-3
assert second_result.after["loss"] < second_result.before["loss"]
assert sum(old != new for old, new in zip(training_rows, mended_rows)) == 18
assert set(picked) <= set(labels) and len(lenient.examples) == 4
