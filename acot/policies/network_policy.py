"""The policy of a local checkpoint: a codec and a sampler of the network."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path

import numpy as np

from acot.checkpoints.manifest import Manifest
from acot.checkpoints.selection import SEPARATOR, open_checkpoint, select_camera_set
from acot.codec.codec import compute_target_offsets
from acot.compatibility import validate_state
from acot.compatibility.signature import get_signature
from acot.config.fields import MAX_SMALL_COUNT
from acot.control.blending import blend_with_previous
from acot.control.monitor_threshold import resolve_threshold
from acot.errors import AcotError, ConfigError
from acot.inference.onnx_sampler import OnnxSampler
from acot.inference.sampler import ActionArrays, InputArrays, Sampler
from acot.monitoring.monitor import Monitor
from acot.policies.validation import parse_array, validate_observation_types
from acot.types import Embodiment, Observation, Plan, Policy, PolicyMetadata, Request
from acot.utils.arguments import parse_integer, validate_type

MAX_SAMPLES = 1024

logger = logging.getLogger(__name__)


class UnknownWordsWarning(UserWarning):
    """The instruction has out-of-vocabulary words, which the policy ignores."""


def load_policy(
    name: str,
    device: str = "auto",
    precision: str = "auto",
    flow_steps: int | None = None,
    real_time: bool = True,
    adapt_to_pi: bool | None = None,
    embodiment: str | Embodiment | None = None,
) -> "NetworkPolicy":
    """Load a checkpoint or an export. `acot.load` documents the arguments."""
    validate_flow_steps(flow_steps)
    directory, manifest = open_checkpoint(name, embodiment)
    if isinstance(embodiment, Embodiment) and manifest.embodiment_name:
        logger.info("Embodiment: %s.", manifest.embodiment_name)
    manifest = manifest.model_copy(update={"codec": manifest.codec.resolve_adapt_to_pi(name, adapt_to_pi)})
    if manifest.codec.adapt_to_pi is None:
        warnings.warn(
            f"{name} does not record adapt_to_pi, so states and actions are not converted, and their joint "
            "signs may differ from the robot's. Pass adapt_to_pi=True or adapt_to_pi=False.",
            stacklevel=1,
        )
    flow_steps = int(flow_steps or manifest.codec.model.flow_steps)
    if precision == "auto" and manifest.export:
        precision = manifest.export.precision
        device = "cpu" if (precision, device) == ("int8", "auto") else device  # int8 has only CPU kernels.
    sampler: Sampler
    if manifest.is_onnx:
        sampler = OnnxSampler(directory, manifest, device, precision, flow_steps)
    else:
        from acot.inference.torch_sampler import load_sampler  # Deferred: an ONNX export needs no torch.

        sampler = load_sampler(directory, manifest, device, precision, flow_steps, real_time)
    return NetworkPolicy(directory, manifest, sampler)


def validate_flow_steps(flow_steps: int | None) -> None:
    """Raise ConfigError unless `flow_steps` is None or a valid step count."""
    if flow_steps is None:
        return
    if not (isinstance(flow_steps, Integral) and 1 <= flow_steps <= MAX_SMALL_COUNT):
        raise ConfigError(f"flow_steps must be an integer from 1 to {MAX_SMALL_COUNT}, got {flow_steps!r}.")


class NetworkPolicy(Policy):
    """A policy that runs in this process, with torch or ONNX Runtime. Create one with `acot.load`.

    Args:
        directory: The checkpoint directory.
        manifest: The contents of its `checkpoint.json`.
        sampler: Runs the network.

    Attributes:
        codec: Converts between the robot's units and the network's arrays.
        device: The device on which the network runs.
        precision: Inference precision.
        flow_steps: Integration steps of each expert.
    """

    def __init__(self, directory: Path, manifest: Manifest, sampler: Sampler) -> None:
        self.directory, self.manifest, self.sampler = directory, manifest, sampler
        self.codec, self.embodiment = manifest.codec, manifest.codec.embodiment
        self.device, self.precision, self.flow_steps = sampler.device, sampler.precision, sampler.flow_steps
        self.metadata = PolicyMetadata(
            location=SEPARATOR.join(filter(None, (str(directory), manifest.embodiment_name))),
            checksum=manifest.compute_weights_id(),
            precision=self.precision,
            flow_steps=self.flow_steps,
            image_size=self.codec.model.image_size,
            signature=manifest.signature,
        )

    def warm_up(self, requests: int = 1, samples: int = 1) -> None:
        """Prepare the sampler for inference. On CUDA, compile and capture its graphs.

        Args:
            requests: Maximum number of requests per `plan_batch` call.
            samples: Maximum value of `Request.samples`.
        """
        self.sampler.warm_up(requests, samples)

    def monitor(self, replan_every: int | None = None) -> Monitor:
        """Create a failure monitor for one episode.

        Args:
            replan_every: Control steps between plans. None is half a chunk.

        Returns:
            A new monitor. It has a threshold only if the checkpoint was calibrated under the same conditions.

        Raises:
            CheckpointError: If the checkpoint's `monitor.json` is corrupt.
        """
        # An unwrapped rotation is scaled by its motion, not by its raw range.
        statistics = self.codec.robot_statistics if self.codec.adapt_to_pi else self.codec.statistics
        scale = statistics["actions"].compute_scaling("mean_std", bounded=True)[1]
        return Monitor(scale, *resolve_threshold(self, replan_every), rotations=self.codec.rotations)

    def check_instruction(self, instruction: str) -> None:
        """Emit an `UnknownWordsWarning` if an instruction has out-of-vocabulary words.

        Args:
            instruction: The task, in natural language.

        Raises:
            AcotError: If no word of `instruction` is in the vocabulary.
        """
        tokenizer = self.codec.tokenizer
        if not tokenizer.encode(instruction):
            raise AcotError(
                f"No word of the instruction '{instruction}' is in the policy's vocabulary: "
                f"{tokenizer.describe_vocabulary()}."
            )
        if unknown_words := tokenizer.find_unknown_words(instruction):
            warnings.warn(
                f"The policy ignores out-of-vocabulary words: {', '.join(unknown_words)}. "
                f"Vocabulary: {tokenizer.describe_vocabulary()}.",
                UnknownWordsWarning,
                stacklevel=1,
            )

    def plan_batch(self, requests: Sequence[Request]) -> list[Plan]:
        """Plan for several requests in one pass of the network.

        Args:
            requests: The requests, possibly none.

        Returns:
            One plan per request, in the robot's units.

        Raises:
            AcotError: If a request is invalid, or its state is in other units than the training data.
        """
        if not requests:
            return []
        codec, model_config = self.codec, self.codec.model
        for request in requests:
            _validate_request(request)
        observations = [request.observation for request in requests]
        instructions = [observation.instruction for observation in observations]
        for instruction in dict.fromkeys(instructions):
            self.check_instruction(instruction)
        state_shape = (self.embodiment.state_dim,)
        states = np.stack(
            [parse_array("state", observation.state, state_shape) for observation in observations]
        )
        for state in states:
            validate_state(get_signature(self), state)
        encoded = list(map(self._encode_observation, observations, states))
        initial_values = list(map(self._make_initial_values, requests, states))
        requests = list(map(self._unwrap_previous_plan, requests, states))

        request_indices = np.repeat(np.arange(len(requests)), [request.samples for request in requests])
        has_reference = np.array([request.reference is not None for request in requests])[request_indices]
        prefix_lengths = np.array([self._get_prefix_length(request) for request in requests])
        prefix_mask = np.arange(model_config.action_horizon) < prefix_lengths[request_indices, None]
        inputs = InputArrays(*map(np.concatenate, zip(*encoded, strict=True)))
        inputs = inputs.trim_padding(model_config, len(codec.slot_cameras))  # An ONNX graph has fixed slots.
        noise = ActionArrays(*(np.concatenate(arrays) for arrays in zip(*initial_values, strict=True)))
        outputs = self.sampler.sample(inputs, noise, request_indices, has_reference, prefix_mask)
        actions = codec.decode_actions("actions", outputs.actions, states[request_indices])
        references = codec.decode_actions("reference", outputs.reference, states[request_indices])

        plans = []
        for index, (request, prefix_length) in enumerate(zip(requests, prefix_lengths, strict=True)):
            sample_mask = request_indices == index
            chunks = actions[sample_mask]
            if request.previous and prefix_length:  # Copy the prefix, to avoid the codec's rounding error.
                chunks[:, :prefix_length] = request.previous.actions[request.executed :][:prefix_length]
            else:
                chunks = blend_with_previous(chunks, request, self.embodiment)
            plan = Plan(chunks, compute_target_offsets(model_config, "actions"))
            if model_config.ear:
                reference_steps = compute_target_offsets(model_config, "reference")
                plan = replace(
                    plan, reference_samples=references[sample_mask], reference_steps=reference_steps
                )
            plans.append(plan)
        return plans

    def _encode_observation(self, observation: Observation, state: np.ndarray) -> tuple[np.ndarray, ...]:
        """A batch of one. Cameras are masked only if a training dataset had exactly the provided ones."""
        entry = select_camera_set(self.manifest.embodiments, list(map(str, observation.images)))
        codec = entry.codec if entry else self.codec
        return codec.encode_inputs(
            codec.preprocess_images(observation)[None], state[None], [observation.instruction]
        )

    def _unwrap_previous_plan(self, request: Request, state: np.ndarray) -> Request:
        """The state [S] may have wrapped since the previous plan, and a blend must not span a full turn."""
        if request.previous is None or not self.codec.rotations.actions:
            return request
        remaining = request.previous.actions[request.executed :]
        remaining = parse_array("previous plan", remaining, (len(remaining), self.embodiment.action_dim))
        remaining = self.codec.rotations.unwrap_actions(remaining[None], state[None])
        return replace(request, previous=replace(request.previous, action_samples=remaining), executed=0)

    def _get_prefix_length(self, request: Request) -> int:
        """Count the previous actions on which the head is conditioned. If 0, the chunks are blended."""
        model_config = self.codec.model
        if (
            request.previous is None
            or not model_config.delayed_share
            or request.delay > model_config.max_delay
        ):
            return 0
        return len(request.previous.actions[request.executed :][: request.delay])

    def _make_initial_values(self, request: Request, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the noise for the chunks and the references, with any prefix and reference filled in."""
        # NumPy draws the noise, so it is identical on all devices.
        model_config, action_dim = self.codec.model, self.embodiment.action_dim
        shape = (
            request.samples,
            model_config.action_horizon + model_config.reference_horizon,
            self.codec.action_width,
        )
        noise = np.random.default_rng(request.seed).standard_normal(shape, np.float32)
        actions, references = np.split(noise, [model_config.action_horizon], 1)
        if request.reference is not None:
            if not model_config.ear:
                raise AcotError("Request.reference must be None, because this policy has no EAR.")
            reference = parse_array(
                "reference", request.reference, (model_config.reference_horizon, action_dim)
            )
            references[:] = self.codec.encode_actions("reference", reference[None], state[None])
        if request.previous and (prefix_length := self._get_prefix_length(request)):
            prefix = request.previous.actions[request.executed :][:prefix_length]
            prefix = parse_array("previous plan", prefix, (prefix_length, action_dim))
            actions[:, :prefix_length] = self.codec.encode_actions("actions", prefix[None], state[None])
        return actions, references


def _validate_request(request: Request) -> None:
    validate_type("Request", request, Request, "an acot.Request")
    validate_observation_types(request.observation)
    validate_type("Request.previous", request.previous, Plan | None, "an acot.Plan or None")
    validate_type("Request.samples", request.samples, Integral, "an integer")
    for name in ("seed", "executed", "delay"):
        parse_integer(f"Request.{name}", getattr(request, name), 0)
    if not 1 <= request.samples <= MAX_SAMPLES:
        raise AcotError(f"Request.samples must be in [1, {MAX_SAMPLES}], got {request.samples}.")
