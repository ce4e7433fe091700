from live_kernel import kernel, shown

LAUNCH = "assert [each.rank for each in gpt2nb.launch(work, Note, workers=2, device='cpu')] == [0, 1]"
TRAIN = "run = tiny.finetune('run', workers=1, progress=True, steps={}, on_event=lambda e: print('step', e.step))"


def test_one_kernel_launches_generates_crashes_is_interrupted_and_launches_again():
    with kernel() as notebook:
        notebook.run("""
import gpt2nb, os, time, tiny, torch
class Note:
    def __init__(self, rank): self.rank, self.ballast = rank, torch.ones(10**6)
def work(worker, kind):
    ballast = torch.ones(10**8)
    return kind(worker.rank)
tiny.module()(torch.ones(1, 4).long()).logits.sum().backward()  # after this, a fork would be unsafe
""")
        notebook.run(LAUNCH)
        notebook.run(TRAIN.format(3))
        notebook.run("assert isinstance(run.model.generate('the'), str)")
        before = notebook.process.memory_info().rss
        crash = "def crash(worker):\n    return 1 / worker.rank\ngpt2nb.launch(crash, workers=2, device='cpu')"
        assert "return 1 / worker.rank" in shown(notebook.run(crash, fails=True))
        sleep = "gpt2nb.launch(lambda worker: (print('up'), time.sleep(300)), workers=2, device='cpu')"
        assert "KeyboardInterrupt" in shown(notebook.run(sleep, interrupt_at="up", fails=True))
        assert not notebook.process.children(recursive=True)
        messages = notebook.run(TRAIN.format(10**6), interrupt_at="step 5")
        assert "interrupted, resumed from step 3" in shown(messages) and "saving after this step" in str(messages)
        notebook.run("run.model.generate('the')\n" + TRAIN.format("len(run.losses) + 1"))
        notebook.run(LAUNCH)
        assert not notebook.process.children(recursive=True)
        assert notebook.process.memory_info().rss - before < 60 * 2**20
