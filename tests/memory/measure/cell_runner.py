"""Running a cell that is out of memory, and editing it as its advice says."""

import linecache
import re
import textwrap
from dataclasses import dataclass, field
from itertools import count

import torch

import gpt2nb

IMPORTS = """
import copy, numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
def mlp(*widths):
    return nn.Sequential(*(nn.Sequential(nn.Linear(*pair), nn.GELU()) for pair in zip(widths, widths[1:])))
def weights(module):
    return torch.cat([each.detach().flatten()[:64] for each in module.parameters()])
"""
_numbers = count()


@dataclass
class Cell:
    """A cell, its budget, and for each kind of advice that it may get, the edits that follow it.

    `{rows}` in an edit is the number that the advice gives. `job` is an expression for what the cell is run for, which
    must come out the same. Where the advice says that the result changes, it is a condition instead.
    """

    name: str
    mebibytes: int
    setup: str
    code: str
    job: str
    edits: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    says: str = ""
    """A pattern for the first advice's line and text."""

    def __post_init__(self):
        self.code = textwrap.dedent(self.code).strip("\n")

    def followed(self, advice):
        """Return the code with the first advice applied, and those that it says to apply with it."""
        code = self.code
        for each in advice[: 1 + len(advice[0].along_with)]:
            rows = re.search(r"(?:micro-batches of|Use a batch of|Run|Compute|Work on|loss on) ([\d,]+)", each.change)
            for old, new in self.edits[each.kind]:
                assert old in code, old
                code = code.replace(old, new.replace("{rows}", rows[1].replace(",", "") if rows else ""))
        return code

    def run(self, code=None, budget=True, at_once=False):
        """Return the profile, and the job's value or None. `at_once` fails as a real device does, with no going on."""
        code = code or self.code
        if at_once:
            code = f"try:\n{textwrap.indent(code, '    ')}\nexcept KeyError:\n    pass"
        memory = self.mebibytes * 2**20 if budget else None
        code = f"with gpt2nb.track(memory={memory}) as measured:\n{textwrap.indent(code, '    ')}\n"
        names = self._prepared()
        try:
            _execute(code, names)
        except gpt2nb.OutOfMemory:
            return names["measured"], None
        return names["measured"], eval(self.job, names)

    def untracked(self):
        """Return the job's value with all the memory that the cell wants."""
        names = self._prepared()
        _execute(self.code, names)
        return eval(self.job, names)

    def _prepared(self):
        torch.manual_seed(0)
        names = {"gpt2nb": gpt2nb}
        _execute(IMPORTS + textwrap.dedent(self.setup), names)
        return names


def _execute(code, names):
    filename = f"<cell {next(_numbers)}>"
    linecache.cache[filename] = (len(code), None, code.splitlines(keepends=True), filename)
    exec(compile(code, filename, "exec"), names)
