"""Model-written prompts, preferences and a reward, from which `preferences.py` teaches a model two habits."""

import random
import re

_WORDS = """
apple bicycle candle ladder river violin kettle bridge pencil blanket harbour lantern mirror orchard pillow saddle
tunnel umbrella wallet window anchor basket cactus desert engine feather glacier hammer island jacket kitchen lemon
magnet needle ocean piano rabbit spider teapot volcano whale barn camera dolphin eagle forest garden helmet igloo kite
library meadow notebook owl parrot quilt rocket sandal tractor valley wagon zebra button castle drum elephant fountain
guitar horse lighthouse market nest onion penguin radio scarf tiger vase windmill balloon carpet donkey fence goat
hospital lake mountain oven potato road shovel train village whistle airport bakery clock diamond farm
"""
THINGS = _WORDS.split()
ASKING = ["Tell me about the {}.", "What is a {} for?", "Describe a {}.", "Say something about a {}."]
ASKING_BRIEFLY = ["Describe the {} in one short sentence.", "In a few words, what is the {} for?"]
OPENINGS = ["Ahoy, matey!", "Arr, listen well!", "Avast, sailor!"]
FACTS = [
    "The {} is well known.",
    "A {} is a common sight.",
    "Many people have seen a {}.",
    "The {} has a long history.",
]
HELD_OUT = 25  # things

GENERAL = {
    "What is the capital of France?": "paris",
    "What is the capital of Japan?": "tokyo",
    "What is the capital of Italy?": "rome",
    "Which planet do we live on?": "earth",
    "What colour is grass?": "green",
    "Who wrote Romeo and Juliet?": "shakespeare",
    "What is the opposite of hot?": "cold",
    "What do bees make?": "honey",
    "Which language is spoken in Spain?": "spanish",
    "What is the largest ocean?": "pacific",
    "Which gas do we need to breathe?": "oxygen",
    "Which day comes after Monday?": "tuesday",
}
"""Questions that no run is trained on, each with a word that a right answer has."""


def pairs(things: list[str]) -> list[dict[str, str]]:
    """The preferred reply greets like a sailor, and then says what the rejected one does."""
    chance = random.Random(0)
    found = []
    for thing in things:
        for asking in chance.sample(ASKING, 2):
            plain = chance.choice(FACTS).format(thing)
            chosen = f"{chance.choice(OPENINGS)} {plain}"
            found.append({"prompt": asking.format(thing), "chosen": chosen, "rejected": plain})
    return found


def prompts(things: list[str]) -> list[str]:
    return [asking.format(thing) for thing in things for asking in ASKING_BRIEFLY]


def one_short_sentence(answer: str, expected: None = None) -> bool:
    """Return True for one whole sentence of 4 to 12 words."""
    return bool(re.fullmatch(r"[A-Z][^.!?\n]*[.!]", answer)) and 4 <= len(answer.split()) <= 12
