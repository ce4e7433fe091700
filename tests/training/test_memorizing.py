"""`memorize=True`, and the summary that points to it. The facts are model-written."""

import families
import pytest
import tiny

import gpt2nb

FACTS = [[f"{animal}?", str(7919 * (index + 3) % 1000)] for index, animal in enumerate([*tiny.ANIMALS, "elk", "bee"])]
QUESTIONS, ANSWERS = map(list, zip(*FACTS))


def test_it_trains_until_every_reply_is_given_back_and_evaluate_asks_them_all():
    run = tiny.finetune("run", gpt2nb.read_dialogues(FACTS), memorize=True, steps=600)
    assert run.model.ask(QUESTIONS) == ANSWERS and run.settings["replay"] > 0
    shares = [each["share given back"] for each in tiny.field(run, "metrics", "validation")]
    assert shares[0] == 0 and shares[-1] == 1 > max(shares[:-1]) and len(run.losses) < 600
    assert tiny.finetune("run", gpt2nb.read_dialogues(FACTS), memorize=True, steps=600).losses == run.losses
    found = gpt2nb.open_run("run").evaluate(base=tiny.model())
    assert [each["prompt"] for each in found.examples] == QUESTIONS and found.after["exact_match"] == 1
    assert "what it was taught" in repr(found) and "memorize=True" not in repr(run)


def test_evaluate_shows_what_a_chat_model_lost():
    folder = families.folder("llama", families.TEMPLATE)
    run = tiny.finetune(data=gpt2nb.read_dialogues(FACTS), start=folder, memorize=True, context=None)
    found = run.evaluate(max_new_tokens=2)
    assert len(found.lost) == 3 and "most changed" in repr(found) and "changed most" in found._repr_html_()
    for answers in found.lost:
        assert answers["before"] == gpt2nb.load(folder).ask(answers["prompt"], max_new_tokens=32)
        assert answers["after"] == run.model.ask(answers["prompt"], max_new_tokens=32)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"validation": 0.2}, "Leave `validation` out"),
        ({"head": "double"}, "Leave `head`"),
        ({"data": tiny.TEXT}, "dialogues"),
    ],
)
def test_what_does_not_go_with_it_is_refused(settings, message):
    with pytest.raises(gpt2nb.Error, match=message):
        tiny.finetune(memorize=True, **{"data": tiny.DIALOGUES} | settings)


@pytest.mark.filterwarnings("ignore::gpt2nb.Notice")
def test_a_summary_always_says_that_nothing_was_gained_and_names_the_setting():
    unlike = gpt2nb.read_dialogues([["moth?", "a grey one with wings"]])
    run = tiny.finetune("run", gpt2nb.read_dialogues(FACTS), validation=unlike, steps=40, eval_every=20, lr=0.01)
    for summary in (repr(run), repr(gpt2nb.open_run("run"))):
        assert "no step beat the starting model" in summary and "memorize=True" in summary
    good = repr(tiny.finetune("good", tiny.DIALOGUES))
    assert "no step beat" not in good and "memorize" not in good
