"""From files to batches.

Reading has three steps: open (`sources`, `decoding`), parse to rows (`formats`, `tables`), and pick fields (`fields`).
Then `corpus` gives text, and `dialogues` gives the `turns` of `records` and `transcripts`. `loading` is where training
asks for its data.
"""
