"""Other ways of doing the same work in less memory: freezing, fusing, recomputing, and leaner numbers."""

import math
from collections import defaultdict
from collections.abc import Sequence

from .allocations import Allocation, block_of
from .naming import commonest_holder
from .replay import Remedy, Replay, Span
from .variables import ends_without_graphs


def weights_not_updated(replay: Replay) -> Remedy | None:
    """Find weights that get gradients, though every update leaves them out."""
    weights = [each for each in replay.records if each.trained]
    left_out = {each for each in weights if each.moments is None and each.paths}
    if not left_out or not any(each.moments is not None for each in weights):
        return None
    names = {each.owner for each in left_out} - {each.owner for each in weights if each.moments is not None}
    gradients = [each for each in replay.records if each.part == "gradients" and each.owner in names]
    first_updated: dict[object, float] = {}  # when each graph first meets a weight that is updated
    for record in replay.records:
        if record.weight and record.weight.moments is not None:
            first_updated.setdefault((record.graph, record.step), record.born)
    trained = [each for each in replay.records if each.is_activation and replay.is_trained(each)]
    upstream = [each for each in trained if each.last_used < first_updated.get((each.graph, each.step), math.inf)]
    users = [each for each in trained if each.weight in left_out]
    if not users or any(each.last_used for each in gradients):  # the code itself reads them
        return None
    name = commonest_holder(path for each in left_out for path in each.paths)
    text = (
        f"No optimizer has {len(left_out):,} of the weights in `{name}`, yet autograd keeps what their gradients need. "
        "If they are to stay as they are, call `requires_grad_(False)` on each weight that is in no optimizer."
    )
    ends = ends_without_graphs(replay, upstream)
    return Remedy("freeze", users[0].origin, text, scales=dict.fromkeys(gradients, 0), ends=ends)


def attention_matrix(replay: Replay) -> Remedy | None:
    """Find a softmax over a square of scores, which a fused kernel never holds."""
    squares = [each for each in replay.records if len(each.shape) > 2 and each.shape[-1] == each.shape[-2]]
    softmaxes = [each for each in squares if each.operation == "softmax"]
    if not softmaxes:
        return None
    largest = max(softmaxes, key=lambda each: each.bytes)
    scores = [each for each in squares if each.born and math.prod(each.shape) == math.prod(largest.shape)]
    scores = [each for each in scores if each.shape[-1] == largest.shape[-1]]
    if not any(each.operation in ("bmm", "baddbmm") for each in scores):
        return None
    text = (
        f"Attention is written out here, as {largest.shape[-1]:,} × {largest.shape[-1]:,} scores for each head. "
        "`F.scaled_dot_product_attention(q, k, v)` computes the same without them, on a CPU only without dropout. "
        'Library modules use it with `need_weights=False`, or `attn_implementation="sdpa"`.'
    )
    return Remedy("attention", largest.place, text, scales=dict.fromkeys(scores, 0))


def deep_stack(replay: Replay) -> Remedy | None:
    """Find activations that only one numbered block uses, which recomputing that block would not keep."""
    by_block: dict[object, list[Span]] = defaultdict(list)
    for span in replay.spans:
        record = span.record
        if record and record.is_activation and replay.is_trained(record) and _stays_in_its_block(record):
            by_block[block_of(record.owner), record.call].append(span)
    inner = [span.record for spans in by_block.values() for span in spans if span.record]
    if not replay.bytes_at_peak(inner):
        return None
    largest = replay.largest(inner)
    stack = block_of(largest.owner).rpartition(".")[0]
    text = (
        f"Keep only the input of each block{f' in `{stack}`' if stack else ''}, and compute the rest again in the "
        "backward pass, which takes about a third more time: `x = torch.utils.checkpoint.checkpoint(block, x, "
        "use_reentrant=False)`. A model of transformers needs `gradient_checkpointing_enable()` and `train()`. "
        "In `finetune`, that is `recompute=`."
    )
    again = [span for spans in by_block.values() for span in _computed_again(spans)]
    if not again:  # no backward pass ran, so room for one block is set aside
        one_block = max(sum(span.bytes for span in spans) for spans in by_block.values())
        again = [Span(None, one_block, replay.peak_time, math.inf)]
    ends = {each: each.computed_with_until for each in inner}
    return Remedy("recomputation", largest.origin, text, ends=ends, added=again)


def _stays_in_its_block(record: Allocation) -> bool:
    block = block_of(record.owner)
    is_saved_in_forward = record.saved[0] <= record.computed_with_until
    return block != "other" and block == block_of(record.last_user or record.owner) and is_saved_in_forward


def _computed_again(block: Sequence[Span]) -> list[Span]:
    """Return a block's activations as they would live from the moment that the backward pass reaches the block."""
    times = [span.record.backwards[0].seconds for span in block if span.record and span.record.backwards]
    reached = min(times, default=math.inf)
    return [span._replace(born=reached) for span in block if reached < span.died]


def optimizer_state(replay: Replay) -> Remedy | None:
    """Find running averages that are as large as their matrices."""

    def is_moment(record: Allocation) -> bool:
        is_state = record.part == "optimizer" and record.owner != "update"
        is_matrix = sum(length > 1 for length in record.shape[-2:]) == 2
        return is_state and is_matrix and not record.owner.endswith(".master")

    moments = list(filter(is_moment, replay.records))
    if not moments:
        return None
    holder = commonest_holder(path for each in moments for path in each.paths).partition(".state")[0]
    text = (
        f"{f'`{holder}`' if holder else 'The optimizer'} keeps averages as large as the weights. "
        "`torch.optim.Adafactor` keeps one number for each row and column, but changes what is learned. "
        'In `finetune` and `train`, that is `optimizer="adafactor"`.'
    )
    place = next((each.place for each in moments if each.place), None)
    return Remedy("optimizer", place, text, scales=dict.fromkeys(moments, 0))


def wide_weights(replay: Replay) -> Remedy | None:
    """Find a model in float32 that is only run, and not trained."""
    singles = [each for each in replay.records if each.dtype == "float32" and (each.part == "weights" or each.call)]
    weights = [each for each in singles if each.part == "weights" and (each.born or each.last_used)]
    trains = replay.ending.has_backward_ahead or any(replay.is_trained(each) for each in replay.records)
    if trains or 2 * replay.bytes_at_peak(weights) < replay.peak:
        return None
    text = (
        "The weights take 4 bytes a number. To run a model, 2 are enough: make or load it with "
        "`dtype=torch.bfloat16`, and give it inputs of that type. Its results change a little."
    )
    return Remedy("16 bits", replay.largest(weights).place, text, scales=dict.fromkeys(singles, 1 / 2))
