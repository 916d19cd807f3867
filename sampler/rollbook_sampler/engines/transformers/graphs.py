"""Replaying decode steps as CUDA graphs: launching kernels is most of a small model's time.

A graph repeats the same kernels on the same memory, so it serves one shape of batch. Shapes are
rounded up so that they recur, and one is recorded on its third use. A replay copies the step's
inputs into the recorded tensor and launches the graph.

A graph runs no Python, so it is wrong for a model whose code depends on its inputs' values. The
first replay of each recording is therefore compared with a plain step, and graphs are given up if
they differ. Both run the same kernels on the same shapes, so this needs no allowance for bfloat16.
A step that is repeated must start from the same recurrent states, so those are put back each time.
Recordings are also dropped when a pool grows, as it then moves.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rollbook_core.errors import first_line
from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.fast_paths import CUDA_GRAPHS, same
from rollbook_sampler.engines.transformers.decode_step import Memory, Shape, decode

Step = Callable[[], Tensor]
# Given a step, it returns one that repeats the same operations on the same memory.
Recorder = Callable[[Step], Step]
_USES_BEFORE_RECORDING = 3  # a recording costs about as much as that many steps
_REPEATS = 3


class CudaRecorder:
    def __init__(self) -> None:
        # Graphs can share memory, because each result is copied before the next replay.
        self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, step: Step) -> Step:
        self._warm_up(step)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._memory, self._stream, "thread_local"):
            result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def _warm_up(self, step: Step) -> None:
        """Refuse a model that waits for the GPU now, as a failed capture can spoil the stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(self._stream):
                step()
        finally:
            torch.cuda.set_sync_debug_mode(before)
            torch.cuda.current_stream().wait_stream(self._stream)


@dataclass
class _Recording:
    inputs: Tensor
    replay: Step
    is_checked: bool = False


class Graphs:
    """Records the shapes that recur. A model that cannot be replayed exactly is run plainly."""

    def __init__(self, lm: CausalLM, make_recorder: Callable[[], Recorder]) -> None:
        self._lm, self._make_recorder = lm, make_recorder
        self._addresses: object = None
        self.is_usable = True

    def decode(self, memory: Memory, inputs: Tensor) -> Tensor:
        self._reset_if_moved(memory.tensors())
        step, shape = partial(decode, self._lm, memory), memory.shape
        if recording := self._recordings.get(shape):
            recording.inputs.copy_(inputs)
            if recording.is_checked:
                return recording.replay()
            return self._checked(recording, step, _undoing(memory))
        inputs = inputs.to(self._lm.device, copy=True)
        self._uses[shape] += 1
        if self._uses[shape] >= _USES_BEFORE_RECORDING:
            undo = _undoing(memory)
            try:
                self._recordings[shape] = _Recording(inputs, self._record(partial(step, inputs)))
            except RuntimeError as error:
                self._give_up(first_line(error))
            undo()
        return step(inputs)

    def _reset_if_moved(self, pools: list[Tensor]) -> None:
        """A pool that has grown has moved, and recordings would write where it was."""
        if (addresses := [(each.data_ptr(), each.stride()) for each in pools]) != self._addresses:
            self._addresses, self._record = addresses, self._make_recorder()
            self._recordings: dict[Shape, _Recording] = {}
            self._uses: Counter[Shape] = Counter()

    def _checked(
        self, recording: _Recording, step: Callable[[Tensor], Tensor], undo: Callable[[], None]
    ) -> Tensor:
        """The first replay has new inputs, so it shows any value recorded as a constant."""

        def again() -> Tensor:
            undo()
            return step(recording.inputs)

        replayed = recording.replay().clone()
        plain = again()
        recording.is_checked = same(replayed, plain) or _is_noise(replayed, plain, again)
        if recording.is_checked:
            self._lm.decide(CUDA_GRAPHS, None)
        else:
            self._give_up("a replay gave another result")
        return plain

    def _give_up(self, reason: str) -> None:
        self._lm.decide(CUDA_GRAPHS, reason)
        self.is_usable, self._recordings = False, {}


def _is_noise(replayed: Tensor, plain: Tensor, again: Step) -> bool:
    """Kernels that add in no fixed order make plain steps differ among themselves as much."""
    spread = max(float((again() - plain).float().norm()) for _ in range(_REPEATS))
    return float((replayed - plain).float().norm()) <= 2 * spread


def _undoing(memory: Memory) -> Callable[[], None]:
    """Return what puts the recurrent states back. A repeated step writes the same keys anyway."""
    saved = {key: part.clone() for key, part in memory.states.items()}

    def undo() -> None:
        for key, part in saved.items():
            memory.states[key].copy_(part)

    return undo
