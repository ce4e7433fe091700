"""From files to text and rows: open (`sources`, `decoding`), parse (`formats`), and pick (`columns`, `documents`)."""
