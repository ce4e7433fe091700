"""What `import gpt2nb` adds to a notebook: the `%%memory` magic, and notices shown as notes. It imports no torch."""

import ast
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from ..display import note_html, notes_of_this_cell
from ..errors import Error, Notice, stoppable


@stoppable()
def memory(line: str, cell: str) -> object:
    """Run the cell and show the memory that it took, even if it fails.

    `%%memory name` also keeps the `Profile` as `name`, and `%%memory memory=200MiB` sets a budget for its tensors.
    """
    from IPython.core.getipython import get_ipython
    from IPython.display import display

    from ..memory.measure.allocations import Place
    from ..memory.measure.tracking import tracked

    name, budget = _arguments(line)
    shell = get_ipython()
    assert shell is not None
    # The code keeps its line numbers: the magic is line 1, and IPython drops the empty lines after it.
    first_line = cell[: len(cell) - len(cell.lstrip())].count("\n") + 2
    code = "\n" * (first_line - 1) + shell.transform_cell(cell)
    typed = f"%%memory {line}\n{cell}"
    filename = shell.compile.cache(typed)
    statements, last = _split_off_last_expression(code, filename)
    measured = None
    try:
        with tracked("This cell", Place(filename, 1), budget) as measured:
            if name:
                shell.user_ns[name] = measured
            exec(compile(statements, filename, "exec"), shell.user_global_ns, shell.user_ns)
            return eval(compile(last, filename, "eval"), shell.user_global_ns, shell.user_ns) if last else None
    finally:
        if measured is not None:
            display(measured)


def _arguments(line: str) -> tuple[str, str | None]:
    """Return the variable's name and the budget, from a line such as "cell memory=200MiB"."""
    name, has_budget, budget = line.partition("memory=")
    name = name.strip()
    if name and not name.isidentifier():
        raise Error(f"%%memory takes a variable's name, then a budget such as memory=200MiB, or neither. Not {name!r}.")
    return name, budget.strip(" '\"") if has_budget else None


def _split_off_last_expression(code: str, filename: str) -> tuple[ast.Module, ast.Expression | None]:
    """Parse a cell into its statements and the last expression, whose value is shown unless a semicolon follows."""
    statements = ast.parse(code, filename)
    last = statements.body[-1] if statements.body else None
    if not isinstance(last, ast.Expr):
        return statements, None
    rest_of_line = code.encode().splitlines()[(last.end_lineno or 1) - 1][last.end_col_offset :]
    if rest_of_line.lstrip().startswith(b";"):
        return statements, None
    statements.body.pop()
    return statements, ast.Expression(last.value)


def show_notices_as_notes(shell: Any) -> None:
    """Change only how a `Notice` looks. It stays a warning, which the usual filters can hide or raise."""
    if getattr(warnings.showwarning, "func", None) is not _show:
        warnings.showwarning = partial(_show, warnings.showwarning)
        shell.events.register("post_execute", notes_of_this_cell.clear)


def _show(usual: Callable[..., None], message: Any, category: type[Warning], *rest: Any, **options: Any) -> None:
    from IPython.display import display

    if issubclass(category, Notice):
        notes_of_this_cell.update(str(message).splitlines())
        display({"text/plain": f"Note: {message}", "text/html": note_html(str(message))}, raw=True)
    else:
        usual(message, category, *rest, **options)
