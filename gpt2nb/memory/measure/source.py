"""Reading the user's code for what has not happened yet: whether it would catch an error, and what it would use."""

import ast
import dis
import linecache
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType, FunctionType, TracebackType

import torch

from ...errors import is_the_users
from .allocations import Place

_TORCH_AND_OURS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}")
_MAGIC = re.compile(r"^(\s*)[%!][%a-zA-Z].*")
_NAMES_AN_ERROR = re.compile(r"Error|Exception|OutOfMemory")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_LINES_SEARCHED = 30


def may_catch(frame: FrameType, after_line: int) -> bool:
    """Return True if a frame is in a `try` that began after that line, or if its source is not to be had."""
    blocks = _catching_blocks("".join(linecache.getlines(frame.f_code.co_filename)))
    if blocks is None:
        return True
    first = max(after_line + 1, frame.f_code.co_firstlineno)
    return any(block.start >= first and frame.f_lineno in block for block in blocks)


@lru_cache(maxsize=32)
def _catching_blocks(source: str) -> list[range] | None:
    """List the lines of each `try` that has an `except`, and of each block like `with suppress(RuntimeError)`."""
    without_magics = "\n".join(_MAGIC.sub(r"\1pass", line) for line in source.split("\n"))
    try:
        tree = ast.parse(without_magics)
    except SyntaxError:
        return None
    blocks = []
    for node in ast.walk(tree):
        if not isinstance(node, ast.Try | ast.With):
            continue
        if isinstance(node, ast.Try):
            catches = bool(node.handlers)
        else:
            catches = any(_NAMES_AN_ERROR.search(ast.unparse(item)) for item in node.items)
        if catches:
            blocks.append(range(node.lineno, (node.body[-1].end_lineno or 0) + 1))
    return blocks if source else None


def names_ahead(traceback: TracebackType | None) -> frozenset[str]:
    """Return the variables and attributes that the failed code would have gone on to use."""
    names: set[str] = set()
    while traceback:
        frame = traceback.tb_frame
        if not frame.f_code.co_filename.startswith(_TORCH_AND_OURS):
            _add_with_functions(names, list(_names_from(frame.f_code, traceback.tb_lasti)), frame.f_globals)
        traceback = traceback.tb_next
    return frozenset(names)


def _names_from(code: CodeType, offset: int) -> Iterator[str]:
    """Yield the names that some code loads after an instruction, or anywhere in a loop around it."""
    instructions = list(dis.get_instructions(code))
    targets = [each.argval for each in instructions if each.opcode in _JUMPS and each.offset >= offset]
    start = min([offset, *targets])
    for instruction in instructions:
        if instruction.offset < start or "LOAD" not in instruction.opname or "CONST" in instruction.opname:
            continue
        loaded = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        yield from (each for each in loaded if isinstance(each, str))


def _add_with_functions(names: set[str], found: list[str], variables: dict[str, object]) -> None:
    """Add names to a set, and for each that is a function of the user's, the names that it uses."""
    while found:
        name = found.pop()
        value = variables.get(name)
        if name not in names and type(value) is FunctionType and is_the_users(value.__code__.co_filename):
            found += value.__code__.co_names
        names.add(name)


def line_that_mentions(name: str, place: Place) -> Place:
    """Return the nearest line from `place` on, or else before it, that has a name such as "history['val']".

    Of "model.cache" the attribute is enough, since the class calls it "self.cache". With no such line, return `place`.
    """
    words = set(re.findall(r"\w+", name.rpartition(".")[2]))
    later = range(place.number, place.number + _LINES_SEARCHED)
    earlier = range(place.number - 1, max(0, place.number - _LINES_SEARCHED), -1)
    for number in [*later, *earlier]:
        if words <= set(re.findall(r"\w+", linecache.getline(place.filename, number))):
            return Place(place.filename, number)
    return place
