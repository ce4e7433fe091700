import pytest
from live_kernel import kernel, shown

pytestmark = pytest.mark.slow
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
        assert "Stopped, and the workers have ended" in shown(notebook.run(sleep, interrupt_at="up", fails=True))
        assert not notebook.process.children(recursive=True)
        messages = notebook.run(TRAIN.format(10**6), interrupt_at="step 5", fails=True)
        assert "interrupted, resumed from step 3" in shown(messages) and "saving after this step" in str(messages)
        assert "make the same call again" in shown(messages)
        notebook.run("run = gpt2nb.open_run('run')\nrun.model.generate('the')\n" + TRAIN.format("len(run.losses) + 1"))
        notebook.run(LAUNCH)
        assert not notebook.process.children(recursive=True)
        assert notebook.process.memory_info().rss - before < 60 * 2**20


def test_a_beginners_mistakes_show_their_own_line_and_the_remedy(tmp_path):
    (tmp_path / "poems.txt").write_text("Tonight", "utf-8")
    with kernel() as notebook:
        notebook.run("import gpt2nb, tiny\nrun = tiny.finetune(steps=1)")
        text = shown(notebook.run("def mine():\n    gpt2nb.finetune('poems.txt', 'gpt2')\nmine()", fails=True))
        assert "gpt2nb.finetune('poems.txt', 'gpt2')" in text and "gpt2nb.Error: poems.txt is a file" in text
        assert text.count("File ") == 2, text
        assert "hub.py" in shown(notebook.run("import traceback\ntraceback.print_last()"))
        assert "Write run.model.generate" in shown(notebook.run("run.generate('the')", fails=True))
        assert "no attribute 'nonsense'" in shown(notebook.run("run.nonsense", fails=True))
