"""A model's sizes and options, and their form in a Hugging Face `config.json`."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from ..errors import Error
from ..files import MALFORMED, damaged
from ..settings import QUANTIZATIONS
from ..tokenizer import Tokenizer

FORMAT = 1
"""The version of what gpt2nb keeps under its own key in `config.json`."""

_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
LARGEST = {"n_layer": 1024, "n_embd": 2**16, "n_head": 2**16, "n_positions": 2**24, "vocab_size": 2**24}
"""The limit of each size. Beyond it, a config is taken to be damaged."""
_LARGEST_INNER = 2**20
_SCALINGS = ("scale_attn_weights", "scale_attn_by_inverse_layer_idx")
_TRANSFORMERS_FIELDS = (*LARGEST, "n_inner", "layer_norm_epsilon", "activation_function", *_SCALINGS)
_FLAGS = ("untrained", "single_turn", "thinking", "answers_at_once")
_TEXTS = ("persona", "tools", "instruction")
_NUMBERS = ("longest_reply", "label_temperature")
_HOW_IT_WAS_TRAINED = (*_FLAGS, *_TEXTS, "labels", *_NUMBERS, "new_tokens", "from_fp16")

C = TypeVar("C", bound="Config")


@dataclass(frozen=True)
class Config:
    """A model's sizes and options. The fields before `head` have transformers' names and defaults."""

    n_layer: int = 12
    n_embd: int = 768
    n_head: int = 12
    n_positions: int = 1024
    vocab_size: int = 50257
    n_inner: int | None = None
    layer_norm_epsilon: float = 1e-5
    activation_function: str = "gelu_new"
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    head: str = "lm"
    """"lm", or "double" with the reply-ranking head."""
    speakers: tuple[str, ...] = ()
    """What the user's and the bot's turns start with. Empty in DialoGPT's format."""
    segments: tuple[int, ...] = ()
    """The ids whose embeddings mark the persona, the user and the bot, if the model was trained with them."""
    untrained: bool = False
    """Whether `new` made it and nothing has trained it yet. `finetune` then has other defaults."""
    new_tokens: tuple[int, ...] = ()
    """The start and end of the range of ids whose embeddings are untrained, such as added ones. LoRA trains them."""
    single_turn: bool = False
    """Whether it knows only single exchanges. This field and the next eight say how it is asked."""
    thinking: bool = False
    """Whether it was tuned on replies with reasoning."""
    answers_at_once: bool = False
    """Whether it was tuned on replies without reasoning."""
    longest_reply: int = 0
    """The tokens in the longest reply that it learned."""
    persona: str = ""
    """The system prompt that all its dialogues shared."""
    tools: str = ""
    """The tools that all its dialogues shared, as JSON."""
    labels: tuple[str, ...] = ()
    """The replies that it chooses among, if it is a classifier."""
    label_temperature: float = 0.0
    """What the labels' log-probabilities are divided by, so that it is as sure as it is right. 0 if it is unknown."""
    instruction: str = ""
    """The template from which its questions were made, if there was one."""
    from_fp16: bool = False
    """Whether it was published in fp16. Such a model can rely on the three bits that bf16 lacks, as Pythia does."""
    dtype: str = "float32"
    """The type in which its matrices and embeddings are held, in a file or in memory."""
    quantize: str = ""
    """"int8" or "nf4" if the matrices of its blocks are quantised."""
    left_exact: tuple[str, ...] | None = None
    """If bitsandbytes quantised it, the layers that its config says were left out."""

    @property
    def is_low_precision(self) -> bool:
        """Whether its weights are held in fewer than 32 bits, in which they cannot learn."""
        return self.dtype != "float32" or bool(self.quantize)

    def wide(self: C) -> C:
        """Return the config of the same model with every weight in fp32."""
        return replace(self, dtype="float32", quantize="", left_exact=None)

    @property
    def computation(self) -> list[tuple[str, object]]:
        """The fields that identify the model in a stored run. Defaults are left out, so that a field can be added."""
        defaults = asdict(Config(**{name: getattr(self, name) for name in (*_HOW_IT_WAS_TRAINED, "dtype")}))
        return sorted((name, value) for name, value in asdict(self).items() if value != defaults.get(name))

    @property
    def inner(self) -> int:
        return self.n_inner or 4 * self.n_embd

    @property
    def kind(self) -> str:
        return "gpt2"

    @property
    def takes_masks(self) -> bool:
        """Whether attention is all that mixes its tokens, so that a mask can keep parts of a row apart."""
        return True

    @property
    def modules(self) -> list[str]:
        """The modules of other libraries that its model needs."""
        return []

    @property
    def block_kinds(self) -> tuple[int, ...]:
        """For each block, the number of the first one that is built like it."""
        return (0,) * self.n_layer

    @property
    def has_experts(self) -> bool:
        return False

    @property
    def scans(self) -> bool:
        """Whether some blocks mix tokens by a convolution or a recurrence."""
        return False

    @property
    def suits_any_length(self) -> bool:
        """Whether a block runs the same operators for rows of any length."""
        return True

    def with_head(self: C, head: str) -> C:
        """Return the config with that head, if its architecture can have it."""
        if head != "lm" and self.kind != "gpt2":
            raise Error(f"head={head!r} is for GPT-2, and this is a {self.kind!r} model. Leave `head` out.")
        return replace(self, head=head)

    def with_new_tokens(self, ids: range) -> "Config":
        """Return a config whose vocabulary and `new_tokens` include `ids`."""
        if not ids:
            return self
        edges = (ids.start, ids.stop, *self.new_tokens)
        return replace(self, vocab_size=max(self.vocab_size, ids.stop), new_tokens=(min(edges), max(edges)))

    @classmethod
    def from_json(cls, stored: dict[str, Any], path: Path) -> "Config":
        theirs = {key: stored[key] for key in _TRANSFORMERS_FIELDS if key in stored}
        config = cls(**theirs, **own_fields(stored, path), **held_fields(stored))
        if stored.get("add_cross_attention") or config.activation_function not in (*_TANH_GELUS, "gelu"):
            raise Error(
                f"{path} asks for cross-attention or an activation other than GELU, which gpt2nb's GPT-2 lacks. "
                "For any other module, use gpt2nb.train."
            )
        return config.checked(path)

    def checked(self: C, path: Path) -> C:
        """Return this config, or raise an error if the file at `path` gave it an impossible value."""
        if problem := self._problem():
            raise damaged(path, problem)
        return self

    def _problem(self) -> str | None:
        limits = LARGEST if self.n_inner is None else LARGEST | {"n_inner": _LARGEST_INNER}
        for key, most in limits.items():
            value = getattr(self, key)
            if not _is_within(value, 1, most):
                return f"{key} must be a whole number from 1 to {most:,}, not {value!r:.40}"
        if self.kind == "gpt2" and self.n_embd % self.n_head:
            return "n_embd must be a multiple of n_head"
        if type(self.layer_norm_epsilon) not in (int, float) or not 0 <= self.layer_norm_epsilon < 1:
            return "layer_norm_epsilon must be a small number"
        if not all(isinstance(getattr(self, name), int) for name in _SCALINGS):
            return "the scale_attn options must be true or false"
        if len(self.speakers) not in (0, 2) or not all(isinstance(each, str) for each in self.speakers):
            return "speakers must be two strings"
        if not all(isinstance(each, str) for each in (*self.labels, *(getattr(self, name) for name in _TEXTS))):
            return f"each label, and {', '.join(_TEXTS)}, must be strings"
        if not _is_within(self.longest_reply, 0, 2**31):
            return "longest_reply must be a number of tokens"
        if type(self.label_temperature) not in (int, float) or not 0 <= self.label_temperature < 1e3:
            return "label_temperature must be a number, 0 or more"
        last_id = self.vocab_size - 1
        if len(self.segments) not in (0, 3) or not all(_is_within(each, 0, last_id) for each in self.segments):
            return "segments must be three token ids"
        if len(self.new_tokens) not in (0, 2) or not all(_is_within(each, 0, last_id + 1) for each in self.new_tokens):
            return "new_tokens must be a range of token ids"
        return None

    def to_json(self, tokenizer: Tokenizer) -> dict[str, object]:
        return {
            "model_type": "gpt2",
            "architectures": ["GPT2DoubleHeadsModel" if self.head == "double" else "GPT2LMHeadModel"],
            **{key: getattr(self, key) for key in _TRANSFORMERS_FIELDS},
            "n_ctx": self.n_positions,  # the name that llama.cpp's converter reads
            "bos_token_id": tokenizer.start_id,
            "eos_token_id": tokenizer.eos_id,
            "pad_token_id": tokenizer.pad_id,
            "tie_word_embeddings": True,
            "gpt2nb": self.own_json(),
        }

    def own_json(self) -> dict[str, object]:
        """Return the fields that gpt2nb keeps under its own key."""
        rare = {name: getattr(self, name) for name in _HOW_IT_WAS_TRAINED if getattr(self, name)}
        return {"format": FORMAT, "speakers": self.speakers, "segments": self.segments, **rare}


