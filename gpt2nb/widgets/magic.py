"""`%%memory`."""


def memory(line: str, cell: str) -> None:
    """Run the cell and show the memory that its tensors took. `%%memory name` also keeps the `Profile` as `name`."""
    from IPython.core.getipython import get_ipython
    from IPython.display import display

    from ..errors import Error
    from ..memory.tracking import track

    shell, name = get_ipython(), line.strip()
    if name and not name.isidentifier():
        raise Error(f"%%memory takes a variable's name or nothing, not {name!r}.")
    assert shell is not None
    code = shell.transform_cell(cell)
    compiled = compile(code, shell.compile.cache(code), "exec")
    with track() as measured:
        if name:
            shell.user_ns[name] = measured
        measured.title = "This cell"
        exec(compiled, shell.user_global_ns, shell.user_ns)
    display(measured)
