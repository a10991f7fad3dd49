"""Decodes a client's message into an Observation. Ambiguous input is rejected."""

from typing import Any

import numpy as np

from acot.codec.codec import resize_image
from acot.codec.tokenizer import MAX_INSTRUCTION_CHARACTERS
from acot.compatibility import match_cameras
from acot.errors import AcotError
from acot.serving.config import ServerConfig
from acot.serving.layouts import FLAT_KEY_PREFIX
from acot.serving.messages import PolicyDescription
from acot.serving.serialization import parse_numeric_array, sanitize_text
from acot.types import Embodiment, Observation

PADDED_STATE_DIM = 32  # openpi pads every state to it.
# AgiBot's state has both arms' joints, then both grippers. The G2 appends its waist joints.
AGIBOT_JOINT_COUNT, G1_STATE_DIM, G2_STATE_DIM = 14, 16, 21
GENIE_SIM_KEYS = {"eef", "task_name"}
FLAT_STATE_KEY = f"{FLAT_KEY_PREFIX}state"
DROID_JOINT_KEY, DROID_GRIPPER_KEY = f"{FLAT_KEY_PREFIX}joint_position", f"{FLAT_KEY_PREFIX}gripper_position"


def decode_observation(
    message: dict[Any, Any],
    description: PolicyDescription,
    config: ServerConfig,
    is_native_client: bool = False,
) -> Observation:
    """Keys that the policy does not use, such as depth images, are ignored.

    A native client (`RemotePolicy`) sends the policy's camera names and channels-last images.
    """
    flat_fields = {
        key.removeprefix(FLAT_KEY_PREFIX): value
        for key, value in message.items()
        if isinstance(key, str) and key.startswith(FLAT_KEY_PREFIX)
    }
    if is_droid_request(message):
        joints, gripper = flat_fields.pop("joint_position"), flat_fields.pop("gripper_position")
        flat_fields["state"] = _join_droid_state(joints, gripper)
    if ("state" in message) == ("state" in flat_fields):
        raise AcotError(
            f"A request needs either 'state' and 'images', or '{FLAT_STATE_KEY}' and "
            f"'{FLAT_KEY_PREFIX}CAMERA'."
        )
    client_images: Any
    if "state" in flat_fields:
        state, client_images = flat_fields.pop("state"), flat_fields
    else:
        state, client_images = message["state"], message.get("images")
    if not isinstance(client_images, dict):
        raise AcotError(
            f"'images' must be a map from camera name to image, got {type(client_images).__name__}."
        )
    images, overrides = {}, {} if is_native_client else config.cameras
    for camera, name in _match_cameras(client_images, description.embodiment, overrides).items():
        image = _decode_image(
            sanitize_text(name), client_images[name], config.max_image_size, is_native_client
        )
        # Resizing before the request is queued saves memory, and does not change the plan.
        images[camera] = resize_image(image, description.image_size) if description.image_size else image
    return Observation(
        images,
        _decode_state(state, description.embodiment, message.keys() >= GENIE_SIM_KEYS),
        decode_instruction(message.get("prompt"), config.instruction),
    )


def is_droid_request(message: dict[Any, Any]) -> bool:
    has_state = "state" in message or FLAT_STATE_KEY in message
    return not has_state and message.keys() >= {DROID_JOINT_KEY, DROID_GRIPPER_KEY}


def _join_droid_state(joints: Any, gripper: Any) -> np.ndarray:
    """openpi's DROID client sends the two separately, and the gripper may be a scalar."""
    gripper = [gripper] if isinstance(gripper, int | float) else gripper
    gripper = np.atleast_1d(gripper) if isinstance(gripper, np.ndarray | np.generic) else gripper
    return np.append(
        parse_numeric_array(DROID_JOINT_KEY, joints, None), parse_numeric_array(DROID_GRIPPER_KEY, gripper, 1)
    )


def _match_cameras(
    client_images: dict[Any, Any], embodiment: Embodiment, overrides: dict[str, str]
) -> dict[str, str]:
    """Return the client's name for each of the policy's cameras. No image is used for two cameras."""
    available = [name for name in client_images if isinstance(name, str)]
    matches = match_cameras(
        embodiment.cameras, [name for name in available if name not in overrides.values()]
    )
    for camera in embodiment.cameras:
        if (name := overrides.get(camera, matches.get(camera))) not in available:
            raise AcotError(
                f"The request has no image for the camera '{name or camera}'. Received: "
                f"{sanitize_text(', '.join(map(str, client_images))) or 'none'}. If one of them is that "
                f"camera, start the server with --camera {camera}=NAME."
            )
    return {camera: overrides.get(camera) or matches[camera] for camera in embodiment.cameras}


