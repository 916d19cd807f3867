"""Replaying decode steps as CUDA graphs: launching kernels is most of a small model's time.

A graph repeats the same kernels on the same memory, so it serves one shape of batch. Shapes are
rounded up so that they recur, and one is recorded on its third use. A replay copies the step's
inputs into the recorded tensor and launches the graph.

A graph runs no Python, so it is wrong for a model whose code depends on its inputs' values. The
first replay of each recording is therefore compared with a plain step, and graphs are given up if
they differ. Both run the same kernels on the same shapes, so this needs no allowance for bfloat16.
Recordings are also dropped when a pool of keys and values grows, as it then moves.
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
from rollbook_sampler.engines.transformers.decode_step import Shape, decode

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

    def decode(self, shape: Shape, prompts: Tensor, replies: Tensor, inputs: Tensor) -> Tensor:
        self._reset_if_moved(prompts, replies)
        step = partial(decode, self._lm, prompts, replies)
        if recording := self._recordings.get(shape):
            recording.inputs.copy_(inputs)
            return recording.replay() if recording.is_checked else self._checked(recording, step)
        inputs = inputs.to(prompts.device, copy=True)
        self._uses[shape] += 1
        if self._uses[shape] >= _USES_BEFORE_RECORDING:
            try:
                self._recordings[shape] = _Recording(inputs, self._record(partial(step, inputs)))
            except RuntimeError as error:
                self._give_up(first_line(error))
        return step(inputs)

    def _reset_if_moved(self, *pools: Tensor) -> None:
        """A pool that has grown has moved, and recordings would write where it was."""
        if (addresses := [(each.data_ptr(), each.stride()) for each in pools]) != self._addresses:
            self._addresses, self._record = addresses, self._make_recorder()
            self._recordings: dict[Shape, _Recording] = {}
            self._uses: Counter[Shape] = Counter()

    def _checked(self, recording: _Recording, step: Callable[[Tensor], Tensor]) -> Tensor:
        """The first replay has new inputs, so it shows any value recorded as a constant."""
        replayed = recording.replay().clone()
        plain = step(recording.inputs)
        recording.is_checked = same(replayed, plain) or self._is_noise(
            replayed, plain, recording, step
        )
        if recording.is_checked:
            self._lm.decide(CUDA_GRAPHS, None)
        else:
            self._give_up("a replay gave another result")
        return plain

    def _is_noise(
        self,
        replayed: Tensor,
        plain: Tensor,
        recording: _Recording,
        step: Callable[[Tensor], Tensor],
    ) -> bool:
        """Kernels that add in no fixed order make plain steps differ among themselves as much."""
        others = (step(recording.inputs) for _ in range(_REPEATS))
        spread = max(float((other - plain).float().norm()) for other in others)
        return float((replayed - plain).float().norm()) <= 2 * spread

    def _give_up(self, reason: str) -> None:
        self._lm.decide(CUDA_GRAPHS, reason)
        self.is_usable, self._recordings = False, {}
