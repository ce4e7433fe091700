"""The training loop, what it minimises, how it updates weights, and what it stores."""
