"""A `Sampler` that runs an export in ONNX Runtime, without importing torch."""

import os
from pathlib import Path
from types import ModuleType

import numpy as np

from acot.checkpoints.manifest import ONNX_GRAPH_FILE, ONNX_WEIGHTS_FILE, Manifest, verify_checksum
from acot.errors import AcotError, CheckpointError, ConfigError, import_extra
from acot.inference.sampler import ActionArrays, InputArrays

# The arguments of `Sampler.sample` in order, then the flow step count. Exported graphs store these names:
# "owners" is request_indices, "given" is has_reference, and "known" is action_prefix_mask.
GRAPH_INPUTS = (*InputArrays._fields, "action_noise", "reference_noise", "owners", "given", "known", "steps")
CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
LOG_SEVERITY_FATAL = 4  # The runtime would also print each error that it raises.


def import_runtime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Official builds send telemetry to Microsoft.
    return import_extra("onnxruntime", "onnx", "An ONNX export")


class OnnxSampler:
    def __init__(
        self, directory: Path, manifest: Manifest, device: str, precision: str, flow_steps: int
    ) -> None:
        assert manifest.export
        if precision != manifest.export.precision:
            raise ConfigError(
                f"{directory}: precision is '{precision}', but this ONNX export computes in "
                f"{manifest.export.precision}. Set precision to auto."
            )
        runtime = import_runtime()
        providers = _select_providers(device, CUDA_PROVIDER in runtime.get_available_providers())
        for name in (ONNX_GRAPH_FILE, ONNX_WEIGHTS_FILE):
            verify_checksum(directory / name, manifest.checksums.get(name))
        options = runtime.SessionOptions()
        options.log_severity_level = LOG_SEVERITY_FATAL
        thread_count = os.environ.get("OMP_NUM_THREADS", "")  # Honored as in torch. 0 uses every core.
        options.intra_op_num_threads = int(thread_count) if thread_count.isdecimal() else 0
        # Between calls, the control loop or the simulator needs the cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = runtime.InferenceSession(directory / ONNX_GRAPH_FILE, options, providers)
        except Exception as error:  # The runtime's errors have no common class.
            raise CheckpointError(
                f"{directory / ONNX_GRAPH_FILE}: ONNX Runtime cannot open it: {error}"
            ) from None
        is_on_gpu = CUDA_PROVIDER in self._session.get_providers()
        if device.startswith("cuda") and not is_on_gpu:
            raise AcotError(f"ONNX Runtime could not start on '{device}'. Check its CUDA libraries.")
        self.device = ("cuda" if device == "auto" else device) if is_on_gpu else "cpu"
        self.precision, self.flow_steps = precision, flow_steps

    def sample(
        self,
        inputs: InputArrays,
        noise: ActionArrays,
        request_indices: np.ndarray,
        has_reference: np.ndarray,
        action_prefix_mask: np.ndarray,
    ) -> ActionArrays:
        steps = np.array(self.flow_steps, np.int64)
        arrays = (*inputs, *noise, request_indices.astype(np.int64), has_reference, action_prefix_mask, steps)
        try:
            return ActionArrays(*self._session.run(None, dict(zip(GRAPH_INPUTS, arrays, strict=True))))
        except Exception as error:
            is_out_of_memory = any(message in str(error) for message in ("Failed to allocate", "bad_alloc"))
            hint = (
                "Plan for fewer requests or samples at once." if is_out_of_memory else "Upgrade onnxruntime."
            )
            raise AcotError(f"ONNX Runtime inference failed: {error!s:.300}\n{hint}") from None

    def warm_up(self, requests: int = 1, samples: int = 1) -> None:
        """No-op: the graph has dynamic shapes."""


def _select_providers(device: str, has_cuda: bool) -> list[str | tuple[str, dict[str, int]]]:
    device_type, _, index = device.partition(":")
    if device == "cpu" or (device == "auto" and not has_cuda):
        return [CPU_PROVIDER]
    if has_cuda and (device in ("auto", "cuda") or (device_type == "cuda" and index.isdecimal())):
        return [(CUDA_PROVIDER, {"device_id": int(index or 0), "use_tf32": 0}), CPU_PROVIDER]
    choices = "auto, cuda, cuda:N, cpu" if has_cuda else "auto, cpu. For CUDA, install onnxruntime-gpu"
    raise ConfigError(f"ONNX Runtime has no device '{device}'. Choose from: {choices}.")
