"""distilgpt2 with double heads on coffee orders: held-out hits@1 among 4, reply perplexity, and speed.

The peer is transformers' GPT2DoubleHeadsModel after the transfer-learning-conv-ai recipe: one padded row for each
candidate of each reply, with dropout off, no cache, the fused GELU and fused AdamW. The two alternate for speed.
"""

import math
import random
import time
from statistics import median

import torch
from common import arguments, corpus, introduce, quiet_run, spread, verdict
from peers import TUNED
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2DoubleHeadsModel

import gpt2nb
from gpt2nb.batching.distractors import Distractors
from gpt2nb.batching.turn_format import ChatHistory, Reply, TurnFormat


def peer_rate(dialogues: list, seed: int, steps: int = 4, replies: int = 4) -> float:
    """Labelled tokens a second."""
    model = GPT2DoubleHeadsModel.from_pretrained("distilgpt2", use_cache=False, summary_first_dropout=0.0, **TUNED)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
    turns, wrong = TurnFormat(gpt2nb.load("distilgpt2").tokenizer), Distractors(dialogues, 3, seed)
    chosen = random.Random(seed).sample(
        [(each, index) for each in dialogues for index in each.replies], steps * replies
    )
    labelled, seconds = [], []
    for step in range(steps):
        rows, labels = [], []
        for dialogue, index in chosen[step * replies : (step + 1) * replies]:
            before = ChatHistory.of(dialogue.persona, dialogue.turns[:index])
            history = turns.flatten(turns.fitted(before, 192))[0]
            for place, text in enumerate([dialogue.turns[index], *wrong.draw(dialogue, index)]):
                reply = turns.reply(before, Reply({"role": "assistant", "content": text})).ids
                rows.append(torch.tensor(history + reply))
                labels.append(torch.tensor([-100] * len(history) + ([-100] * len(reply) if place else reply)))
        ids, targets = (pad_sequence(x, True, fill).view(replies, 4, -1) for x, fill in ((rows, 0), (labels, -100)))
        ends = torch.tensor([len(each) - 1 for each in rows]).view(replies, 4)
        began = time.perf_counter()
        output = model(ids, labels=targets, mc_token_ids=ends, mc_labels=torch.zeros(replies, dtype=torch.long))
        (output.loss + output.mc_loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
        labelled.append(int((targets >= 0).sum()))
    return sum(labelled[1:]) / sum(seconds[1:])


if __name__ == "__main__":
    options = arguments(__doc__, dialogues=corpus("coffee_orders.jsonl"), steps=240, choice_weight=3.0, rounds=3)
    introduce("transformers")
    data, began = gpt2nb.read_dialogues(options.dialogues), time.monotonic()
    if options.steps:
        length = {"steps": options.steps, "eval_every": options.steps}
        run = quiet_run("distilgpt2", data, head="double", batch_size=4, choice_weight=options.choice_weight, **length)
        first, last = (each for each in run.history if each["kind"] == "validation")
        minutes, hits, perplexity = (time.monotonic() - began) / 60, last["hits_at_1"], math.exp(last["reply_loss"])
        print(f"{options.steps} steps in {minutes:.1f} minutes; within 20: {verdict(minutes < 20)}")
        print(f"hits@1 from {first['hits_at_1']:.3f} to {hits:.3f}; 0.55 {verdict(hits >= 0.55)}")
        print(f"perplexity from {math.exp(first['reply_loss']):.1f} to {perplexity:.2f}; 6 {verdict(perplexity < 6)}")
        print(f"on {last['tokens']:,} held-out reply tokens", flush=True)
    pairs = []
    for seed in range(options.rounds):
        ours = quiet_run("distilgpt2", data, head="double", steps=8, batch_size=4, validation=0, seed=seed)
        pairs.append((peer_rate(list(data), seed), ours.tokens_per_second))
    if ratios := [mine / theirs for theirs, mine in pairs]:
        print("labelled tokens a second: transformers {:.0f}, gpt2nb {:.0f}".format(*map(median, zip(*pairs))))
        print(f"median ratio {median(ratios):.2f}x ({spread(ratios)}); 2x {verdict(median(ratios) >= 2)}")
