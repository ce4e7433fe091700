"""Where TorchTPU is installed without libtpu, `import torch` loads it and the process aborts. This imports no torch."""

import os
from importlib.util import find_spec


def keep_torch_importable() -> None:
    """Workers that need TorchTPU load it themselves, with XLA's CPU plugin in libtpu's place."""
    if find_spec("torch_tpu") and not find_spec("libtpu") and "TPU_LIBRARY_PATH" not in os.environ:
        os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
