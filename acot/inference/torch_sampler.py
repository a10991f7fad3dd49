"""A `Sampler` that runs the network in torch."""

import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from acot.checkpoints.lazy_weights import LazyWeights
from acot.checkpoints.manifest import Manifest
from acot.checkpoints.tensor_io import build_meta_network, open_policy_weights
from acot.codec.codec import Codec
from acot.inference.buckets import create_probe
from acot.inference.cuda_graphs import GraphCache, sample_actions
from acot.inference.optimization import optimize_for_inference
from acot.inference.sampler import ActionArrays, InputArrays
from acot.kernels import cpu
from acot.model.devices import resolve_device, translate_memory_errors
from acot.model.network import Network
from acot.model.precision import has_large_matrices, resolve_precision
from acot.utils.allocator import set_trim_threshold


def load_sampler(
    directory: Path,
    manifest: Manifest,
    device_name: str,
    precision: str,
    flow_steps: int,
    real_time: bool = True,
) -> "TorchSampler":
    device = resolve_device(device_name)
    precision = resolve_precision(precision, manifest.codec.model, device, "inference")
    weights = open_policy_weights(directory, manifest, device)
    return TorchSampler(manifest.codec, weights, device, precision, flow_steps, real_time)


class TorchSampler:
    """Thread-safe. With `real_time`, no call waits for CUDA kernels to compile."""

    def __init__(
        self,
        codec: Codec,
        weights: LazyWeights,
        device: torch.device,
        precision: str,
        flow_steps: int,
        real_time: bool = True,
    ) -> None:
        self.device, self.precision, self.flow_steps = str(device), precision, flow_steps
        self.graphs: GraphCache | None = None
        with translate_memory_errors("Choose another device, or a lower precision."):
            meta_network = build_meta_network(codec)
            self.network = optimize_for_inference(meta_network, weights, device, precision, flow_steps)
            if device.type == "cuda":
                fused_network = _build_fused_network(self.network, device, precision)
                prompt = codec.encode_prompt(codec.example_instruction, np.zeros(codec.state_width))
                probe = create_probe(self.network, len(codec.slot_cameras), prompt)
                self.graphs = GraphCache(self.network, fused_network, flow_steps, probe, device)
                self.graphs.is_real_time = real_time
        if device.type == "cpu" and has_large_matrices(codec.model):
            set_trim_threshold()

    @torch.inference_mode()
    def sample(
        self,
        inputs: InputArrays,
        noise: ActionArrays,
        request_indices: np.ndarray,
        has_reference: np.ndarray,
        action_prefix_mask: np.ndarray,
    ) -> ActionArrays:
        masks = has_reference, action_prefix_mask
        with translate_memory_errors("Plan for fewer requests or samples at once."):
            outputs = self.graphs.sample([*inputs, *noise, *masks], request_indices) if self.graphs else None
            if outputs is None:  # Run eagerly, and pass None for each argument that has no effect.
                optional = [mask if mask.any() else None for mask in masks]
                optional.append(request_indices if len(request_indices) > len(inputs.state) else None)
                *tensors, indices = (
                    None if array is None else torch.as_tensor(array, device=self.device)
                    for array in (*inputs, *noise, *optional)
                )
                samples = sample_actions(self.network, self.flow_steps, *tensors, request_indices=indices)
                outputs = samples.cpu().numpy()
        return ActionArrays(*np.split(outputs, [noise.actions.shape[1]], 1))

    @torch.inference_mode()
    def warm_up(self, requests: int = 1, samples: int = 1) -> None:
        if self.graphs:
            self.graphs.warm_up(requests, samples)


def _build_fused_network(network: Network, device: torch.device, precision: str) -> Network | None:
    """None if the Triton kernels, which multiply in bfloat16, cannot be used."""
    if precision == "float32" or not cpu.has_bfloat16(device):
        return None
    if not find_spec("triton"):  # torch installs it only on Linux.
        warnings.warn(
            "Inference will be slower, since the fused kernels require Triton, which is not installed.",
            stacklevel=1,
        )
        return None
    from acot.inference.fused import copy_with_triton_kernels
    from acot.kernels.triton.launch import GpuTarget

    return copy_with_triton_kernels(network, torch.bfloat16, GpuTarget.from_device(device))
