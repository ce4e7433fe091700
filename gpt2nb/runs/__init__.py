"""The run folder: its layout, what identifies a run, its checkpoints, history and lock. docs/runs.md has the format."""
