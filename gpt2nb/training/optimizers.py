"""Our optimizers, on any subset of the weights, and the user's own. Ours read no value back from the device."""

import json
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.optim.adamw import adamw

from ..errors import Error
from ..model.quantize import LONGEST_SUM
from ..tensorfile import TensorFile

Rate = Tensor | float

# AdamW's, which are torch's defaults
_BETA2 = 0.999
_EPSILON = 1e-8

# Deflation's, as measured in docs/training.md
_DIRECTIONS = 32
_KEPT = 0.1  # of each strong direction. With 0, a batch of few tokens would have no gradient left
_NEWTON_SCHULZ_STEPS = 9  # each makes a weak direction 1.5 times as long, until its length is 1

# Adafactor's, from the paper
_DECAY_POWER = -0.8
_LEAST_SQUARE = 1e-30

STEP_HOOKS: list[Callable[["Optimizer", Mapping[str, Tensor]], AbstractContextManager[None]]] = []
"""Each gets the optimizer and its gradients, and is entered around every step. The memory tracker adds itself here."""


class Optimizer(ABC):
    """Moves weights by their gradients. Its state is made at once, by name, so it is stored and restored like weights.

    A weight in half precision would round small steps away. So it has a master copy in fp32, which is what moves.
    """

    def __init__(self, parameters: Mapping[str, Tensor], weight_decay: float, fused: bool) -> None:
        self.weight_decay = weight_decay
        self.fused = fused
        self._halves = {name: each for name, each in parameters.items() if each.itemsize < 4}
        masters = {name: nn.Parameter(each.detach().float()) for name, each in self._halves.items()}
        self.weights = {**parameters, **masters}
        self.state: dict[str, Tensor] = {f"{name}.master": each for name, each in masters.items()}
        for name, weight in self.weights.items():
            self.state[f"{name}.step"] = torch.zeros((), device=weight.device)
            for part, shape in self.moments(weight.shape).items():
                self.state[f"{name}.{part}"] = weight.new_zeros(shape)

    @staticmethod
    def moments(shape: Sequence[int]) -> dict[str, Sequence[int]]:
        """Return the name and shape of each running average that is kept for a weight of this shape."""
        return {}

    @classmethod
    def state_size(cls, shape: Sequence[int]) -> int:
        """Count the numbers in the running averages for a weight of this shape."""
        return sum(map(math.prod, cls.moments(shape).values()))

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor], lr: Rate, divisor: Tensor, skip: Tensor) -> None:
        """Move each named weight by its `gradient / divisor`, unless `skip` is 1. It overwrites `gradients`."""
        halves = [name for name in gradients if name in self._halves]
        with ExitStack() as hooks:
            for hook in STEP_HOOKS:
                hooks.enter_context(hook(self, gradients))
            widened = {name: gradients[name].float() for name in halves}
            self._step({**gradients, **widened}, lr, divisor, skip)
            for name in halves:
                self._halves[name].copy_(self.weights[name])

    @abstractmethod
    def _step(self, gradients: Mapping[str, Tensor], lr: Rate, divisor: Tensor, skip: Tensor) -> None: ...

    def state_dict(self) -> dict[str, Tensor]:
        return self.state

    @torch.no_grad()
    def load_state_dict(self, stored: TensorFile) -> None:
        """Read the state from a file. Whatever the file lacks keeps its first value."""
        for name in filter(stored.__contains__, self.state):
            stored.read_into(name, self.state[name])


MakeOptimizer = Callable[[Mapping[str, Tensor], float, bool], Optimizer]


def _mean_gradient(gradient: Tensor, divisor: Tensor, skip: Tensor) -> Tensor:
    """Turn a summed gradient into its mean in place, or into zeros if the step is skipped."""
    return gradient.div_(divisor).masked_fill_(skip > 0, 0)


