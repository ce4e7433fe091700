import ast
import gc
import re
import sys
import weakref

import pytest
import torch
from live_kernel import kernel, shown
from torch import nn
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.utils.checkpoint import checkpoint

import gpt2nb
from gpt2nb.memory.measure.cuda import CudaMemory

MiB = 2**20


def test_a_librarys_memory_is_charged_to_the_line_that_called_it():
    def load():
        return torch.ones(2 * MiB)

    earlier = torch.ones(256, 1024)
    with gpt2nb.track() as measured:
        data = load()
        net = nn.Linear(1024, 1024, bias=False)
        torch.ones(8)  # which is gone by the peak
        output = net(earlier)
    found = [(each.text.split("(")[0].strip(), each.bytes) for each in measured.lines]
    assert found == [("return torch.ones", data.nbytes), ("net = nn.Linear", 4 * MiB), ("output = net", output.nbytes)]
    assert measured.lines[0].place == f"test_lines_and_holders.py, line {load.__code__.co_firstlineno + 1}"
    assert measured.peak - sum(each.bytes for each in measured.lines) == earlier.nbytes


@pytest.mark.slow
def test_the_lines_of_a_module_are_found_in_a_worker():
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x).repeat(1, 512).tanh()

    settings = {"batch_size": 64, "validation": 0, "device": "cpu"}
    found = gpt2nb.profile(Net(8, 8), torch.ones(64, 8), lambda net, x: net(x).mean(), **settings)
    assert "gpt2nb.profile" in found.lines[0].text  # the backward pass, which no other line of the user's calls
    assert "repeat(1, 512)" in found.lines[1].text and found.lines[1].bytes == pytest.approx(MiB, rel=0.05)
    assert all(each.place.startswith("test_lines_and_holders.py") for each in found.lines)


def held_by_name(found):
    return {each.name: each for each in found if each.name.isidentifier()}


def test_held_follows_containers_modules_optimizers_and_graphs_and_counts_a_storage_once():
    net = nn.Sequential(nn.Linear(512, 512, bias=False), nn.Tanh())
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(1, 512)).sum().backward()
    optimizer.step()
    history = {"val": [torch.ones(8), torch.ones(MiB)]}
    view = history["val"][1][:10]
    loss = net(torch.ones(3072, 512)).sum()
    found = held_by_name(gpt2nb.held())
    sizes = {name: each.bytes for name, each in found.items()}
    assert sizes == {"loss": 12 * MiB + 4, "view": 4 * MiB, "optimizer": 2 * MiB + 4, "net": 2 * MiB, "history": 32}
    assert list(sizes) == sorted(sizes, key=sizes.get, reverse=True)
    assert found["view"].statement == "del view, history" and found["net"].statement == "del net, optimizer, loss"
    assert found["net"].largest == "net[0].weight" and found["history"].largest == "history['val'][0]"

    alive = [weakref.ref(each.untyped_storage()) for each in (view, net[0].weight, loss)]
    gc.disable()
    try:
        del view, history, net, optimizer, loss
        assert not any(each() for each in alive)
    finally:
        gc.enable()


def test_held_runs_none_of_the_users_code():
    calls = []

    class Touchy:
        __slots__ = ("data",)

        def __getattr__(self, name):
            calls.append(name)
            raise AttributeError(name)

    touchy = Touchy()
    touchy.data = torch.ones(MiB).numpy()
    norm = nn.BatchNorm1d(8)
    output = checkpoint(norm, torch.ones(4, 8, requires_grad=True), use_reentrant=False)
    found = held_by_name(gpt2nb.held())
    assert found["touchy"].bytes == 4 * MiB and found["output"].bytes >= output.nbytes
    assert not calls and norm.num_batches_tracked == 1


def test_held_sees_the_last_traceback_until_it_is_cleared(monkeypatch):
    def fail():
        big = torch.ones(MiB)
        raise ValueError(len(big))

    try:
        fail()
    except ValueError as error:
        monkeypatch.setattr(sys, "last_value", RuntimeError(), raising=False)
        sys.last_value.__cause__ = error
    monkeypatch.setattr(sys, "last_traceback", None, raising=False)
    gc.collect()
    (pinned,) = gpt2nb.held()
    assert (pinned.bytes, pinned.largest) == (4 * MiB, "the last traceback, in fail: big")
    exec(pinned.statement)
    assert gpt2nb.held() == []


