"""`track`: measuring the user's own code, within a budget if there is one."""

import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from ...display import MiB
from ...errors import OutOfMemory, is_the_users, stoppable
from ...runtime.backends import LAZY_DEVICE_TYPES, Backend
from ...runtime.hardware.host import resident_peak
from ...runtime.launch import refusing_workers, run_on, worker_peaks
from ...settings import Settings
from .allocations import Allocation, Place
from .budget import Budget, Progress, free_memory, results_of
from .cuda import CudaMemory
from .lines import current_place, place_of_error, running_frame, users_frame
from .naming import note_holders
from .profile import Profile
from .references import variables_of
from .replay import Ending
from .source import may_catch, names_ahead
from .tracker import Tracker, tensors_in

_IN_WORKERS = (
    "Workers are processes of their own, so only their totals are known here. gpt2nb.profile splits a worker's step "
    "into parts."
)
_NO_WORKERS = (
    "The budget of track or %%memory counts the tensors of this process, and this call starts workers of its own. "
    "Take the budget away from around it. finetune and train take a budget of their own, as memory=."
)
_WENT_ON = "A device of the budget's size would have stopped there. The code was let go on, to see what else it needs."
_STOPPED = "Stopped, and what was measured so far is kept. Run the cell again to measure all of it."
_LEAST_WORTH_NAMING = MiB


def track(*, memory: int | str | None = None) -> AbstractContextManager[Profile]:
    """Measure the tensors that a block of code makes or uses in this process, and the peak of any workers it starts.

    with gpt2nb.track() as measured:
        model(batch).sum().backward()
    print(measured.peak)

    With a budget such as `memory="200MiB"`, code that takes the tensors past it raises `OutOfMemory`. Within a `try`
    it does so at once. Otherwise it first goes on for a few steps, so that the advice knows what else it needs.
    """
    return _advising(tracked("Tracked code", current_place(), memory))


@contextmanager
def tracked(title: str, start: Place | None, memory: int | str | None) -> Iterator[Profile]:
    """Do the work of `track`, for code that begins at the line `start`."""
    profile = Profile(title)
    limit = Settings.of({"memory": memory}).memory
    budget = Budget(limit) if limit else None
    tracker = CodeTracker(budget)
    failure = None
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    try:
        with ExitStack() as stack:
            stack.enter_context(stoppable(_STOPPED))
            stack.enter_context(worker_peaks(profile.workers))
            if budget:
                stack.enter_context(refusing_workers(_NO_WORKERS))
            stack.enter_context(tracker.watching())
            yield profile
    except BaseException as error:
        failure = error
        if not (budget and budget.overrun) or _is_out_of_memory(error) or not isinstance(error, Exception):
            raise
    finally:
        with stoppable():  # finding out who holds the tensors can take seconds
            ending = tracker.ending(failure, start)
            failure = None  # or this frame and the error's traceback would keep each other alive
            tracker.report(profile)
            profile.explain(start, ending)
        if budget and budget.overrun and profile.peak > budget.limit:
            profile.notes.append(_WENT_ON)
        _add_device_figures(profile, tracker.storages.devices)
    if budget and budget.overrun:
        raise budget.error(budget.overrun.bytes, budget.overrun.place)


@contextmanager
def _advising(measuring: AbstractContextManager[Profile]) -> Iterator[Profile]:
    """Add the best advice to a budget's error, since that keeps a script from reaching its `print(profile)`."""
    try:
        with measuring as profile:
            yield profile
    except OutOfMemory as error:
        if profile.advice:
            error.args = (f"{error}\n{profile.advice[0]}",)
        raise


def _is_out_of_memory(error: BaseException) -> bool:
    return any(sign in repr(error) for sign in ("OutOfMemory", *Backend.out_of_memory_signs))


