"""What a run tells a notebook about itself: its prompt and its best step. The texts are model-written."""

from pathlib import Path

import pytest
import tiny

import gpt2nb


@pytest.mark.parametrize(
    ("text", "prompt"),
    [
        ("DIARY\n=====\nMy grandmother kept bees for years.", "My grandmother kept bees"),
        ("=========\n\n* * *\nTide tables", "Tide tables"),
        ("Notwithstanding uncharacteristically unenthusiastic owls", "Notwithstanding uncharacteristically"),
        ("Bees\n" + "=" * 45 + "\nMy own grandmother kept them.", "My own"),  # the row ends within "grandmother"
        ("猫は朝、窓の外の雨を見ていた。", "猫は朝、窓の外の雨を見ていた。"),
    ],
)
def test_a_texts_prompt_is_whole_words_and_no_rule(text, prompt):
    Path("text.txt").write_text(text, "utf-8")
    run = tiny.finetune("run", "text.txt", prompt=True, steps=1, context=64, validation=0)
    assert run.prompt == gpt2nb.open_run("run").prompt == prompt


@pytest.mark.parametrize(
    ("data", "given", "prompt"),
    [
        (tiny.RECORDS, True, ""),
        (tiny.TEXT, False, ""),
        (tiny.TEXT, "the\n", "the\n"),
        (tiny.DIALOGUES, "a cat?", "a cat?"),
    ],
    ids=["records", "off", "given", "dialogues"],
)
def test_other_prompts(data, given, prompt):
    assert tiny.finetune(data=data, prompt=given, steps=1).prompt == prompt


def test_pythons_manual_is_a_continuous_text_with_a_prompt():
    manual = gpt2nb.python_manual()
    assert "one continuous text" in repr(manual)
    prompt = tiny.finetune(data=manual, prompt=True, steps=1, context=64, validation=0.002).prompt
    assert len(prompt.split()) > 1 and prompt in next(iter(manual))


def test_the_best_step_is_that_of_the_model():
    run = tiny.finetune(data=["a" * 200], validation=["zq" * 40], lr=0.03, steps=8, eval_every=2)
    trained = {step: loss for step, loss in run.validation_losses.items() if step}
    assert run.best_step == min(trained, key=trained.get) < 8
    assert tiny.finetune(validation=0, steps=2).best_step == 2
