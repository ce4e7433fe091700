"""Learning from a reward, as GRPO does (Shao et al., 2024).

For each prompt the model writes a group of replies. Those that score above the group's mean are made likelier, and the
others less likely.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from operator import attrgetter
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..batching.batches import PADDING, Examples
from ..batching.groups import Group, GroupBatch, Groups
from ..data.turns import Dialogue
from ..errors import Error
from ..events import REWARD
from ..generation.asker import Asker
from ..generation.decode import Prompt
from ..generation.drawing import by_chance, draw
from ..generation.kv_cache import bytes_a_token
from ..generation.rewards import Scorer, score_of
from ..model.lora import write_new_rows
from ..runs.checkpoints import Checkpoint
from ..runtime.worker import Worker
from ..tokenizer import CUT, IGNORED
from .job import ModelInTraining, Sample
from .objectives import Measure, NextToken, Objective
from .text_job import TextJob

_LEAST_SPREAD = 1e-4  # of a group's rewards, to divide by
_MOST_AT_ONCE = 64  # replies
_CACHE_COPIES = 3  # a cache is copied as rows leave it, and attention repeats its heads
_LOGIT_BYTES = 16  # for each token of the vocabulary, over the copies that sampling makes
_REPLIES_TO_VALIDATE = 48  # at least, if a group's worth for each prompt makes so many
_STEPS_SHOWN = 3  # whose best and worst replies are the sample
_STEPS_TO_VARY = 3


class Task(NamedTuple):
    prompt: Prompt
    question: str
    expected: str | None


@dataclass
class Tasks:
    """Prompts as examples. They make no batch until the model has answered them."""

    tasks: Sequence[Task]
    width: int
    """The most tokens that a prompt and its group of replies can have."""
    needed: int
    longest_reply: int
    lost: Counter[str] = field(default_factory=Counter)
    """These three are as in `Rows`."""
    lengths: np.ndarray | None = None

    @classmethod
    def of(cls, dialogues: Sequence[Dialogue], asker: Asker, samples: int, shares_prompts: bool) -> "Tasks":
        """Make a task of each reply that the dialogues have or leave open."""
        exchanges = list(asker.exchanges(dialogues))
        tasks = []
        for prompt, (_, dialogue, index) in zip(asker.prompts([history for history, *_ in exchanges]), exchanges):
            tasks.append(Task(prompt, dialogue.turns[index - 1], asker.expected(dialogue.turns[index])))
        longest = max((len(each.prompt.ids) for each in tasks), default=0)
        room = asker.sampling.max_new_tokens
        width = longest * (1 if shares_prompts else samples) + samples * room
        return cls(tasks, width, needed=longest + room, longest_reply=room)

    def __len__(self) -> int:
        return len(self.tasks)

    def batch(self, rows: Sequence[int], among: Sequence[int], fixed: bool) -> None:
        raise NotImplementedError("RewardLoss.examples_for gives the groups")

    @property
    def token_ids(self) -> np.ndarray:
        return np.array([token for each in self.tasks for token in each.prompt.ids])

    def first_row(self) -> list[tuple[list[int], bool]]:
        return [(self.tasks[0].prompt.ids, False)]


class Attempt(NamedTuple):
    reward: float
    question: str
    answer: str
    is_unfinished: bool
    """Whether it was cut off within its reasoning."""


@dataclass
class _Answered:
    """The groups of one worker's tasks, by the rows that those have among all tasks."""

    groups: Groups
    rows: list[int]
    lengths: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, rows: Sequence[int], among: Sequence[int], fixed: bool) -> GroupBatch | None:
        places = [PADDING if row == PADDING else self.rows.index(row) for row in rows]
        return self.groups.batch(places, range(len(self.rows)), fixed) if self.rows else None


