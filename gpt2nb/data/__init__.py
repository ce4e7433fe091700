"""The user's data: a `Corpus` of text, or `Dialogues`. `loading` is where training asks for it."""