class AdamW(Optimizer):
    """Adam with decoupled weight decay. Matrices decay, and biases and norms do not."""

    beta1 = 0.9

    @staticmethod
    def moments(shape: Sequence[int]) -> dict[str, Sequence[int]]:
        return {"mean": shape, "square": shape}

    def _step(self, gradients: Mapping[str, Tensor], lr: Rate, divisor: Tensor, skip: Tensor) -> None:
        matrices = {name: each for name, each in gradients.items() if each.dim() > 1}
        vectors = {name: each for name, each in gradients.items() if each.dim() <= 1}
        step = self._fused_step if self.fused else self._plain_step
        for group, decay in ((matrices, self.weight_decay), (vectors, 0.0)):
            if group:
                step(group, lr, decay, divisor, skip)

    def _fused_step(
        self, gradients: Mapping[str, Tensor], lr: Rate, decay: float, divisor: Tensor, skip: Tensor
    ) -> None:
        """Take the step with torch's kernel, which does what `_plain_step` does in one pass over each weight."""
        adamw(
            params=[self.weights[name] for name in gradients],
            grads=list(gradients.values()),
            exp_avgs=[self.state[f"{name}.mean"] for name in gradients],
            exp_avg_sqs=[self.state[f"{name}.square"] for name in gradients],
            max_exp_avg_sqs=[],
            state_steps=[self.state[f"{name}.step"] for name in gradients],
            fused=True,
            grad_scale=divisor,
            found_inf=skip,
            amsgrad=False,
            beta1=self.beta1,
            beta2=_BETA2,
            lr=lr,
            weight_decay=decay,
            eps=_EPSILON,
            maximize=False,
        )

    def _plain_step(
        self, gradients: Mapping[str, Tensor], lr: Rate, decay: float, divisor: Tensor, skip: Tensor
    ) -> None:
        taken = 1 - skip  # a skipped step multiplies every change by 0, since an `if` would read from the device
        rate = lr * taken
        mean_share = (1 - self.beta1) * taken
        square_share = (1 - _BETA2) * taken
        for name, summed in gradients.items():
            weight = self.weights[name]
            mean = self.state[f"{name}.mean"]
            square = self.state[f"{name}.square"]
            gradient = _mean_gradient(summed, divisor, skip)
            step = self.state[f"{name}.step"].add_(taken).clamp(min=1)
            mean.mul_(1 - mean_share).add_(gradient * mean_share)
            square.mul_(1 - square_share).add_(gradient.square_().mul_(square_share))
            # Both averages start at zero. Dividing by 1 - beta ** step corrects that bias.
            spread = (square / (1 - _BETA2**step)).sqrt_().add_(_EPSILON)
            weight.mul_(1 - rate * decay)
            weight.sub_((mean / spread).mul_(rate / (1 - self.beta1**step)))


class ShortAdamW(AdamW):
    """AdamW with a momentum of 0.5, whose mean follows the last two gradients and not the last ten."""

    beta1 = 0.5


class DeflatedAdamW(ShortAdamW):
    """AdamW with less momentum, on gradients whose strongest directions are damped.

    A few directions make up most of a pretrained matrix's gradient. They act on any text, so steps along them make the
    model forget, and they limit the learning rate. With them damped, all others can take larger steps.
    """

    def _step(self, gradients: Mapping[str, Tensor], lr: Rate, divisor: Tensor, skip: Tensor) -> None:
        by_rows = defaultdict(list)
        for gradient in gradients.values():
            if gradient.dim() == 2 and min(gradient.shape) >= 2 * _DIRECTIONS:
                by_rows[len(gradient)].append(gradient)
        for matrices in by_rows.values():
            deflate(*matrices)
        super()._step(gradients, lr, divisor, skip)


