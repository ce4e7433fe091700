"""Keeping `import torch` from aborting where TorchTPU is installed without libtpu. This file imports no torch."""

import os
from importlib.util import find_spec


def keep_torch_importable() -> None:
    """Stop torch from loading a TorchTPU that has no libtpu. Workers load it themselves, with XLA's CPU plugin."""
    if find_spec("torch_tpu") and not find_spec("libtpu") and "TPU_LIBRARY_PATH" not in os.environ:
        os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