def test_held_says_how_much_no_name_explains():
    class Library:
        pass

    before = gpt2nb.held().unexplained
    Library.cache = torch.ones(MiB)
    found = gpt2nb.held()
    assert found.unexplained - before == 4 * MiB and "No name explains" in repr(found)


def test_held_shows_what_cuda_has_reserved(monkeypatch):
    monkeypatch.setattr(CudaMemory, "now", lambda: CudaMemory(MiB, 9 * MiB, MiB, 9 * MiB))
    assert re.search("1 MiB allocated, and 9 MiB reserved.*empty_cache", repr(gpt2nb.held()))


HOLDING = """
import gc, gpt2nb, torch
gc.disable()  # or it might free the garbage before the test does
def fail(count):
    big = torch.ones(count * 2**18)
    raise ValueError
class Hooked(torch.nn.Linear):
    def __init__(self):
        super().__init__(4096, 4096, bias=False)
        self.register_forward_hook(self.hook)
    def hook(self, *_):
        pass
net = Hooked()
history = {"outputs": [torch.ones(2**24)]}
loss = torch.ones(1, requires_grad=True).expand(2**24).exp().sum()
view = torch.ones(2**24)[:2]
gpt2nb.held()
torch.ones(2**24)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems give memory back later")
def test_each_statement_of_held_frees_that_much_resident_memory():
    with kernel() as cells:
        cells.run(HOLDING)
        cells.run("fail(64)", fails=True)
        cells.run("fail(64)", fails=True)
        listed = cells.run("print([(each.name, each.bytes, each.statement) for each in gpt2nb.held()])")
        found = [each for each in ast.literal_eval(shown(listed)) if each[1] > MiB]
        names = {"net", "history", "loss", "view", "Out[1]", "the last traceback", "garbage, not yet collected"}
        assert {name for name, _, _ in found} == names
        # Any statement that collects would free the garbage too, so that goes first.
        for name, count, statement in sorted(found, key=lambda each: "garbage" not in each[0]):
            before = cells.process.memory_info().rss
            cells.run(statement)
            assert before - cells.process.memory_info().rss == pytest.approx(count, rel=0.1), name


FAILING = """%%memory cell memory=20MiB

def step(count):
    big = torch.ones(count)  # <b>$x$</b>
    alive.append(weakref.ref(big.untyped_storage()))
    return big.repeat(2)
try:
    step(2**21)
except KeyError:
    pass
"""


@pytest.mark.slow
@pytest.mark.widgets
def test_a_failing_cell_shows_its_card_and_held_shows_what_frees_the_rest():
    with kernel() as cells:
        cells.run("import gpt2nb, torch, weakref\nalive = []")
        messages = cells.run(FAILING, fails=True)
        assert re.search(r"stopped at +cell 2, line 6: return big.repeat", shown(messages))
        assert re.search(r"at the peak +after .* s, at cell 2, line 4", shown(messages))
        assert re.search(r"cell 2, line 4 +8 MiB: big = torch.ones", shown(messages))
        assert "gpt2nb.OutOfMemory: Tensors take 24 MiB" in shown(messages)
        html = shown(messages, "text/html")
        assert "&lt;b&gt;" in html and "$x$" not in html and "stopped here" in html and "def step" in html

        cells.run("(lambda x: alive.append(weakref.ref(x.untyped_storage())) or x)(torch.ones(2**20))")
        listed = shown(cells.run("found = gpt2nb.held()\nfound"))
        assert re.search(r"the last traceback +8 MiB.*clear_traceback.*Out\[3\] +4 MiB.*%xdel _3", listed, re.DOTALL)
        for index in range(2):
            cells.run(shown(cells.run(f"print(found[{index}].statement)")))
        assert shown(cells.run("print([each() for each in alive], list(gpt2nb.held()))")) == "[None, None] []\n"
        assert "ZeroDivisionError" in shown(cells.run("%%memory\n1 / 0", fails=True))


def test_odd_variables_disturb_neither_tracking_nor_held():
    odd = [nn.LazyLinear(4), torch.ones(4, device="meta"), torch.eye(4).to_sparse(), weakref.proxy(torch.ones(1))]
    with FunctionalTensorMode():  # as within torch.compile
        odd.append(FunctionalTensor.to_functional(torch.ones(4)))
    with gpt2nb.track() as measured:
        torch.ones(MiB).sum()
    assert measured.peak == 4 * MiB + 4 and "odd" in held_by_name(gpt2nb.held()) and odd
