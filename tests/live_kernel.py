"""A real IPython kernel to run cells in."""

import os
from contextlib import contextmanager

import psutil
import tiny
from jupyter_client.manager import start_new_kernel


class Kernel:
    def __init__(self, manager, client):
        self.manager = manager
        self.client = client
        self.process = psutil.Process(manager.provisioner.pid)

    def run(self, code, interrupt_at=None, fails=False):
        """Run a cell and return its messages. It is interrupted once it has printed `interrupt_at`."""
        messages = []

        def hear(message):
            nonlocal interrupt_at
            messages.append(message)
            if interrupt_at and interrupt_at in message["content"].get("text", ""):
                interrupt_at = None
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(code, output_hook=hear, timeout=300, stop_on_error=False)["content"]
        assert (reply["status"] == "error") == fails, "\n".join(reply.get("traceback", []))
        return messages


def shown(messages, kind="text/plain"):
    """Join what the messages printed, displayed as `kind`, or raised."""
    contents = [each["content"] for each in messages]
    return "".join(c.get("text") or c.get("data", {}).get(kind) or "\n".join(c.get("traceback", [])) for c in contents)


def left_on_screen(messages):
    """Return the outputs that a front end shows in the end. It drops an update for an id that no output has."""
    outputs = {}
    for number, message in enumerate(messages):
        content = message["content"]
        display_id = content.get("transient", {}).get("display_id", number)
        if message["msg_type"] == "display_data" or display_id in outputs:
            outputs[display_id] = content["data"]
    return list(outputs.values())


@contextmanager
def kernel():
    manager, client = start_new_kernel(env=os.environ | {"PYTHONPATH": f"{tiny.ROOT / 'tests'}{os.pathsep}{tiny.ROOT}"})
    try:
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
