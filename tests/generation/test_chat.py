import pickle
import statistics
import warnings

import pytest
import tiny
import torch
import torch.nn.functional as F

import gpt2nb
from gpt2nb.batching.distractors import Distractors
from gpt2nb.batching.rows import make_rows
from gpt2nb.batching.turn_format import ChatHistory, Reply, TurnFormat
from gpt2nb.runtime.worker import Worker
from gpt2nb.settings import Settings
from gpt2nb.training.defaults import resolve
from gpt2nb.training.objectives import NextTokenAndChoice

EOS = "<|endoftext|>"


def prompts_seen(model):
    seen = []
    model.module.transformer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].tolist()))
    return seen


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    options = {"head": "double", "steps": 400, "lr": 3e-3, "context": 64, "candidates": 3, "validation": tiny.DIALOGUES}
    return tiny.finetune(tmp_path_factory.mktemp("run"), gpt2nb.read_dialogues(tiny.DIALOGUES), **options)


def test_the_default_format_is_dialogpts():
    model = tiny.model()
    seen = prompts_seen(model)
    model.conversation.turns = ["Hi", "¡Hola!"]
    reply = model.chat("Bye", max_new_tokens=4)
    assert model.tokenizer.decode(seen[0]) == f"Hi{EOS}¡Hola!{EOS}Bye{EOS}"
    assert model.conversation.turns == ["Hi", "¡Hola!", "Bye", reply]
    model.chat("New", reset=True, persona="I sing.", max_new_tokens=4)
    assert f"I sing.{EOS}New{EOS}" in map(model.tokenizer.decode, seen)


def test_old_turns_drop_whole_and_the_reply_keeps_its_budget():
    model = tiny.model()
    seen = prompts_seen(model)
    for turn in range(50):
        model.conversation.turns += [f"q{turn}", f"a{turn}"]
    model.chat("last", persona="me", max_new_tokens=19, temperature=0)
    assert len(seen) == 19
    assert model.tokenizer.decode(seen[0]).split(EOS) == ["me", *model.conversation.turns[-11:-1], ""]


@pytest.mark.parametrize(("replies_only", "learned"), [(True, f"b{EOS}dd{EOS}"), (False, f"b{EOS}c{EOS}dd{EOS}")])
def test_the_loss_covers_replies_and_their_ends(replies_only, learned):
    messages = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, ["a", "b", "c", "dd"])]
    rows = make_rows(gpt2nb.read_dialogues([messages]), 32, None, TurnFormat(tiny.tokenizer()), replies_only)
    batch = rows.batch([0, -1], [0], fixed=True)
    assert tiny.tokenizer().decode(batch.targets[batch.targets >= 0]) == learned


def test_a_long_dialogue_loses_its_oldest_turns_and_no_reply():
    turns = [f"turn {index}" for index in range(30)]
    rows = make_rows(gpt2nb.read_dialogues([turns]), 40, None, TurnFormat(tiny.tokenizer()), True)
    learned = ""
    for row in range(len(rows)):
        batch = rows.batch([row], [row], fixed=False)
        assert batch.ids.shape[1] <= 40
        assert set(tiny.tokenizer().decode(batch.ids[0]).split(EOS)) <= {*turns, ""}
        learned += tiny.tokenizer().decode(batch.targets[batch.targets >= 0])
    assert learned.split(EOS)[:-1] == turns[1:]


def test_candidates_that_share_a_row_give_the_plain_losses_and_gradients():
    messages = [[{"role": ("user", "bot")[i % 2], "content": t} for i, t in enumerate(d)] for d in tiny.DIALOGUES[:7]]
    dialogues = gpt2nb.read_dialogues(messages)
    turns = TurnFormat(tiny.tokenizer(), (), (1, 2, 3))
    lean = tiny.module(head="double")
    plain = tiny.module(head="double")
    rows = make_rows(dialogues, 64, None, turns, True, Distractors(dialogues, 2, seed=0))
    settings = resolve(Settings(loss_chunk=9, choice_weight=0.5), len(rows))
    objective = NextTokenAndChoice(Worker(0, 1, torch.device("cpu")), lean, settings)
    measure = objective(rows.batch(range(len(rows)), range(len(rows)), fixed=False), 1.0)
    measure.loss.backward()
    wrong = Distractors(dialogues, 2, seed=0)
    language = []
    choice = []
    for dialogue in dialogues:
        for index in dialogue.replies:
            scores = []
            for text in [dialogue.turns[index], *wrong.draw(dialogue, index)]:
                history = ChatHistory.of([], dialogue.turns[:index])
                reply = turns.reply(history, Reply({"role": "assistant", "content": text}))
                ids, segments = torch.tensor(turns.flatten([*turns.prompt(history), reply]))
                output = plain(ids[None], token_type_ids=segments[None])
                count = len(reply[0])
                if not scores:
                    language.append(F.cross_entropy(output.logits[0, -count - 1 : -1], ids[-count:], reduction="none"))
                scores.append(output.mc_logits[0])
            choice.append(-torch.stack(scores).log_softmax(0)[0])
    wanted = torch.cat(language).mean() + 0.5 * torch.stack(choice).mean()
    wanted.backward()
    torch.testing.assert_close(measure.loss / measure.count, wanted)
    for mine, theirs in list(zip(lean.parameters(), plain.parameters()))[:-1]:  # the head's bias cancels
        torch.testing.assert_close(mine.grad / measure.count, theirs.grad, atol=1e-5, rtol=1e-4)


