"""CUDA graph capture, and the static input buffers of a graph."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

ALIGNMENT = 256  # Bytes
_CAPTURE_LOCK = threading.Lock()  # A capture starts by synchronizing the device, which fails during another.

Result = TypeVar("Result")


class GraphCapturer:
    """All graphs share one memory pool, so a result is valid only until any of them is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # Memory is reused only within a stream.
        self._pool: Any = torch.cuda.graph_pool_handle()
        # Destroying one graph frees the stream's cuBLAS workspace, which the others still use.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture_graph(self, function: Callable[[], Result], warm_up_runs: int = 2) -> Callable[[], Result]:
        """Warm up and capture `function`, and return a function that replays it on the same memory."""
        graph, stream = torch.cuda.CUDAGraph(), self._stream
        self._graphs.append(graph)
        with _CAPTURE_LOCK, torch.cuda.device(self._device):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(warm_up_runs):
                    function()
            torch.cuda.current_stream().wait_stream(stream)
            # The outer block restores the stream even when capture fails. Other threads may use the GPU.
            with torch.cuda.stream(stream), torch.cuda.graph(graph, self._pool, stream, "thread_local"):
                result = function()

        def replay_graph() -> Result:
            with torch.cuda.device(self._device):
                graph.replay()
            return result

        return replay_graph


class StagedArrays:
    """Host arrays and matching device tensors, each in one buffer so that a single copy uploads them all."""

    def __init__(self, arrays: Sequence[np.ndarray], device: torch.device) -> None:
        offsets = np.cumsum([0, *(-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays)]).tolist()
        self._host = torch.zeros(offsets[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._device = torch.empty_like(self._host, device=device)

        def create_views(memory: torch.Tensor) -> list[torch.Tensor]:
            return [
                memory[offset : offset + array.nbytes]
                .view(getattr(torch, array.dtype.name))
                .view(array.shape)
                for offset, array in zip(offsets, arrays, strict=False)
            ]

        self.arrays = [view.numpy() for view in create_views(self._host)]
        self.tensors = create_views(self._device)
        for buffer, array in zip(self.arrays, arrays, strict=True):
            buffer[:] = array
        self.upload_arrays()

    def upload_arrays(self) -> None:
        self._device.copy_(self._host, non_blocking=True)
