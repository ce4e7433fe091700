"""A classifier from its table to its card, and what `evaluate` says of overlap. All samples are model-written."""

import csv
import json
import random
from pathlib import Path

import pytest
import tiny
import torch
import torch.nn.functional as F

import gpt2nb
from gpt2nb.api import questions
from gpt2nb.api.evaluation import labels
from gpt2nb.display import percent
from gpt2nb.generation.token_tree import TokenTree
from gpt2nb.tensorfile import TensorFile

pytestmark = pytest.mark.filterwarnings("ignore::gpt2nb.Notice")

LABELS = ["a_bird", "a_cat", "a_catfish", "b`<i>"]
HOW = {"prompt": "Sort: {text}", "response": "kind", "system": "Be sure"}


def rows(count, seed):
    """The last letter gives the label, but for some of the rows."""
    chance = random.Random(seed)
    kinds = [chance.randrange(4) for _ in range(count)]
    noisy = [kind if chance.random() < 0.75 else chance.randrange(4) for kind in kinds]
    return [{"text": f"{seed}{at:03}{'wxyz'[kinds[at]]}", "kind": LABELS[noisy[at]]} for at in range(count)]


def table(path, records):
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    data = gpt2nb.read_dialogues(table(folder / "train.csv", rows(60, 1)), **HOW)
    settings = {"steps": 300, "eval_every": 300, "batch_size": 16, "lr": 0.004, "context": 64}
    validation = table(folder / "validation.csv", rows(120, 2))
    return tiny.finetune(
        folder / "run", data, tiny.finetune(folder / "first", steps=30).out, validation=validation, **settings
    )


def asked(records):
    return [f"Sort: {each['text']}" for each in records]


def test_probabilities_add_up_agree_with_choices_and_are_calibrated(run):
    model, test = run.model, rows(300, 3)
    shares = model.probabilities(asked(test))
    assert model.labels == LABELS == list(shares[0]) and sum(shares[0].values()) == pytest.approx(1)
    assert model.probabilities(asked(test)[0]) == pytest.approx(shares[0], abs=1e-4)
    answers = [max(each, key=each.get) for each in shares]
    assert answers == model.ask(asked(test), choices=LABELS)
    scores = torch.tensor([list(each.values()) for each in shares], dtype=torch.float64).log()
    true = torch.tensor([LABELS.index(each["kind"]) for each in test])
    temperature = model.module.config.label_temperature
    assert temperature > 1 and F.cross_entropy(scores, true) < F.cross_entropy(scores * temperature, true)
    checkpoint = next(run.out.glob("checkpoints/*"))
    for again in (gpt2nb.load(run.out), gpt2nb.load(checkpoint), gpt2nb.load(model.save("saved"))):
        assert again.probabilities(asked(test)[0]) == pytest.approx(shares[0], abs=1e-4)
    with pytest.raises(gpt2nb.Error, match="no labels.*choices="):
        tiny.model().probabilities("a?")


def test_the_search_reads_little_and_stays_within_its_tolerance(run, monkeypatch):
    choices = [f"{label}{ending}" for label in LABELS for ending in ["", *(f" {each}" for each in tiny.ANIMALS)]]
    read = []
    whole = TokenTree.log_probabilities
    monkeypatch.setattr(TokenTree, "log_probabilities", lambda *given: read.append(len(given[2])) or whole(*given))
    texts = asked(rows(20, 3))
    best = run.model.ask(texts, choices=choices)
    to_choose = sum(read)
    pruned = run.model.probabilities(texts, choices)
    monkeypatch.setattr(questions, "_SMALL_TRIE", 10**6)
    read.clear()
    exact = run.model.probabilities(texts, choices)
    assert best == [max(each, key=each.get) for each in exact] and to_choose < sum(read) / 3
    assert pruned == [pytest.approx(each, abs=2e-3) for each in exact]


