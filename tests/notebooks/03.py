assert totals == [sum(range(WORKERS + 1))] * WORKERS
assert len(greeting.workers) == WORKERS and min(greeting.workers) > greeting.peak
assert guarded == [True]
assert results == [(torch.int64, True)]
assert type(run.model) is NextDigit and run.model.table.weight.is_cpu
assert guesses == [1, 2, 3, 4, 5, 6, 7, 8, 9, 0]
assert gap < (1e-4 if machine.kind == "cpu" else 0.05)
assert trained(torch.arange(10)).argmax(1).tolist() == guesses
