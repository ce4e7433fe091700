"""The job of `finetune`: how a language model is built for training, stored and sampled."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from torch import Tensor

from ..batching.batches import Examples
from ..batching.replay import WithReplay, replayed_length
from ..batching.rows import Rows
from ..batching.turn_format import ChatHistory
from ..errors import Error
from ..files import Content, Name
from ..generation.asker import Asker
from ..generation.chat import Conversation, answer
from ..generation.cpu_kernels import decoding
from ..generation.decode import Prompt, joined, write
from ..generation.own_text import EXCHANGE_TOKENS, chat_format
from ..generation.sampling import Sampling
from ..model.base import CausalModel
from ..model.config import Config
from ..model.folder import frozen_files, model_files
from ..model.frozen import Frozen, quantize, widen
from ..model.grow import grow_into
from ..model.hub import HubModel, fetch
from ..model.lora import merge_lora, write_new_rows
from ..model.meta import shapes_of
from ..model.placing import hold_in_fp16, leave_tables_on_host
from ..model.reading import load_module
from ..runs import weights
from ..runs.checkpoints import Checkpoint
from ..runs.disks import Sizes
from ..runs.folder import RunFolder
from ..runs.module_state import trainable
from ..runs.named_base import named_base_files
from ..runtime.placement import copy_on_cpu
from ..runtime.worker import Worker
from ..settings import Resolved
from ..tokenizer import Tokenizer
from .job import Adaptation, Architecture, Job, ModelInTraining, Sample, ready_to_train
from .objectives import MakeObjective, next_token_objective
from .optimizers import OPTIMIZERS

StartingWeights = Name | HubModel | CausalModel

_MOST_REPLAYED_ROWS = 128  # after which they come round again
_MOST_REPLAYED_TOKENS = 2**15
SAMPLE_TOKENS = 40
_FLOAT_BYTES = 4


@dataclass(frozen=True, kw_only=True, eq=False)
class TextJob(Job):
    call = "finetune"

    training: Rows
    validation: Rows | None = None
    config: Config
    tokenizer: Tokenizer
    start: StartingWeights | None
    """The pretrained model. None means that the weights come from the run's folder."""
    published: HubModel | None = None
    """The commit on the Hub that `start` is read from. A LoRA run names that, and keeps no copy of it."""
    objective: MakeObjective = next_token_objective
    chats: bool = False
    """Whether the data is dialogues, so that a sample is a reply."""
    start_adapter: Mapping[str, Tensor] | None = None
    """The adapter of an earlier stage, which this run trains further."""
    taught: Sequence[ChatHistory] = ()
    """Prompts of an earlier stage, whose answers it replays."""

    @property
    def architecture(self) -> Architecture:
        width = max(rows.width for rows in (self.training, self.validation) if rows)
        if self.settings.replay and self.replays_exchanges:
            width = max(width, min(EXCHANGE_TOKENS, self.settings.context))
        return Architecture(self.config, self.adaptation.held(self.config), width)

    @cached_property
    def replays_exchanges(self) -> bool:
        return bool(self.taught) or (self.tokenizer is not None and chat_format(self.tokenizer) is not None)

    @property
    def has_base(self) -> bool:
        return bool(self.settings.lora)

    def checkpoint_sizes(self) -> Sizes:
        sizes = text_sizes(self.architecture.held, self.settings)
        return replace(sizes, is_named=bool(self.settings.lora and self.published))

    def batch_of(self, rows: list[int], step: int) -> tuple[Examples, list[int]]:
        if not self.replayed:
            return self.training, rows
        return self._with_replay, rows + self._with_replay.replayed_rows(step, self.settings.replayed_rows)

    def replayed_length(self) -> int:
        """Return how many tokens the starting model writes for each row that is replayed."""
        settings = self.settings
        length = replayed_length(self.training, settings.replay, settings.replayed_rows, settings.batch_size)
        return max(length, EXCHANGE_TOKENS // 2) if self.replays_exchanges else length  # a few words would be no answer

    def replayed_count(self) -> int:
        """Return how many rows the starting model writes."""
        a_step = self.settings.replayed_rows
        needed = self.settings.steps * a_step or _MOST_REPLAYED_ROWS
        return min(needed, _MOST_REPLAYED_ROWS, max(_MOST_REPLAYED_TOKENS // self.replayed_length(), a_step))

    def replayed_width(self) -> int:
        """Return about how long such a row is. In an exchange, the answer follows a template and a question."""
        before = EXCHANGE_TOKENS // 2 if self.replays_exchanges else 0
        return min(before + self.replayed_length(), self.architecture.width)

    @cached_property
    def _with_replay(self) -> WithReplay:
        assert self.replayed
        return WithReplay(self.training, self.replayed)

    def for_workers(self, needs_start: bool) -> "TextJob":
        job = super().for_workers(needs_start)
        if not needs_start:
            return replace(job, start=None)
        if self.start is None:
            raise Error("This run needs the model that it began from, which is gone. Put that back, or start afresh.")
        if isinstance(self.start, CausalModel):
            return job
        return replace(job, start=fetch(self.start).resolve())

    def build(self, worker: Worker, checkpoint: Checkpoint | None) -> ModelInTraining:
        start = self.start
        if start is None and checkpoint:
            start = weights.model_folder(checkpoint)
        module = self._load(start, copy=worker.in_caller, worker=worker)

        frozen = self.frozen
        if self.settings.lora and checkpoint:  # a run keeps the adapters that it began with
            frozen -= weights.adapted_weights(checkpoint)
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name not in frozen and parameter.is_floating_point())

        objective = ready_to_train(worker, module, Adaptation(self.settings, frozen), self.objective)
        stored_start = self._stored_start(checkpoint)
        kept = self._kept_start(worker, module, stored_start, is_resumed=checkpoint is not None)
        if self.settings.lora and checkpoint:
            weights.restore_adapter(checkpoint, module)
        return ModelInTraining(
            objective,
            files=partial(self._checkpoint_files, module),
            base_files=partial(self._base_files, module, stored_start if self.settings.lora else kept),
            sample=partial(self._sample, worker, module),
            start=kept,
        )

    def _stored_start(self, checkpoint: Checkpoint | None) -> Mapping[str, Tensor]:
        """Return the first values of the weights that learn, where they do not follow from the base and the seed."""
        if checkpoint is None:
            return self.start_adapter or {}
        is_needed = self.keeps_start and not self.settings.lora
        return weights.read_start(RunFolder(checkpoint.run).base, is_needed) if is_needed or self.settings.lora else {}

    def _kept_start(
        self, worker: Worker, module: CausalModel, stored: Mapping[str, Tensor], is_resumed: bool
    ) -> dict[str, Tensor]:
        """Give the adapter its first values. If the job keeps those of the weights that learn, return a copy."""
        learning = trainable(module)
        if not self.settings.lora and is_resumed:
            return worker.move(dict(stored))
        for name in stored.keys() & learning.keys():
            learning[name].detach().copy_(stored[name])
        if not self.keeps_start:
            return {}
        # By way of the host, since TorchTPU's clone shares a buffer that the first update takes away.
        return {name: worker.move(each.detach().to("cpu", copy=True)) for name, each in learning.items()}

    def _base_files(self, module: CausalModel, start: Mapping[str, Tensor]) -> dict[str, Content]:
        files = weights.start_files(start)
        if self.settings.lora and self.published:
            return files | named_base_files(module, self.tokenizer, self.published)
        return files | frozen_files(module, self.tokenizer) if self.settings.lora else files

    def starting_model(self, worker: Worker) -> CausalModel:
        """Load the model that the run begins from onto the worker's device, as training holds it."""
        module = self._load(self.start, copy=worker.in_caller, worker=worker)
        if self.start_adapter:
            merge_lora(module, self.start_adapter)
        return worker.move(module).eval()

    def base_files(self) -> dict[str, Content]:
        start = self.for_workers(needs_start=True).start
        return self._base_files(self._load(start, copy=True), self.start_adapter or {})

    def _load(self, start: StartingWeights | None, copy: bool, worker: Worker | None = None) -> CausalModel:
        """Load the model, with any tokens and head that the job adds. `copy` spares the user's own model.

        Under LoRA the frozen layers go to the worker's device as they are read, so that the host never holds them all.
        """
        assert start is not None and not isinstance(start, HubModel), "for_workers has fetched it"
        held = self.architecture.held
        if isinstance(start, CausalModel):
            module = _copy_to_train(start) if copy else start
            if not module.config.is_low_precision or not held.is_low_precision:
                widen(module)
            quantize(module, held.quantize)
        elif held.is_low_precision:
            place = worker.move if worker else None
            gpu = worker.device if worker and worker.device.type == "cuda" else None
            module = load_module(Path(start), wide=False, quantize=held.quantize, place=place, rounding_on=gpu)
        else:
            module = load_module(Path(start))
        grow_into(module, self.config, self.settings.seed)
        return self.made_for_the_device(module)

    def made_for_the_device(self, module: CausalModel) -> CausalModel:
        """Hold the model as the device uses it best, and return it."""
        if self.backend.runtime.kind == "cuda":
            module.fuse_norms()
        if self.leaves_tables_on_host:
            leave_tables_on_host(module)
        if self.settings.lora and self.settings.precision == "fp16":
            hold_in_fp16(module)
        return module

    def _checkpoint_files(self, module: CausalModel) -> AbstractContextManager[dict[str, Content]]:
        if self.settings.lora:
            return nullcontext(weights.adapter_files(module))
        write_new_rows(module)
        return nullcontext(model_files(module, self.tokenizer))

    def _sample(self, worker: Worker, module: CausalModel) -> Sample | None:
        """Continue or answer the job's prompt, to show how the model is coming along."""
        if self.settings.prompt is False:
            return None
        prompt = self.settings.prompt if isinstance(self.settings.prompt, str) else ""
        options = {"max_new_tokens": SAMPLE_TOKENS, "seed": self.settings.seed}
        sync = worker.sync if worker.compiles else None
        write_new_rows(module.eval())
        with decoding(module, rows=1, tokens=SAMPLE_TOKENS, spare=0) as writer:  # with no room for a copy
            if self.chats:
                asker = Asker.of(module.config, self.tokenizer, options)
                reply = answer(writer, asker, Conversation(), prompt, sync=sync)
                return Sample(prompt + "\n", "".join(reply))
            pieces = write(writer, self.tokenizer, [Prompt.of(prompt, self.tokenizer)], Sampling.of(options), sync=sync)
            return Sample(prompt, joined(pieces, 1)[0])


def _copy_to_train(module: CausalModel) -> CausalModel:
    """Copy a model, but for the weights of its frozen layers, which training never writes."""
    return copy_on_cpu(module, shared=[each.weight for each in module.modules() if isinstance(each, Frozen)])


def text_sizes(config: Config, settings: Resolved) -> Sizes:
    """Return the bytes of a language model's weights, of those that a checkpoint has, and of the optimizer's state."""
    shapes = shapes_of(config)
    trained = shapes.weights
    held = shapes.bytes_held
    if settings.freeze:
        trained = list((Counter(trained) - Counter(shapes.embeddings)).elements())
    if rank := settings.lora:
        adapters = [shape for outputs, inputs in shapes.matrices for shape in ((inputs, rank), (rank, outputs))]
        held += _FLOAT_BYTES * sum(map(math.prod, adapters))
        trained = [*adapters, *(shapes.weights[-2:] if config.head == "double" else [])]
    state = sum(map(OPTIMIZERS[settings.optimizer].state_size, trained))
    stored = trained if settings.lora else shapes.weights  # only LoRA keeps its frozen weights apart
    return Sizes(held, _FLOAT_BYTES * sum(map(math.prod, stored)), _FLOAT_BYTES * state)
