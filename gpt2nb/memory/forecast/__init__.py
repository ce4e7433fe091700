"""What will fit: tracing a step on fake tensors, and searching for settings."""
