"""In a kernel where TorchTPU counts one chip, no public call claims it."""

import families
import pytest
import tiny
from live_kernel import kernel, shown

import gpt2nb

SETUP = """
import torch, gpt2nb, tiny
text, on_cpu = tiny.TEXT, {"device": "cpu", "workers": 1}
net, rows = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.Linear(512, 1)), torch.ones(16, 64)
loss = lambda net, x: net(x).sum()
"""
CALLS = [
    "gpt2nb.detect(), gpt2nb.read(text), gpt2nb.read_dialogues(tiny.DIALOGUES), gpt2nb.new(text)",
    "gpt2, llama = gpt2nb.load('gpt2-tiny'), gpt2nb.load('llama')",
    "gpt2.generate('a'), llama.generate('a'), llama.chat('a'), llama.perplexity('a b'), llama.rank('a', ['b'])",
    "llama.next_tokens('a'), llama.surprise('a b'), llama.attention('a b'), llama.add_tokens('owl')",
    "gpt2nb.plan(gpt2, machine='colab-t4')",
    "print(gpt2nb.plan('llama', machine='colab-t4').parts)",
    "print(gpt2nb.plan(net, rows, loss, machine='colab-t4').parts)",
    "gpt2nb.widgets.planner(llama, machine='colab-t4'), gpt2nb.widgets.planner(net, rows, loss, machine='colab-t4')",
    "gpt2nb.widgets.profiler(gpt2nb.profile(gpt2, device='cpu', workers=0))",
    "with gpt2nb.track(): run = tiny.finetune(start=llama, steps=1, lora=2, progress=True, **on_cpu)",
    "gpt2nb.load(run.model.save('saved')), gpt2nb.load(run.save_adapter('adapter')), gpt2nb.open_run(run.out).plot()",
    "gpt2nb.widgets.playground(run).write.click(), gpt2nb.widgets.inspector(run), gpt2nb.widgets.chat(run)",
    "gpt2nb.widgets.compare(run, run), run.evaluate(), llama.ask('a', choices=['b', 'c'])",
    "pinned = net(rows).sum(); assert 'pinned' in repr(gpt2nb.held()[:99])",
    "gpt2nb.train(net, rows, loss, steps=1, memory='4GiB', **on_cpu).model",
]  # Notebook 3 calls `launch` and `selftest`, and notebook 2 profiles a module.
ON_A_TPU = """
import dataclasses
from gpt2nb.runtime.hardware import choice
tpu = dataclasses.replace(gpt2nb.detect(), kind="tpu", backend="torchtpu")
choice.detect = lambda: tpu
gpt2nb.launch(print)
"""


@pytest.mark.torchtpu
def test_no_public_call_claims_the_chip_and_a_user_who_did_is_told():
    tiny.model().save("gpt2-tiny")
    families.folder("llama")
    names = {}
    exec(SETUP, names)
    llama_here = gpt2nb.plan("llama", machine="colab-t4").parts
    module_here = gpt2nb.plan(names["net"], names["rows"], names["loss"], machine="colab-t4").parts
    with kernel() as notebook:
        notebook.run("import one_chip; one_chip.count()" + SETUP)
        printed = ""
        for call in CALLS:
            printed += shown(notebook.run(f"{call}\nassert one_chip.is_free()"))
        assert str(llama_here) in printed and str(module_here) in printed

        untraceable = "gpt2nb.plan(net, rows, lambda net, x: net(x).sum() * net(x).sum().item(), machine='colab-t4')"
        assert ".item()" in shown(notebook.run(untraceable, fails=True)).partition("cannot be traced")[2]
        notebook.run("from gpt2nb.runtime import spares\nspares.discard()")  # the next call's worker
        (tracing,) = notebook.process.children()
        assert not [each for each in tracing.memory_maps() if "torch_tpu" in each.path]
        tracing.kill()
        again = "gpt2nb.plan(net, rows, loss, machine='colab-t4')"
        assert "Try again" in shown(notebook.run(again, fails=True))
        notebook.run(again)

        notebook.run("loss(net, rows).backward()\nassert not one_chip.is_free()")
        assert "This process has claimed the TPU" in shown(notebook.run(ON_A_TPU, fails=True))
