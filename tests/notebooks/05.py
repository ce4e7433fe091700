"""Run as the last cell of notebook 5, after its solutions."""

import pytest

starts = [event["step"] for event in run.history if event["kind"] == "start"]
steps = [event["step"] for event in run.history if event["kind"] == "step"]
assert len(starts) == 2 and 0 == starts[0] < starts[1] < steps[-1] and starts[1] in saves
assert steps == list(range(1, len(run.losses) + 1)) and run.history[-1]["text"] == "finished"
with pytest.raises(gpt2nb.Error, match="holds a different run: batch_size"):
    gpt2nb.finetune("distilgpt2", corpus, OUT, **settings | {"batch_size": 2})
assert run.best_step < steps[-1] == saves[-1]
assert copying(run.last).share > copying(run.model).share
assert stored.losses == run.losses
if find_spec("transformers") and machine.memory > 3 * 2**30:
    assert gap < 1e-3
assert short.history[-1]["text"] == "stopped early"