def test_distractors_are_the_given_ones_or_others_and_never_the_reply():
    dialogues = gpt2nb.read_dialogues([["a", "Yes."], ["b", "yes"], ["c", "No"], ["d", "Maybe"]])
    assert sorted(Distractors(dialogues, 2, 0).draw(dialogues[0], 1)) == ["Maybe", "No"]
    with pytest.raises(gpt2nb.Error, match="lower `candidates`"):
        Distractors(dialogues, 3, 0).draw(dialogues[0], 1)
    chat = {"personality": ["I row."], "utterances": [{"history": ["hi"], "candidates": ["x", "y", "hello"]}]}
    given = gpt2nb.read_dialogues([chat])
    assert Distractors(given, 2, 0).draw(given[0], 1) == ["x", "y"]


def test_the_ranking_head_learns_and_is_saved(ranker):
    hits = tiny.field(ranker, "hits_at_1", "validation")
    assert hits[-1] > 0.7 > hits[0]
    candidates = ["and cat?", "yes, fox!", "no heron here....."]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scores = ranker.model.rank(["a fox?"], candidates)
    rivals = [ranker.model.rank([f"a {name}?"], [f"yes, {name}!", "and cat?", "no owl here"]) for name in tiny.ANIMALS]
    assert statistics.mean(true - max(wrong) for true, *wrong in rivals) > 1
    for twin in (gpt2nb.load(ranker.model.save("saved")), pickle.loads(pickle.dumps(ranker.model))):
        assert twin.rank(["a fox?"], candidates) == scores


def test_a_score_depends_on_neither_order_nor_padding(ranker):
    scores = ranker.model.rank("a fox?", ["yes", "no", "a much longer reply than the others"])
    assert ranker.model.rank("a fox?", ["no", "yes"]) == scores[1::-1]


def test_chat_can_keep_the_best_of_several(ranker):
    options = {"reset": True, "temperature": 2.0, "max_new_tokens": 10}
    one, best = ([ranker.model.chat("a fox?", best_of=n, seed=seed, **options) for seed in range(6)] for n in (1, 8))
    gains = [b - a for a, b in zip(ranker.model.rank("a fox?", one), ranker.model.rank("a fox?", best))]
    assert min(gains) >= 0 and max(gains) > 0


def test_an_untrained_or_missing_head_warns():
    untrained = tiny.model(head="double")
    untrained.module.multiple_choice_head.summary.bias.data.zero_()
    for model, message in ((untrained, "untrained"), (tiny.model(), "no trained ranking head")):
        with pytest.warns(gpt2nb.Notice, match=message):
            model.rank("hi", ["a", "b"])


def test_a_dialogue_file_is_recognised_and_its_format_is_saved(tmp_path):
    (tmp_path / "chat.txt").write_text("\n\n".join(f"User: {d[0]}\nBot: {d[1]}" for d in tiny.DIALOGUES), "utf-8")
    with pytest.warns(gpt2nb.Notice, match="18 dialogues"):
        run = tiny.finetune(data="chat.txt", speakers=("Q: ", "A: "), prompt=True)
    model = gpt2nb.load(run.model.save("saved"))
    seen = prompts_seen(model)
    model.chat("hi", max_new_tokens=1)
    assert model.tokenizer.decode(seen[0]) == f"Q: hi{EOS}A:"


@pytest.mark.slow
def test_double_heads_match_one_worker_on_two():
    data = gpt2nb.read_dialogues(tiny.DIALOGUES)
    options = {"head": "double", "batch_size": 5, "validation": 0.2}
    one, two = (tiny.finetune(data=data, workers=n, micro_batch=m, **options) for n, m in ((0, 5), (2, 2)))
    tiny.assert_same_run(two, one)
    assert tiny.field(two, "hits_at_1", "validation") == tiny.field(one, "hits_at_1", "validation")


def test_segment_tokens_in_spare_rows_start_near_the_mean():
    start = tiny.model(vocab_size=264)
    start.module.output_weight.data[257:] = 9.0
    run = tiny.finetune(data=tiny.DIALOGUES, start=start, head="double", steps=1, lr=1e-6)
    distances = run.last.module.output_weight[257:260] - start.module.output_weight[:257].mean(0)
    assert 0.01 < distances.std() < 0.03 and distances.abs().max() < 0.1
