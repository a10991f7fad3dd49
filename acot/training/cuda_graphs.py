"""Forward and backward passes as CUDA graphs, which cost the host one launch instead of thousands."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from acot.inference.capture import GraphCapturer
from acot.training.batches import Batch
from acot.training.memory import release_cached_memory


class PassGraphs:
    """One graph per shape of micro-batch. `run_pass` must leave its results in tensors that outlive it."""

    def __init__(self, run_pass: Callable[[Batch], None], device: torch.device) -> None:
        self._run_pass, self._device = run_pass, device
        self._graphs: dict[object, tuple[list[Tensor], Callable[[], object]]] = {}  # (inputs, replay)

    def capture_passes(self, micro_batches: Sequence[Batch]) -> None:
        """Capture the missing graphs. Capturing runs passes, so clear gradients and losses afterwards."""
        micro_batches_by_key = {_get_key(micro_batch): micro_batch for micro_batch in micro_batches}
        if micro_batches_by_key.keys() <= self._graphs.keys():
            return
        self.release()  # The warm-up passes cannot use the memory of the old graphs' pool.
        capture_graph = GraphCapturer(self._device).capture_graph
        for key, micro_batch in sorted(micro_batches_by_key.items(), key=lambda item: -item[1].sample_count):
            inputs = micro_batch.map_tensors(torch.clone)
            self._graphs[key] = inputs.tensors, capture_graph(partial(self._run_pass, inputs))

    def replay_pass(self, micro_batch: Batch) -> None:
        inputs, replay = self._graphs[_get_key(micro_batch)]
        for target, source in zip(inputs, micro_batch.tensors, strict=True):
            target.copy_(source)
        replay()

    def release(self) -> bool:
        """Free the graphs' memory. Return whether there were any."""
        had_graphs = bool(self._graphs)
        self._graphs.clear()
        if had_graphs:
            release_cached_memory(self._device)
        return had_graphs


def _get_key(micro_batch: Batch) -> object:
    return micro_batch.inputs.images.shape, micro_batch.prompt_length, micro_batch.global_fraction