def _is_within(value: object, least: int, most: int) -> bool:
    return type(value) is int and least <= value <= most


def read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_text("utf-8-sig"))}
    except (OSError, *MALFORMED) as error:
        raise Error(f"{path} is missing or damaged: {error}. Copy or download it again.") from error


def kind_of(stored: dict[str, Any]) -> object:
    """Return the `model_type` of a stored config. DialoGPT's first configs name none."""
    return stored.get("model_type", "gpt2" if "n_embd" in stored else "unnamed")


def own_fields(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """Read the fields of a `Config` that gpt2nb keeps under its own key."""
    try:
        ours = stored.get("gpt2nb", {})
        if ours.get("format", FORMAT) > FORMAT:
            raise Error(f"{path} was written by a newer gpt2nb. Upgrade gpt2nb to open it.")
        lists = {name: tuple(ours.get(name, ())) for name in ("speakers", "segments", "new_tokens", "labels")}
        others = {name: ours.get(name, "") for name in _TEXTS} | {name: ours.get(name, 0) for name in _NUMBERS}
        json.loads(others["tools"] or "[]")
    except MALFORMED as error:
        raise damaged(path, error) from error
    return lists | others | {name: ours.get(name) is True for name in _FLAGS}


def held_fields(stored: dict[str, Any]) -> dict[str, Any]:
    """Read how a stored model's weights are held. gpt2nb itself quantises only the frozen model in a run's folder."""
    dtype = stored.get("dtype") or stored.get("torch_dtype")
    quantize = stored.get("gpt2nb", {}).get("quantize")
    left_exact = stored.get("gpt2nb", {}).get("left_exact")
    if theirs := stored.get("quantization_config"):  # which is bitsandbytes' NF4, as any other was refused
        quantize = "nf4"
        left_exact = theirs.get("llm_int8_skip_modules") or ()
    return {
        "from_fp16": dtype == "float16" or stored.get("gpt2nb", {}).get("from_fp16") is True,
        "dtype": dtype if dtype in ("bfloat16", "float16") else "float32",
        "quantize": quantize if quantize in QUANTIZATIONS else "",
        "left_exact": None if left_exact is None else tuple(left_exact),
    }


_MEDIUM = Config(n_layer=24, n_embd=1024, n_head=16)
_LARGE = Config(n_layer=36, n_embd=1280, n_head=20)

PUBLISHED = {
    "distilgpt2": Config(n_layer=6),
    "gpt2": Config(),
    "gpt2-medium": _MEDIUM,
    "gpt2-large": _LARGE,
    "gpt2-xl": Config(n_layer=48, n_embd=1600, n_head=25),
    "microsoft/DialoGPT-small": Config(),
    "microsoft/DialoGPT-medium": _MEDIUM,
    "microsoft/DialoGPT-large": _LARGE,
}
"""The sizes of the published models, so that planning for them needs no network."""