def _add_device_figures(profile: Profile, devices: set[str]) -> None:
    on_gpu = "cuda" in devices
    profile.device_peak = torch.cuda.max_memory_reserved() if on_gpu else resident_peak()
    if profile.workers:
        profile.notes.append(_IN_WORKERS)
    if not on_gpu:
        profile.notes.append("The figure with the runtime is this process's highest since it started.")
    if devices & LAZY_DEVICE_TYPES:
        profile.notes.append("Tensors on XLA or a TPU are not counted: the compiler decides which of them ever exist.")


class CodeTracker(Tracker):
    """A tracker of the user's code. It keeps the budget, asks who holds the tensors, and notes what was refused."""

    def __init__(self, budget: Budget | None) -> None:
        super().__init__()
        self._budget = budget
        self._block = users_frame()  # the frame that has the `with`
        self._first_line = (self._block.f_lineno or 0) if self._block else 0
        self._name_at = _LEAST_WORTH_NAMING  # the live bytes at which to ask next
        self._carried_and_named = 0
        self._most_granted = 0
        self._device = "cpu"
        self._refusal: Ending | None = None
        self._to_enter: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the modules of the model that have yet to run
        self._module_count = 0

    def ending(self, error: BaseException | None, start: Place | None) -> Ending:
        """Say how the code ended. Call this while the error's frames still hold their tensors."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if error else []
        overrun = self._budget.overrun if self._budget else None
        ran_out = error is not None and _is_out_of_memory(error)
        ending = self._refusal if ran_out and self._refusal else Ending()
        ending.finished = error is None
        ending.out_of_memory = ran_out or overrun is not None
        if error:
            ending.failure = place_of_error(error) or start
            ending.ahead = names_ahead(error.__traceback__)
        if overrun:
            ending.failure = overrun.place or start

        # A real device is also filled by the tensors that this code never touched.
        is_real_failure = ending.refused is not None and ending.real_room is not None
        if is_real_failure or self.storages.live_bytes >= _LEAST_WORTH_NAMING:
            touched = self.storages.live_bytes
            self._note_holders(frames, self._device if is_real_failure else "")
            if ending.real_room is not None:
                ending.real_room += self.storages.live_bytes - touched
        ending.budget = self._budget.limit if self._budget else None
        ending.cuda = ending.cuda or (CudaMemory.now() if "cuda" in self.storages.devices else None)
        self._block = None
        return ending

    def _run(self, func: Any, args: Any, kwargs: Any, owner: str, describe: Callable[[Allocation], None]) -> Any:
        in_backward = torch._C._current_autograd_node() is not None
        if not self._stack or len(self.carried) > self._carried_and_named:
            self._note_holders_if_due()
        if self._budget and not in_backward and func.namespace == "aten":  # and not a profiler's marker
            self._budget.stop_if_seen_enough(self._progress)
        self._most_granted = max(self._most_granted, self.storages.live_bytes)
        self._refusal = None
        is_granted = False
        try:
            if self._budget:
                self._device = _device_of(args, kwargs)
                self._admit(sum(each.nbytes for each in results_of(func, args, kwargs)))
            is_granted = True
            return func(*args, **kwargs)
        except Exception as error:
            if _is_out_of_memory(error):
                self._note_refusal(func, args, kwargs, owner, describe, is_real=is_granted)
            raise

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        """Run one operator, and hold it to the budget even if its size was not known before."""
        before = self.storages.live_bytes
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if self._budget and self.storages.live_bytes > max(before, self._budget.limit):
            self._pass_budget(self._budget, self.storages.live_bytes)
        return result

    def _enter(self, module: nn.Module, inputs: tuple[object, ...]) -> None:
        if not self._stack:
            self._note_holders_if_due()
            self._to_enter = weakref.WeakSet(module.modules())
            self._module_count = len(self._to_enter)
        self._to_enter.discard(module)
        super()._enter(module, inputs)

    # The budget

    @property
    def _progress(self) -> Progress:
        return Progress(self.updates, self.graphs.backward_passes)

    def _admit(self, count: int) -> None:
        """Hold an operator that is about to make so many bytes to the budget."""
        wanted = self.storages.live_bytes + count
        if self._budget and count and wanted > self._budget.limit and self._device != "meta":
            self._pass_budget(self._budget, wanted)

    def _pass_budget(self, budget: Budget, wanted: int) -> None:
        """Raise at once for code that may want to try again with less. Let other code go on for a while."""
        if any(map(self._handles_errors, self._running_frames())):
            raise budget.error(wanted, self._place())
        if budget.overrun is None:
            self._name_at = 0
        budget.let_pass(self.storages.live_bytes, wanted, self._place(), self._progress, self._device)

    def _handles_errors(self, frame: FrameType) -> bool:
        if frame.f_code is run_on.__code__:  # `finetune` and `train` go on with leaner settings
            return True
        after_line = self._first_line if frame is self._block else 0
        return is_the_users(frame.f_code.co_filename) and may_catch(frame, after_line)

    def _note_refusal(
        self, func: Any, args: Any, kwargs: Any, owner: str, describe: Callable[[Allocation], None], is_real: bool
    ) -> None:
        """Note what an operator asked for in vain, and how far its model had come."""
        self._refusal = refusal = Ending()
        self._device = _device_of(args, kwargs)
        if self._stack and self._phase == "forward" and self._to_enter:
            refusal.share_of_model = 1 - len(self._to_enter) / self._module_count
            layers = [(each.in_features, each.out_features) for each in self._to_enter if isinstance(each, nn.Linear)]
            refusal.widest_layer = max(layers, key=lambda sizes: sizes[1], default=None)
        results = results_of(func, args, kwargs)
        count = sum(each.nbytes for each in results)
        if results:
            largest = max(results, key=lambda each: each.nbytes)
            dtype = str(largest.dtype).removeprefix("torch.")
            refusal.refused = Allocation(count, tuple(largest.shape), dtype, "other", owner, self.storages.clock.now())
            describe(refusal.refused)
            inputs = tensors_in(args)
            if torch.is_grad_enabled() and any(each.requires_grad for each in inputs):
                begun = self._new_graph(self._place(), refusal.refused.born)
                refusal.refused.graph = self.graphs.continued_by(inputs) or begun
        if is_real:
            free = free_memory(self._device)
            room_left = free if free < count else 0  # or something else set the limit, such as `ulimit`
            refusal.real_room = max(self._most_granted, self.storages.live_bytes + room_left)
            refusal.cuda = CudaMemory.now() if self._device == "cuda" else None

    # Who holds the tensors

    def _running_frames(self) -> list[FrameType]:
        """List the frames that run within the block, the innermost first."""
        frames: list[FrameType] = []
        frame = running_frame(self._thread)
        while frame and self._block not in frames[-1:]:
            frames.append(frame)
            frame = frame.f_back
        return frames

    def _note_holders_if_due(self) -> None:
        """Ask whenever the tensors have doubled, or one has linked two steps. Searching at each peak would be slow."""
        is_due = self.storages.live_bytes >= self._name_at or len(self.carried) > self._carried_and_named
        if is_due and torch._C._current_autograd_node() is None:
            self._note_holders(reversed(self._running_frames()))

    def _note_holders(self, frames: Iterable[FrameType], device: str = "") -> None:
        """Ask the variables of the block and of the user's functions outside the model, the outermost first."""
        variables = variables_of(self._block) if self._block else {}
        for frame in frames:
            if frame.f_code is nn.Module._call_impl.__code__:
                break
            if frame is not self._block and is_the_users(frame.f_code.co_filename):
                variables |= variables_of(frame)
        with _disable_current_modes(), torch._C.DisableTorchFunction():  # so that no tensor's own code runs
            note_holders(variables, self.storages, self.graphs, self.labels, device)
        self._name_at = max(2 * self.storages.live_bytes, _LEAST_WORTH_NAMING)
        self._carried_and_named = len(self.carried)


def _device_of(args: Any, kwargs: Any) -> str:
    """Return the type of the device on which an operator makes its results."""
    devices = [kwargs.get("device"), *(each.device for each in tensors_in(args))]
    return next((each.type for each in devices if each is not None), "cpu")