def test_a_file_is_read_as_the_runs_data_was(run):
    test = rows(30, 3)
    wanted = run.evaluate(gpt2nb.read_dialogues(test, **HOW))
    for found in (run.evaluate(test), gpt2nb.open_run(run.out).evaluate(table("test.csv", test))):
        assert (found.before, found.after, found.examples) == (wanted.before, wanted.after, wanted.examples)
    assert run.evaluate(base=False).examples[0]["prompt"].startswith("Sort: 2")
    with pytest.warns(gpt2nb.Notice, match="lacks the columns of the run's template"):
        assert run.evaluate([["Sort: 9w", LABELS[0]]], base=False).examples[0]["prompt"] == "Sort: 9w"


def test_the_shortcuts_give_the_plain_answers(run):
    test = rows(40, 3)
    quick, whole = run.evaluate(test), run.evaluate(test, score=lambda answer, expected: 0)
    assert [each["after"] for each in quick.examples] == run.model.ask(asked(test))
    assert quick.before.items() <= whole.before.items() and quick.after.items() <= whole.after.items()
    assert sum(each["before"].endswith("…") for each in quick.examples) > 10
    for start, answer in zip(quick.examples, whole.examples):
        assert answer["before"].strip().startswith(start["before"].removesuffix("…").strip())
    validation = [each["metrics"]["accuracy"] for each in run.history if each["kind"] == "validation"]
    assert run.evaluate(base=False).after["exact_match"] == pytest.approx(validation[-1], abs=0.01)


def test_evaluate_takes_the_options_of_ask_and_does_without_a_base(run):
    test = rows(20, 3)
    for options in ({"choices": LABELS[:2]}, {"persona": "Other", "max_new_tokens": 4}, {"thinking": False}):
        result = run.evaluate(test, base=False, **options)
        assert [each["after"] for each in result.examples] == run.model.ask(asked(test), **options)
        assert result.before == {} and "before" not in repr(result) + result._repr_html_()


def test_the_figures_by_label():
    pairs = ["aa", "aa", "ab", "bb", "ba", "b?", "ca"]
    counts = labels.confusion([{"expected": expected, "after": answer} for expected, answer in pairs])
    assert counts["a"] == {"a": 2, "b": 1} and counts["b"]["?"] == 1 and counts["c"]["c"] == 0
    figures = labels.by_label(counts, "abcd")
    assert figures["a"] == pytest.approx({"precision": 1 / 2, "recall": 2 / 3, "f1": 4 / 7, "support": 3})
    assert figures["d"] == {"precision": 0, "recall": 0, "f1": 0, "support": 0}
    assert [percent(each) for each in (299 / 300, 1 / 300, 1, 0, 0.5)] == ["99.7%", "0.3%", "100%", "0%", "50%"]


def test_the_cards_tell_of_the_labels(run):
    result = run.evaluate()
    assert sum(each["support"] for each in result.by_label.values()) == 120
    assert sum(result.confusion[each][each] for each in LABELS) == 120 - len(result.misses)
    html = result._repr_html_()
    assert "weakest labels" in html and "rows answered" in html and "<i>" not in html
    card = (run.model.save("saved") / "README.md").read_text("utf-8")
    parts = (
        "# A classifier",
        "- `a_bird`",
        "`` b`<i> ``",
        "`Sort: {text}`",
        "`Be sure`",
        "validation accuracy at step 300",
    )
    assert [each for each in parts if each not in card] == []
    assert json.loads(Path("saved/generation_config.json").read_bytes())["do_sample"] is False


def test_only_short_replies_that_come_again_are_labels():
    for data in ([["a?", "x"], ["b?", "y"]] * 9, [[f"{n}?", "xy"[n % 2] * 99] for n in range(8)]):
        assert tiny.finetune(data=data, steps=1).model.labels == []
    run = tiny.finetune(data=[[f"{n}?", "xy"[n % 2]] for n in range(80)], steps=None, validation=0)
    assert len(run.losses) == 4 * 20 and tiny.finetune(start=run, steps=1).model.labels == []


