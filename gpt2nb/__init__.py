"""Fine-tune GPT-2 from a notebook cell, on a TPU, a GPU or a laptop."""

__version__ = "0.1.0"
