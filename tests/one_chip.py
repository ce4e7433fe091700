"""Makes this process see one TPU chip, as a kernel on Colab does, and tells whether it has left that chip free."""

import os
import sys
import warnings
from importlib import metadata
from importlib.util import find_spec
from types import SimpleNamespace


def count():
    """Call it before anything imports torch."""
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    if find_spec("torch_tpu"):
        _load_torchtpu()
    elif not find_spec("torch_xla"):  # which takes its CPU device for the chip
        _imitate_torchtpu()


def is_free():
    import torch

    if find_spec("torch_xla"):
        torch_xla = sys.modules.get("torch_xla")
        return not torch_xla or not torch_xla._XLAC._xla_runtime_is_initialized()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return not torch.tpu.is_initialized()


def _load_torchtpu():
    plugin = metadata.distribution("xla-cpu-pjrt").locate_file("xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so")
    os.environ |= {"TPU_LIBRARY_PATH": str(plugin), "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    from torch_tpu import _loader
    from torch_tpu._internal.utils import hardware

    hardware.get_tpu_device_count = lambda: 1
    _loader.load()
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "1"  # as on Colab, for the processes that this one starts


def _imitate_torchtpu():
    """Without TorchTPU, note the calls that would have claimed its chip."""
    import torch

    claims = []

    def claiming(function):
        def call(*arguments, **options):
            claims.append(function)
            return function(*arguments, **options)

        return call

    torch.tpu = SimpleNamespace(is_initialized=lambda: bool(claims))
    torch.manual_seed = claiming(torch.manual_seed)
    torch.autograd._engine_run_backward = claiming(torch.autograd._engine_run_backward)
