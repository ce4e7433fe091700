"""From text and dialogues to the rows of tokens that a step reads."""
