"""A `Runtime`: what `detect` finds, and what the planner's named machines are made of."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ...display import Card, Shown, counted, size
from .host import Host


class Trouble(NamedTuple):
    """Why some hardware cannot be used, and what mends that."""

    problem: str
    fix: str


@dataclass(frozen=True, repr=False)
class Runtime(Shown):
    """The best hardware that this machine has."""

    kind: str
    """"tpu", "cuda", "mps" or "cpu"."""
    devices: int
    memory: int
    """Bytes a device."""
    platform: str
    """"colab", "kaggle", "binder" or "local"."""
    reason: str
    name: str
    precision: str
    """What training uses unless told otherwise."""
    free: int
    """Bytes a device that are not in use."""
    host: Host
    fix: str | None = None
    """If the installed packages cannot use this hardware, what mends that."""
    present: bool = True
    """False for a machine that is only planned for."""
    backend: str = "eager"
    """What drives it: "eager", "xla" or "torchtpu"."""

    def on_cpu(self) -> "Runtime":
        """Return the same machine without its accelerator."""
        return replace(cpu_runtime(self.platform, self.host), present=self.present)

    def unusable(self, trouble: Trouble) -> "Runtime":
        """Return this hardware, marked as one that the installed packages cannot use."""
        reason = f"{self.reason} But {trouble.problem}. Fix it with: {trouble.fix}"
        return replace(self, reason=reason, fix=trouble.fix)

    def _card(self) -> Card:
        title = self.name if self.devices == 1 else f"{self.devices} x {self.name}"
        memory = size(self.memory) if self.devices == 1 else f"{size(self.memory)} each"
        rows = [("memory", f"{memory}, {size(self.free)} free")]
        if self.kind != "cpu":
            rows.append(("host", f"{counted(self.host.cores, 'core')}, {size(self.host.memory)}"))
            rows.append(("back end", self.backend))
        rows += [("precision", self.precision), ("platform", self.platform), ("why", self.reason)]
        return Card(title, rows)


def cpu_runtime(platform: str, host: Host) -> Runtime:
    hint = {
        "colab": " To get one, choose Runtime > Change runtime type.",
        "kaggle": " To get one, choose Settings > Accelerator.",
    }.get(platform, "")
    name = f"CPU, {counted(host.cores, 'core')}"
    return Runtime("cpu", 1, host.memory, platform, f"No TPU or GPU was found.{hint}", name, "fp32", host.free, host)
