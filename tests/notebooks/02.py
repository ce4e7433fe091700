from itertools import pairwise

assert abs(tensors / naive.peak - 1) < 0.05
assert len(steps) == 6 and all(before.peak > after.peak for before, after in pairwise(steps.values()))
assert [each["shape"][-1] for each in naive.largest(count=4)] == [16000] * 4
assert {round(each["bytes"] / 2**20) for each in naive.largest(count=4)} == {31}
assert round(naive.parts["weights"] / 2**20) == 13 and 4 * naive.parts["weights"] > steps["recomputation"].peak / 2
assert cell.parts["weights"] == w.nbytes and cell.parts["activations"] == 2 * x.nbytes
assert failed.failed_at and [each.kind for each in failed.advice] == ["no_grad", "kept losses"]
assert all(each.enough for each in failed.advice)
assert pinned[0].name == "losses" and pinned[0].bytes > 80 * 2**20
assert cured.peak < failed.peak / 20 and not cured.advice and len(losses) == 30
assert abs((own_plan.peak - own_plan.parts["runtime"]) / own.peak - 1) < 0.05
assert own.parts["activations"] > 0.9 * own.peak and list(own.blocks)[:3] == ["fine", "coarse", "head"]
assert not xl.fits and lean_xl.has_margin and xl.alternatives[0] == {"optimizer": "adafactor"}
assert long["activations"] > 2.5 * short["activations"]
assert lora["optimizer"] < full["optimizer"] / 50 and lora["activations"] > 0.7 * full["activations"]