def _decode_image(name: str, image: Any, max_size: int, is_channels_last: bool) -> np.ndarray:
    """Return a uint8 array [height, width, 3]."""
    if not isinstance(image, np.ndarray) or image.ndim != 3 or not image.size:
        raise AcotError(
            f"The image '{name}' must be an array of shape (height, width, 3) or (3, height, width)."
        )
    if image.shape[0] == 3 and not is_channels_last:
        if image.shape[2] == 3:
            raise AcotError(f"The image '{name}' has shape {image.shape}, so its channel axis is ambiguous.")
        image = image.transpose(1, 2, 0)
    if image.shape[2] != 3:
        raise AcotError(f"The image '{name}' has shape {image.shape}, but must have 3 channels (RGB).")
    if max(image.shape[:2]) > max_size:
        raise AcotError(
            f"The image '{name}' has shape {image.shape}, but --max-picture-side is {max_size} pixels."
        )
    # The tolerance is for interpolation overshoot. NaN fails both comparisons.
    if image.dtype.kind == "f" and image.min() >= -0.01 and image.max() <= 1.01:
        return np.rint(image.clip(0, 1) * np.float32(255)).astype(np.uint8)
    if image.dtype != np.uint8:
        raise AcotError(
            f"The image '{name}' has dtype {image.dtype}, and must be uint8 or floats from 0 to 1."
        )
    return image


def _decode_state(value: Any, embodiment: Embodiment, is_genie_sim: bool) -> np.ndarray:
    """Drop only zero padding, and the gripper values that the paper's G1 policies ignore."""
    if isinstance(value, np.ndarray) and value.ndim == 2 and len(value) == 1:
        value = value[0]
    state, state_dim = parse_numeric_array("state", value, None), embodiment.state_dim
    ignores_grippers = (state_dim, embodiment.action_dim) == (AGIBOT_JOINT_COUNT, G1_STATE_DIM)
    unpadded_dim = G1_STATE_DIM if ignores_grippers else state_dim
    if is_genie_sim and len(state) == PADDED_STATE_DIM:
        client_dim = G2_STATE_DIM if state[G1_STATE_DIM:].any() else G1_STATE_DIM
        _validate_agibot_embodiment(embodiment, unpadded_dim, client_dim)
    if len(state) != state_dim and (
        len(state) not in (unpadded_dim, PADDED_STATE_DIM)
        or len(state) < state_dim
        or state[unpadded_dim:].any()
    ):
        raise AcotError(
            f"The state has {len(state)} values, but the policy was trained with {state_dim}. "
            f"Send {state_dim} values, optionally padded with zeros to {PADDED_STATE_DIM}."
        )
    return state[:state_dim].astype(np.float32)


def _validate_agibot_embodiment(embodiment: Embodiment, unpadded_dim: int, client_dim: int) -> None:
    """Genie Sim pads its state and executes actions of any size, so it would accept any policy."""
    gripper_indices = [index for index, action in enumerate(embodiment.actions) if action.kind == "gripper"]
    has_agibot_grippers = gripper_indices in ([], [AGIBOT_JOINT_COUNT, AGIBOT_JOINT_COUNT + 1])
    if (unpadded_dim, embodiment.action_dim) != (client_dim, client_dim) or not has_agibot_grippers:
        raise AcotError(
            f"Genie Sim's robot has {client_dim} values, starting with {AGIBOT_JOINT_COUNT} joints and 2 "
            f"grippers. The policy is for another robot, with {embodiment.state_dim} state and "
            f"{embodiment.action_dim} action values"
            + (f" and grippers at indices {gripper_indices}." if gripper_indices else ".")
        )


def decode_instruction(prompt: Any, default: str | None = None) -> str:
    if prompt is None and (prompt := default) is None:
        raise AcotError("The request has no 'prompt'. Send one, or start the server with --instruction TEXT.")
    try:
        if isinstance(prompt, np.ndarray) and prompt.size == 1 and prompt.dtype.kind in "SU":
            encoding = "utf-8" if prompt.dtype.kind == "S" else "utf-32-le"
            prompt = prompt.astype(prompt.dtype.newbyteorder("<")).tobytes().decode(encoding).rstrip("\0")
        elif isinstance(prompt, bytes):
            prompt = prompt.decode()
    except UnicodeError:
        prompt = None
    if not isinstance(prompt, str) or len(prompt) > MAX_INSTRUCTION_CHARACTERS:
        raise AcotError(f"'prompt' must be text of up to {MAX_INSTRUCTION_CHARACTERS} characters.")
    return prompt
