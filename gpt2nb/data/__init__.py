"""From files to batches.

Reading has three steps: open (`sources`, `decoding`), parse to rows (`formats`, `tables`), and pick fields (`fields`).
Then `corpus` gives text. For `dialogues`, `shapes` and `transcripts` read each format into messages, and `turns` makes
a dialogue of them. `loading` is where training asks for its data, and `rows` turns that into ids and labels.
"""
