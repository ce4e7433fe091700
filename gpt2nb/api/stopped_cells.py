"""What a notebook says when a cell needs a name, such as `run`, that a stopped cell did not get to set."""

import symtable
from types import TracebackType
from typing import Any

from ..errors import Error


class UnsetByStop(Error, NameError):
    """A name is missing because the cell that sets it was stopped."""

    def _render_traceback_(self) -> list[str]:
        """Return what IPython shows: the message alone."""
        return [str(self)]


class StoppedCells:
    """Remembers the names that stopped cells were to set. It has IPython's `NameError`s only while any is missing."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.unset: set[str] = set()
        self.handles_errors = False

    def after_cell(self, result: Any) -> None:
        if result and isinstance(result.error_in_exec, KeyboardInterrupt):
            self.unset |= _names_set_by(self.shell.transform_cell(result.info.raw_cell))
        self.unset -= self.shell.user_ns.keys()
        if self.unset and not self.shell.custom_exceptions:  # IPython has one handler, and the user's own comes first
            self.shell.set_custom_exc((NameError,), self.show)
            self.handles_errors = True
        elif not self.unset and self.handles_errors:
            if self.shell.custom_exceptions == (NameError,):
                self.shell.custom_exceptions = ()
            self.handles_errors = False

    def show(
        self, shell: Any, kind: type, error: NameError, trace: TracebackType, tb_offset: int | None = None
    ) -> None:
        if error.name in self.unset:
            error = UnsetByStop(
                f"There is no `{error.name}` yet, because the cell that makes it was stopped. Run that cell again, "
                "and then this one."
            )
        shell.showtraceback((type(error), error, trace), tb_offset=tb_offset, running_compiled_code=True)


def explain_unset_names(shell: Any) -> None:
    """Make an IPython shell say so when a name is missing because its cell was stopped."""
    owners = [getattr(callback, "__self__", None) for callback in shell.events.callbacks["post_run_cell"]]
    if not any(isinstance(owner, StoppedCells) for owner in owners):
        shell.events.register("post_run_cell", StoppedCells(shell).after_cell)


def _names_set_by(code: str) -> set[str]:
    """Return the names that a cell assigns, outside its functions, classes and comprehensions."""
    try:
        symbols = symtable.symtable(code, "<cell>", "exec").get_symbols()
    except SyntaxError:  # such as an `await` outside a function, which only IPython takes
        return set()
    return {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
