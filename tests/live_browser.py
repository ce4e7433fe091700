"""Real JupyterLab on loopback, in headless Chromium."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
import psutil

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


class Lab:
    def __init__(self, page, address, folder, server):
        self.page = page
        self.address = address
        self.folder = folder
        self.server = server

    def open(self, name, *sources):
        """Open a notebook of the folder, written first if it is given cells."""
        if sources:
            notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
            notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
            nbformat.write(notebook, self.folder / name)
        self.page.goto(self.address.format(name))
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )

    def command(self, name, **arguments):
        self.page.evaluate("([name, args]) => { jupyterapp.commands.execute(name, args) }", [name, arguments])

    def run(self, index):
        """Start a cell, and give its outputs' place on the page."""
        self.page.evaluate("index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)
        self.command("notebook:run-cell")
        return self.output(index)

    def output(self, index):
        return self.page.locator(".jp-Cell").nth(index).locator(".jp-OutputArea").first

    def run_all(self, name):
        """Run every cell, check that none failed, and return the notebook."""
        self.open(name)
        self.page.evaluate("async () => { await jupyterapp.commands.execute('notebook:run-all-cells') }")
        notebook = nbformat.from_dict(self.page.evaluate("jupyterapp.shell.currentWidget.content.model.toJSON()"))
        for output in (each for cell in notebook.cells for each in cell.get("outputs", ())):
            assert output.output_type != "error", "\n".join(output.traceback)
        return notebook


@contextmanager
def jupyterlab(folder, theme="JupyterLab Light", environment=None, size=(1180, 1400)):
    from playwright.sync_api import sync_playwright

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token = secrets.token_hex(8)
    home = folder / ".jupyter"
    settings = {
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "apputils-extension/themes": {"theme": theme},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }
    for name, values in settings.items():
        path = home / f"lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values), "utf-8")
    variables = {
        "JUPYTER_CONFIG_DIR": str(home),
        "JUPYTER_RUNTIME_DIR": str(home),
        "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[:2])),  # the tests, and this checkout
    }
    command = [sys.executable, "-m", "gpt2nb", "lab", str(folder), "--jupyter", "--no-browser", "--allow-root"]
    command += ["--ip=127.0.0.1", f"--port={port}", f"--IdentityProvider.token={token}", "--expose-app-in-browser"]
    command += ["--LabApp.extension_manager=readonly", "--log-level=ERROR"]
    with subprocess.Popen(command, env=os.environ | variables | (environment or {})) as process:
        try:
            while not (any(home.glob("jpserver-*.json")) and _listens(port)):
                assert process.poll() is None, "JupyterLab did not start"
                time.sleep(0.1)
            server_file = next(home.glob("jpserver-*.json"))
            server = psutil.Process(int(server_file.stem.removeprefix("jpserver-")))
            with sync_playwright() as playwright:
                page = playwright.chromium.launch(executable_path=chromium(), args=QUIET).new_page()
                page.set_viewport_size({"width": size[0], "height": size[1]})
                page.set_default_timeout(180_000)
                yield Lab(page, f"http://127.0.0.1:{port}/doc/tree/{{}}?token={token}", folder, server)
        finally:
            for child in psutil.Process(process.pid).children():
                child.terminate()  # the server, which ends its kernels


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
