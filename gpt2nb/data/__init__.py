"""From files to batches.

Reading has three steps: open (`sources`, `decoding`), parse to rows (`formats`, `tables`, `json_records`), and pick
fields (`fields`). Then `documents` gives the text of a `corpus`. For `dialogues`, `shapes` and `transcripts` read each
format into messages, and `turns` makes a dialogue of them. `loading` is where training asks for its data, and
`rows` turns that into ids and labels.
"""
