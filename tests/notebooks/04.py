"""Run as the last cell of notebook 4, after its solutions."""

assert run.validation_losses[0] - min(run.validation_losses.values()) > 0.5
assert double is not run
before, *_, after = [event for event in double.history if event["kind"] == "validation"]
assert after["reply_loss"] < before["reply_loss"]
assert after["hits_at_1"] > 0.4
assert backwards == scores[::-1]
assert mine[0].turns[1] == "Until nine." and mine[0].replies == (1, 3)
