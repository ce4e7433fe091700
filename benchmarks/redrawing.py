"""What the views cost, in a real kernel: a planner's redraw, a forecast, and the dashboard over 10,000 steps."""

import json

import nbformat
from common import arguments, introduce, verdict
from nbclient import NotebookClient

PLANNER = """
import json, tempfile, time, statistics, torch, gpt2nb
def timed(action, values):
    times = []
    for value in values:
        began = time.perf_counter()
        action(value)
        times.append(time.perf_counter() - began)
    return statistics.median(times), max(times)
panel = gpt2nb.widgets.planner("gpt2-xl")
display(panel)
redraw = timed(lambda context: setattr(panel.controls["context"], "value", context), [128, 256, 512, 1024] * 10)
first_moves = [("batch_size", 1), ("batch_size", 16), ("micro_batch", 2), ("recompute", 1), ("loss_chunk", 64)]
moves = timed(lambda move: setattr(panel.controls[move[0]], "value", move[1]), first_moves)
plans = timed(lambda n: gpt2nb.plan("gpt2-xl", batch_size=n, context=1024, memory="14GiB", lora=8), range(1, 41))
print(json.dumps([redraw, moves, plans]))
"""
# All of the kernel's processor time counts, the dashboard's and the rest, as if it were taken from the workers.
TRAINING = """
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256))
with tempfile.TemporaryDirectory() as out:
    began, effort = time.perf_counter(), time.process_time()
    gpt2nb.train(net, torch.randn(2048, 256), lambda net, x: (net(x) - x).square().mean(), out, batch_size=128,
                 steps={steps}, validation=0, device="cpu", progress={shown})
print(json.dumps([time.perf_counter() - began, time.process_time() - effort]))
"""

if __name__ == "__main__":
    options = arguments(__doc__, steps=10_000)
    introduce("ipywidgets")
    runs = [(100, True), (options.steps, False), (options.steps, True)]
    sources = [PLANNER, *(TRAINING.format(steps=steps, shown=shown) for steps, shown in runs)]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    cells = NotebookClient(notebook, timeout=None, store_widget_state=False).execute().cells
    (redraw, moves, plans), _, hidden, shown = (json.loads(cell.outputs[-1].text) for cell in cells)
    for what, (usual, worst), target in (("planner redraw", redraw, 0.15), ("plan", plans, 0.02)):
        print(
            f"{what}: {1000 * usual:.1f} ms, at worst {1000 * worst:.1f}; {1000 * target:.0f} {verdict(usual < target)}"
        )
    slowest = max(redraw[1], moves[1])
    print(f"the slowest move of any slider, first moves included: {1000 * slowest:.1f} ms {verdict(slowest < 0.15)}")
    share = (shown[1] - hidden[1]) / shown[0]
    print(f"dashboard: {share:.1%} of a run of {shown[0]:.0f} s; 2% {verdict(share < 0.02)}")
    small, large = (len(json.dumps(cells[index].outputs)) for index in (1, 3))
    print(f"saved outputs: {small:,} bytes after 100 steps, {large:,} after {options.steps:,}")