class RewardLoss(Objective):
    """The policy gradient of each token, plus `beta` times an estimate of its KL divergence from the starting model.

    A validation's loss is minus the mean reward.
    """

    same_on_all_ranks = False

    def __init__(self, worker: Worker, model: NextToken, job: "RewardJob", start: Mapping[str, Tensor]) -> None:
        self.module = model.module
        self._worker = worker
        self._model = model
        self._job = job
        self._start = start
        self._cache_bytes = _CACHE_COPIES * bytes_a_token(model.module)
        self._recent: deque[list[Attempt]] = deque(maxlen=_STEPS_SHOWN)
        self._steps_without_variation = 0

    def __call__(self, batch: GroupBatch, scale: float) -> Measure:
        rewards = batch.values
        if not torch.is_grad_enabled():
            total = (rewards.mean(1) * batch.present).sum()
            return Measure(-total, batch.present.sum(), {"reward": total})
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + _LEAST_SPREAD)
        by_token = F.pad(advantages.flatten(), (0, 1))[batch.replies]
        beta = self._job.settings.beta
        if beta:
            with torch.no_grad(), _with_weights(self.module, self._start):
                reference = self._model.log_probs(batch)
        log_probs = self._model.log_probs(batch)
        losses = -by_token * (log_probs - log_probs.detach()).exp()  # a ratio of 1, with the log-probability's gradient
        if beta:
            drift = reference - log_probs
            losses = losses + beta * (drift.exp() - drift - 1)
        return Measure(losses.sum(), (batch.text.targets != IGNORED).sum().float())

    def report(self, sums: Mapping[str, float]) -> dict[str, object]:
        return {"metrics": {REWARD: sums["reward"] / sums["count"]}}

    # Writing and scoring replies

    def examples_for(self, examples: Examples, rows: Sequence[int], step: int | None) -> Examples:
        assert isinstance(examples, Tasks)
        job = self._job
        count = job.settings.samples
        if step is None:
            count = min(count, math.ceil(_REPLIES_TO_VALIDATE / len(examples)))
        tasks = [examples.tasks[row] for row in rows]
        # What a reply draws follows from the step and its place alone. Every validation draws alike.
        seeds = [
            (job.settings.seed, -1 if step is None else step, row, index) for row in rows for index in range(count)
        ]
        replies = self._replies([task.prompt for task in tasks for _ in range(count)], seeds)

        groups = []
        attempts = []
        for number, task in enumerate(tasks):
            own = replies[number * count : (number + 1) * count]
            attempts.append([self._scored(task, reply) for reply in own])
            groups.append(Group(task.prompt.ids, task.prompt.segments, own, [each.reward for each in attempts[-1]]))
        if step is not None:
            self._note([group for share in self._worker.gather(attempts) for group in share], step)
        return _Answered(Groups(groups, job.config.takes_masks, job.asker.segment or 0), list(rows))

    def _replies(self, prompts: list[Prompt], seeds: Sequence[tuple[int, ...]]) -> list[list[int]]:
        """Sample a reply to each prompt, as many at once as there is room for."""
        job = self._job
        module = self._model.module.eval()
        write_new_rows(module)
        room = job.settings.max_new_tokens
        sync = self._worker.sync if self._worker.compiles else None
        tokens = max((len(each.ids) for each in prompts), default=0) + room
        spare = max(0, job.memory.limit - job.memory.peak) + job.memory.passing
        at_once = int(
            np.clip(spare // (tokens * self._cache_bytes + _LOGIT_BYTES * len(job.tokenizer)), 1, _MOST_AT_ONCE)
        )
        replies = []
        for first in range(0, len(prompts), at_once):
            part = prompts[first : first + at_once]
            pick = by_chance([torch.Generator().manual_seed(hash(each)) for each in seeds[first : first + at_once]])
            replies += draw(module, job.tokenizer, part, [room] * len(part), job.tokenizer.end_ids, pick, sync)
        return replies

    def _scored(self, task: Task, reply: list[int]) -> Attempt:
        tokenizer = self._job.tokenizer
        written = tokenizer.continuation([token for token in reply if token not in tokenizer.end_ids]).rstrip(CUT)
        answer, stream = self._job.asker.read(task.prompt, written)
        reward = score_of("reward", self._job.reward, answer, task.expected)
        return Attempt(reward, task.question, answer, stream.is_unfinished)

    # What the user is told

    def _note(self, groups: list[list[Attempt]], step: int) -> None:
        self._recent.append([attempt for group in groups for attempt in group])
        varies = any(len({attempt.reward for attempt in group}) > 1 for group in groups)
        if not varies and self._steps_without_variation == step:  # since the run's start
            self._steps_without_variation += 1

    def step_report(self) -> dict[str, Any]:
        report: dict[str, Any] = {"metrics": {REWARD: fmean(each.reward for each in self._recent[-1])}}
        if all(each.is_unfinished for each in self._recent[-1]):
            report["remark"] = (
                "No reply of a step got past its reasoning, so the reward saw no answer. Raise max_new_tokens."
            )
        elif self._steps_without_variation >= min(_STEPS_TO_VARY, self._job.settings.steps or _STEPS_TO_VARY):
            report["remark"] = (
                "So far the reward has been the same for all replies to a prompt, so it teaches nothing. Give partial "
                "credit, ask for the behaviour in the prompts, or first teach it with a few examples."
            )
        return report

    def sample(self) -> Sample | None:
        """Return the best and the worst reply of the latest steps."""
        attempts = [attempt for step in reversed(self._recent) for attempt in step]
        if not attempts or self._job.settings.prompt is False:
            return None
        extremes = {"Best": max(attempts, key=attrgetter("reward")), "Worst": min(attempts, key=attrgetter("reward"))}
        parts = [
            f"{name} of late, with a reward of {each.reward:.3g}: {each.question}\n→ {each.answer}"
            for name, each in extremes.items()
        ]
        return Sample("", "\n\n".join(parts))


@contextmanager
def _with_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Have the module compute with other values of these weights, and without dropout."""
    places = [(module.get_submodule(name.rpartition(".")[0])._parameters, name.rpartition(".")[2]) for name in weights]
    own = [parameters[key] for parameters, key in places]
    was_training = module.training
    try:
        for (parameters, key), weight in zip(places, weights.values()):
            parameters[key] = weight  # type: ignore[assignment]
        module.eval()
        yield
    finally:
        for (parameters, key), parameter in zip(places, own):
            parameters[key] = parameter
        module.train(was_training)


@dataclass(frozen=True, kw_only=True, eq=False)
class RewardJob(TextJob):
    """Keeps the weights that learn as they began. Under LoRA that is an adapter that is off, or an earlier stage's."""

    training: Tasks  # type: ignore[assignment]
    validation: Tasks | None = None  # type: ignore[assignment]
    reward: Scorer
    asker: Asker
    best: str | None = REWARD

    def __post_init__(self) -> None:
        if self.backend.compiles and not self.config.takes_masks:
            raise Error(
                f"reward= has the model write replies, and a {self.config.kind!r} model's cache changes its shape with "
                "each token, which a TPU would compile anew each time. Use a GPU or the CPU, or objective='dpo'."
            )

    @property
    def runs_users_code(self) -> bool:
        return True

    def build(self, worker: Worker, checkpoint: Checkpoint | None) -> ModelInTraining:
        built = super().build(worker, checkpoint)
        assert isinstance(built.objective, NextToken)
        objective = RewardLoss(worker, built.objective, self, built.start)
        return replace(built, objective=objective, sample=objective.sample)
