"""CUDA's own figures: what tensors take, and what torch's allocator has reserved for them."""

from typing import NamedTuple

import torch

from ...display import size

DEFRAGMENT = (
    'Restart the kernel, and run `import os; os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"` '
    "before importing torch."
)


class CudaMemory(NamedTuple):
    """The bytes of the current device."""

    allocated: int
    reserved: int
    most_allocated: int
    most_reserved: int

    @classmethod
    def now(cls) -> "CudaMemory | None":
        """Return the figures, or None if this process does not use CUDA."""
        if not torch.cuda.is_initialized():
            return None
        cuda = torch.cuda
        return cls(
            cuda.memory_allocated(), cuda.memory_reserved(), cuda.max_memory_allocated(), cuda.max_memory_reserved()
        )

    @property
    def unused(self) -> int:
        """What is reserved, and holds no tensor."""
        return self.reserved - self.allocated

    def peaks(self) -> str:
        return f"up to {size(self.most_allocated)} allocated, and {size(self.most_reserved)} reserved"

    def note(self) -> str:
        return (
            f"CUDA has {size(self.allocated)} allocated, and {size(self.reserved)} reserved. torch reuses the "
            "difference, and torch.cuda.empty_cache() gives other programs what it can of it."
        )
