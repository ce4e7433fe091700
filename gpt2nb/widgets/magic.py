"""The `%%memory` cell magic. `import gpt2nb` registers it, so it imports torch only when it is used."""

import ast


def memory(line: str, cell: str) -> object:
    """Run the cell and show the memory that it took. `%%memory name` also keeps the `Profile` as `name`."""
    from IPython.core.getipython import get_ipython
    from IPython.display import display

    from ..errors import Error
    from ..memory.tracking import track

    name = line.strip()
    if name and not name.isidentifier():
        raise Error(f"%%memory takes a variable's name or nothing, not {name!r}.")
    shell = get_ipython()
    assert shell is not None
    code = shell.transform_cell(cell)
    filename = shell.compile.cache(code)
    statements, last = _split_off_last_expression(code, filename)
    with track() as measured:
        if name:
            shell.user_ns[name] = measured
        measured.title = "This cell"
        exec(compile(statements, filename, "exec"), shell.user_global_ns, shell.user_ns)
        value = eval(compile(last, filename, "eval"), shell.user_global_ns, shell.user_ns) if last else None
    display(measured)
    return value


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
