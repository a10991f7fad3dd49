"""Inference with CUDA graphs, since launching thousands of small kernels takes longer than running them.

A whole sampling call is captured as one graph for each of a few static shapes, and calls are padded to one of
them. A graph is first captured from torch's kernels, which need no compiler, and again from the fused Triton
kernels once those have compiled and were measured to be correct and faster on this device.
"""

import threading
import timeit
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from acot.inference.buckets import (
    Bucket,
    fill_bucket,
    list_buckets,
    repeat_probe,
    round_up_bucket,
    select_entries,
    split_requests,
)
from acot.inference.capture import GraphCapturer, StagedArrays
from acot.kernels.linear import Fp8Linear
from acot.model.backbone import NetworkInputs
from acot.model.devices import is_out_of_memory
from acot.model.network import ActionTensors, Network

CALLS_BEFORE_COMPILING = 32  # Applies if not real-time. Shorter jobs finish sooner without compiling.
TOLERANCE = 0.05  # The relative L2 error of the fused kernels' output against torch's
FP8_TOLERANCE = 0.15  # A small difference in an activation can change it by a full FP8 quantization step.


class _Graph(NamedTuple):
    arguments: StagedArrays
    replay: Callable[[], Tensor]
    is_fused: bool


def sample_actions(
    network: Network, steps: int, *tensors: Any, request_indices: Tensor | None = None
) -> Tensor:
    """From a bucket's nine tensors to the concatenated chunks and references, [samples, H + R, A].

    Without `request_indices`, every request has the same number of samples.
    """
    *inputs, actions, reference, has_reference, action_prefix_mask = tensors
    context = network.encode(NetworkInputs(*inputs))
    context = (
        context.repeat_samples(len(actions) // len(inputs[0]))
        if request_indices is None
        else context.select_samples(request_indices)
    )
    noise = ActionTensors(actions, reference)
    return torch.cat(network.sample(context, noise, has_reference, action_prefix_mask, steps), 1)


class GraphCache:
    """One CUDA graph per bucket. Thread-safe: a lock serializes calls."""

    def __init__(
        self,
        torch_network: Network,
        fused_network: Network | None,
        steps: int,
        probe: Sequence[np.ndarray],
        device: torch.device,
    ) -> None:
        """`probe`, from `create_probe`, is the input that graphs are captured and compared on."""
        self._torch_network, self._fused_network = torch_network, fused_network
        self._steps, self._device = steps, device
        self._probe, self._capturer = probe, GraphCapturer(device)
        is_fp8 = any(isinstance(module, Fp8Linear) for module in torch_network.modules())
        self._tolerance = FP8_TOLERANCE if is_fp8 else TOLERANCE
        self._graphs: dict[Bucket, _Graph] = {}
        self._can_capture, self._lock = True, threading.Lock()
        # Keyed by samples per request, so that the monitor's calls do not change the kernels of other calls
        self._call_counts: Counter[int] = Counter()
        self._out_of_memory_buckets: set[Bucket] = set()
        self._is_fused_faster: dict[tuple[int, int], bool] = {}  # Keyed by request and sample count
        self._failed_network: Network | None = None  # Captured graphs still read its tensors.
        self._compile_thread: threading.Thread | None = None
        self._compiled_buckets: set[Bucket] = set()
        self.is_real_time = True  # Whether calls must not wait for the compiler
        self.calls_before_compiling = CALLS_BEFORE_COMPILING

    @property
    def captured_buckets(self) -> set[Bucket]:
        return set(self._graphs)

    @property
    def is_fused(self) -> bool:
        """Whether there are graphs, and all of them run the fused kernels."""
        return bool(self._graphs) and all(graph.is_fused for graph in self._graphs.values())

    def warm_up(self, requests: int, samples: int) -> None:
        with self._lock:
            if self._compile_thread:
                self._compile_thread.join()
            for bucket in list_buckets(self._torch_network, requests, samples):
                self._capture_bucket(bucket, fuse=True)

    def sample(self, arrays: Sequence[np.ndarray], request_indices: np.ndarray) -> np.ndarray | None:
        """`sample_actions` for a bucket's nine arrays. None if the caller must run eagerly."""
        sample_counts, results = np.bincount(request_indices).tolist(), []
        with self._lock:
            self._call_counts[max(sample_counts)] += 1
            for requests in split_requests(sample_counts):
                required = Bucket(
                    requests.stop - requests.start, max(sample_counts[requests]), arrays[2].shape[1]
                )
                if (bucket := self._find_bucket(required, self._call_counts[max(sample_counts)])) is None:
                    return None
                graph = self._graphs[bucket]
                samples = slice(*np.searchsorted(request_indices, [requests.start, requests.stop]))
                parts = select_entries(arrays, requests, samples)
                indices = fill_bucket(
                    graph.arguments.arrays, parts, request_indices[samples] - requests.start, bucket
                )
                graph.arguments.upload_arrays()
                results.append(graph.replay().cpu().numpy()[indices])
        return np.concatenate(results)

    def _find_bucket(self, required: Bucket, call_count: int) -> Bucket | None:
        """Capture or compile graphs as `call_count` requires, and return the bucket to replay, if any."""
        bucket = round_up_bucket(self._torch_network, required)
        if not self.is_real_time:
            should_fuse = call_count > self.calls_before_compiling
            if should_fuse or call_count > 1:
                self._capture_bucket(bucket, fuse=should_fuse)
            return bucket if bucket in self._graphs else None
        bucket = min((captured for captured in self._graphs if captured.can_serve(required)), default=bucket)
        # Capturing would compete with the compiler thread for the GIL.
        if call_count > 1 and not (self._compile_thread and self._compile_thread.is_alive()):
            self._capture_bucket(bucket, fuse=bucket in self._compiled_buckets)
            if self._can_fuse(bucket) and bucket in self._graphs:
                arguments = self._fused_network, bucket, threading.current_thread()
                self._compile_thread = threading.Thread(
                    target=self._compile_bucket, args=arguments, daemon=False
                )
                self._compile_thread.start()
        return bucket if bucket in self._graphs else None

    def _can_fuse(self, bucket: Bucket) -> bool:
        is_pending = bucket not in self._graphs or not self._graphs[bucket].is_fused
        is_possible = (
            self._fused_network is not None
            and self._can_capture
            and bucket not in self._out_of_memory_buckets
        )
        return is_pending and is_possible and self._is_fused_faster.get(bucket[:2], True)

    def _capture_bucket(self, bucket: Bucket, fuse: bool) -> None:
        """Capture the bucket's missing graphs. Both kernel sets are timed once per batch shape."""
        if bucket[:2] not in self._is_fused_faster:
            self._capture_unfused(bucket)
        if fuse and self._fused_network is not None and self._can_fuse(bucket):
            with self._handle_failure(bucket, is_fused=True):
                graph = self._create_graph(self._fused_network, bucket)
                if bucket[:2] not in self._is_fused_faster:
                    self._is_fused_faster[bucket[:2]] = _time_graph(graph) < _time_graph(self._graphs[bucket])
                if self._is_fused_faster[bucket[:2]]:
                    self._graphs[bucket] = graph
        self._capture_unfused(bucket)

    def _capture_unfused(self, bucket: Bucket) -> None:
        if self._can_capture and bucket not in self._graphs and bucket not in self._out_of_memory_buckets:
            with self._handle_failure(bucket, is_fused=False):
                self._graphs[bucket] = self._create_graph(self._torch_network, bucket)

    @contextmanager
    def _handle_failure(self, bucket: Bucket, is_fused: bool) -> Iterator[None]:
        """Warn, and disable only what failed. Compilers and drivers raise many exception types."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                self._out_of_memory_buckets.add(bucket)
                cause = f"the CUDA graph for {bucket.request_count} requests does not fit in memory"
            elif is_fused:
                self._failed_network, self._fused_network = self._fused_network, None
                cause = "the fused kernels failed"
            else:
                self._can_capture, cause = False, "a CUDA graph could not be captured"
            detail = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            warnings.warn(f"Inference will be slower, since {cause}: {detail:.300}", stacklevel=1)

    def _create_graph(self, network: Network, bucket: Bucket) -> _Graph:
        arrays, probe_indices = repeat_probe(self._probe, bucket)
        arguments = StagedArrays(arrays, self._device)
        replay = self._capturer.capture_graph(
            partial(sample_actions, network, self._steps, *arguments.tensors), 1
        )
        if network is self._torch_network:
            return _Graph(arguments, replay, False)
        expected = self._probe_result[probe_indices]
        difference = np.linalg.norm(replay().cpu().numpy() - expected, axis=(1, 2))
        error = (difference / np.linalg.norm(expected, axis=(1, 2))).max()
        if not error <= self._tolerance:
            raise ArithmeticError(
                f"their output differs from torch's by {error:.3g}, and the limit is {self._tolerance}"
            )
        return _Graph(arguments, replay, True)

    @cached_property
    def _probe_result(self) -> np.ndarray:
        tensors = [torch.as_tensor(array, device=self._device) for array in self._probe]
        request_indices = torch.arange(4, device=self._device) // 2
        samples = sample_actions(self._torch_network, self._steps, *tensors, request_indices=request_indices)
        return samples.cpu().numpy()

    @torch.inference_mode()
    def _compile_bucket(self, fused_network: Network, bucket: Bucket, caller: threading.Thread) -> None:
        """Run the fused network once, which compiles it. Capturing stays in the caller's thread.

        During a capture, `synchronize` and random number generation fail in every other thread.
        """
        device_scope = torch.cuda.device(self._device if self._device.type == "cuda" else -1)
        with self._handle_failure(bucket, is_fused=True), _StopAtExit(caller), device_scope:
            tensors = [
                torch.as_tensor(array, device=self._device) for array in repeat_probe(self._probe, bucket)[0]
            ]
            sample_actions(fused_network, self._steps, *tensors)
            self._probe_result  # noqa: B018
            self._compiled_buckets.add(bucket)


def _time_graph(graph: _Graph) -> float:
    """Return the minimum duration of two replays, in seconds."""
    return min(timeit.repeat(lambda: graph.replay().cpu(), number=1, repeat=2))


class _StopAtExit(TorchFunctionMode):
    """Ends its thread at the next torch call once the program exits, so that Python does not wait for it."""

    def __init__(self, caller: threading.Thread) -> None:
        super().__init__()
        self._caller = caller

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not threading.main_thread().is_alive() and (self._caller.daemon or not self._caller.is_alive()):
            raise SystemExit
        return func(*args, **kwargs or {})
