"""From files to batches.

Reading has three steps: open (`sources`, `decoding`), parse to rows (`formats`, `tables`), and pick fields (`fields`,
then `corpus` for text, or `turns`, `transcripts` and `dialogues`). `loading` is where training asks for its data.
"""