def deflate(*matrices: Tensor) -> None:
    """Shrink the strongest directions of matrices that have as many rows, in place.

    It takes only products, as not every TPU runtime has more.
    """
    # A sum of many columns points mostly along the strongest directions, so a few such sums span them.
    whole_groups = [each[:, : each.shape[1] // _DIRECTIONS * _DIRECTIONS] for each in matrices]
    sums = torch.stack([each.unflatten(1, (-1, _DIRECTIONS)).sum(1) for each in whole_groups])
    bases = sums / (vector_norm(sums, dim=(1, 2), keepdim=True) + _LEAST_SQUARE)
    for _ in range(_NEWTON_SCHULZ_STEPS):  # which makes the columns of each basis orthonormal
        overlaps = _over_the_rows(bases, bases)
        bases = 1.5 * bases - bases @ (0.5 * overlaps)
    # Given an `alpha`, torch-xla would leave the device for the last product.
    for matrix, basis, damping in zip(matrices, bases, (_KEPT - 1) * bases):
        matrix.addmm_(damping, _over_the_rows(basis, matrix))


def _over_the_rows(left: Tensor, right: Tensor) -> Tensor:
    """Return `left.mT @ right`, in sums that are short enough for every GPU."""
    first, *rest = (each.mT @ other for each, other in zip(left.split(LONGEST_SUM, -2), right.split(LONGEST_SUM, -2)))
    return sum(rest, first)


class Adafactor(Optimizer):
    """Adafactor by Shazeer and Stern (2018), without momentum and with an outside learning rate.

    A matrix keeps the mean square of each row and column only. The gradient becomes the update in place. torch's own
    Adafactor reads values back from the device, which would cut a compiled step at every weight.
    """

    @staticmethod
    def moments(shape: Sequence[int]) -> dict[str, Sequence[int]]:
        if len(shape) < 2:
            return {"square": shape}
        return {"rows": (*shape[:-1], 1), "columns": (*shape[:-2], 1, shape[-1])}

    def _step(self, gradients: Mapping[str, Tensor], lr: Rate, divisor: Tensor, skip: Tensor) -> None:
        taken = 1 - skip
        rate = lr * taken
        for name, summed in gradients.items():
            weight = self.weights[name]
            update = _mean_gradient(summed, divisor, skip)
            step = self.state[f"{name}.step"].add_(taken).clamp(min=1)
            share = taken * step**_DECAY_POWER  # of this step, in the running averages
            if update.dim() < 2:
                update.mul_(self._average(f"{name}.square", update.square(), share).rsqrt())
            else:
                rows = self._average(f"{name}.rows", _squares(update, -1) / update.shape[-1], share)
                columns = self._average(f"{name}.columns", _squares(update, -2) / update.shape[-2], share)
                update.mul_(rows.rsqrt() * rows.mean(-2, keepdim=True).sqrt()).mul_(columns.rsqrt())
                weight.mul_(1 - rate * self.weight_decay)
            root_mean_square = (_squares(update, -1).sum() / update.numel()).sqrt()
            weight.sub_(update.mul_(rate / root_mean_square.clamp(min=1)))  # which clips a large update

    def _average(self, key: str, square: Tensor, share: Tensor) -> Tensor:
        """Mix `square` into a running average, and return that average."""
        average = self.state[key].mul_(1 - share).add_((square + _LEAST_SQUARE) * share)
        return average.clamp(min=_LEAST_SQUARE)


def _squares(tensor: Tensor, dim: int) -> Tensor:
    """Return the sums of squares along `dim`, with no temporary of the tensor's size."""
    return vector_norm(tensor, dim=dim, keepdim=True).square()


OPTIMIZERS: dict[str, type[Optimizer]] = {
    "adamw": AdamW,
    "adamw-0.5": ShortAdamW,
    "deflated": DeflatedAdamW,
    "adafactor": Adafactor,
}

TorchOptimizerOf = Callable[[list[Tensor]], torch.optim.Optimizer]


class UsersOptimizer(Optimizer):
    """Wraps a torch optimizer. The learning rates of its groups keep their proportion to the first group's."""

    _EXTRAS = "extras.json"

    def __init__(
        self, make: TorchOptimizerOf, parameters: Mapping[str, Tensor], weight_decay: float, fused: bool
    ) -> None:
        super().__init__(parameters, weight_decay, fused)
        self._inner = make(list(self.weights.values()))
        self._has_stepped = False
        first = float(self._inner.param_groups[0]["lr"])
        self._proportions = [float(group["lr"]) / first for group in self._inner.param_groups]

    def _step(self, gradients: Mapping[str, Tensor], lr: Rate, divisor: Tensor, skip: Tensor) -> None:
        if skip:
            return
        for group, proportion in zip(self._inner.param_groups, self._proportions):
            group["lr"] = proportion * float(lr)
        held = {name: weight.grad for name, weight in self.weights.items()}
        for name, weight in self.weights.items():
            weight.grad = gradients[name].div_(divisor) if name in gradients else None
        self._inner.step()
        for name, weight in self.weights.items():
            weight.grad = held[name]
        if not self._has_stepped:
            self.state_dict()  # so that a state that cannot be stored is refused now, and not at the end of the run
            self._has_stepped = True

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state's tensors, numbered, and one more that holds the rest of the state as JSON."""
        tensors = dict(self.state)

        def numbered(tensor: object) -> object:
            if not isinstance(tensor, Tensor):
                raise Error(f"The optimizer's state holds a {type(tensor).__name__}, which cannot be stored safely.")
            name = f"state.{len(tensors)}"
            tensors[name] = tensor
            return {"tensor": name}

        text = json.dumps(self._inner.state_dict(), default=numbered)
        return tensors | {self._EXTRAS: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}

    def load_state_dict(self, stored: TensorFile) -> None:
        super().load_state_dict(stored)

        def with_tensor(value: dict[str, str]) -> object:
            return stored[value["tensor"]] if value.keys() == {"tensor"} else value

        saved = json.loads(stored[self._EXTRAS].numpy().tobytes(), object_hook=with_tensor)
        # JSON has turned the weights' numbers into strings.
        saved["state"] = {int(index) if index.isdigit() else index: each for index, each in saved["state"].items()}
        self._inner.load_state_dict(saved)
