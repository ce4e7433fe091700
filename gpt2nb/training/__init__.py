"""The training loop, what it minimises, and how it updates weights."""