def test_rows_that_any_stage_trained_on_are_counted_and_left_out():
    pairs = [[f"{number}?", f"no {number}"] for number in range(30)]
    short = {"max_new_tokens": 2, "base": False}
    first = tiny.finetune("first", pairs[:10], steps=1, validation=pairs[9:14])
    result = first.evaluate(**short)
    assert result.seen == 1 and result.after == first.evaluate(pairs[10:14], **short).after
    assert "1 of these 5 replies. Those are left out" in repr(result) and "memorised" not in repr(result)
    assert "10 of these 10 replies, so these figures show what was memorised" in repr(
        first.evaluate(pairs[:10], **short)
    )
    assert "trained on | 1 |" in (first.model.save("saved") / "README.md").read_text("utf-8")
    tiny.finetune("second", pairs[20:], "first", steps=1, validation=pairs[6:12])
    assert gpt2nb.open_run("second").evaluate(**short).seen == 4


def test_text_that_was_trained_on_is_left_out_too():
    words = random.Random(0)
    old, new = (" ".join(words.choices("abcdefghij", k=400)) for _ in range(2))
    first = tiny.finetune(data=[old], steps=1, validation=[f"{old[:200]} {new[:400]}"])
    assert 5 <= first.evaluate(base=False).seen <= 7
    assert "memorised" in repr(tiny.finetune(data=[new], start=first, steps=1, validation=[old]).evaluate(base=False))
    split = tiny.finetune(data=[old], steps=1, validation=0.3)
    assert split.evaluate(base=False).seen == 0


def test_the_base_stays_what_it_was_after_a_later_call_has_trained_on():
    run = tiny.finetune("run", tiny.DIALOGUES, lora=2, steps=2, lr=0.05)
    wanted = run.evaluate(max_new_tokens=1).before
    for steps in (6, 12):
        tiny.finetune("run", tiny.DIALOGUES, lora=2, steps=steps, lr=0.05)
    assert run.evaluate(max_new_tokens=1).before == wanted
    Path("run/held-out.json").unlink()
    tiny.finetune("run", tiny.DIALOGUES, lora=2, steps=12, lr=0.05)
    assert gpt2nb.open_run("run").evaluate(max_new_tokens=1).before == pytest.approx(wanted, rel=1e-4)


def test_samples_hold_whole_characters():
    result = tiny.finetune(data=["猫は窓の外の雨を見ていた。" * 40], steps=1).evaluate(base=False)
    assert result.examples and not any("\ufffd" in each["prompt"] + each["expected"] for each in result.examples)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_saving_in_16_bits_keeps_changes_too_small_for_them(name, dtype):
    model = tiny.model()
    before = model.module.output_weight.detach().to(dtype).float()
    change = before * torch.finfo(dtype).eps / 8
    model.module.output_weight.data = before + change
    saved = TensorFile(model.save("half", dtype=name) / "model.safetensors")["transformer.wte.weight"].float()
    assert float(((saved - before) * change).sum() / change.square().sum()) == pytest.approx(1, abs=0.2)
    assert Path("half/model.safetensors").read_bytes() == (model.save("again", name) / "model.safetensors").read_bytes()


def test_a_score_that_says_right_or_wrong_decides_the_misses(run):
    rows = [["Sort: 1w", "no such label"], ["Sort: 2x", "nor this"]]
    marked = run.evaluate(rows, base=False, score=lambda answer, expected: expected == "nor this")
    assert [each["expected"] for each in marked.misses] == ["no such label"]
    assert marked._repr_html_().count("✓") == 1
    assert len(run.evaluate(rows, base=False, score=lambda answer, expected: 0.5).misses) == 2


def test_slips_of_letter_case_and_empty_cells_are_named(run):
    with pytest.warns(gpt2nb.Notice, match="learned 'a_cat', and 'A_Cat' is another text"):
        run.model.ask("1w", choices=["A_Cat", "a_bird"])
    with pytest.raises(gpt2nb.Error, match="nan at index 1. That is an empty cell"):
        run.model.ask(["1w", float("nan")])
    data = [[f"row {index}", ["yes", "Yes", "no"][index % 3]] for index in range(12)]
    with pytest.warns(gpt2nb.Notice, match="'Yes' and 'yes' are learned as two labels"):
        small = tiny.finetune(data=data, steps=1)
    assert "not calibrated" in repr(small.evaluate(base=False))
    with pytest.raises(gpt2nb.Error, match=f"(?s)had no `out`.*{small.out.name}"):
        gpt2nb.open_run("labels")
