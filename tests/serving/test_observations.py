"""Decoding of the requests that openpi's example clients and Genie Sim send."""

import numpy as np
import pytest

from acot.errors import AcotError
from acot.serving.config import ServerConfig
from acot.serving.messages import PolicyDescription
from acot.serving.observations import decode_observation
from acot.serving.serialization import unpack_message
from tests.serving.peers import encode_message, make_embodiment, make_image, make_message

ALOHA, AGILEX = ("cam_high", "cam_left_wrist", "cam_right_wrist"), ("top_head", "hand_left", "hand_right")
G1 = make_embodiment(AGILEX, 14, 16, (14, 15))


def decode_request(request, embodiment=None, **config):
    description = PolicyDescription(embodiment=embodiment or make_embodiment())
    return decode_observation(unpack_message(encode_message(request)), description, ServerConfig(**config))


def make_channels_first_images(names):
    return {name: make_image(index).transpose(2, 0, 1) for index, name in enumerate(names)}


def assert_cameras(observation, names):
    assert list(observation.images) == list(names)
    for index, name in enumerate(names):
        np.testing.assert_array_equal(observation.images[name], make_image(index), strict=True)


def make_genie_sim_request(waist=0.0):
    return {
        "state": np.r_[np.arange(1, 15) / 10, 20, 120, [waist] * 5, [0] * 11],
        "eef": {"left": [0.0] * 7, "right": [0.0] * 7},
        "images": make_channels_first_images(AGILEX),
        "depth": {name: np.ones((8, 12), np.uint16) for name in AGILEX},
        "prompt": "pour",
        "task_name": "pour_water",
    }


@pytest.mark.parametrize(
    "cameras",
    [
        ("image", "wrist_image"),
        ("agentview_rgb", "eye_in_hand_rgb"),
        ("front", "wrist"),
        ("observation.images.image", "observation.images.image2"),
    ],
)
def test_decode_observation_reads_libero_request(cameras):
    request = {
        "observation/wrist_image": make_image(1),
        "observation/image": make_image(0),
        "observation/state": np.arange(8.0),
        "prompt": "open the drawer",
    }
    observation = decode_request(request, make_embodiment(cameras, 8))
    assert_cameras(observation, cameras)
    assert (observation.state.tolist(), observation.instruction) == (list(range(8)), "open the drawer")


@pytest.mark.parametrize("client_cameras", [(*ALOHA, "cam_low"), AGILEX])
@pytest.mark.parametrize("cameras", [ALOHA, AGILEX, ("head", "hand_left", "hand_right")])
def test_decode_observation_reads_aloha_and_agilex_requests(client_cameras, cameras):
    request = {
        "state": np.ones(14),
        "images": dict(reversed(make_channels_first_images(client_cameras).items())),
    }
    observation = decode_request(request, make_embodiment(cameras, 14, 14), instruction="fold")
    assert_cameras(observation, cameras)
    assert observation.instruction == "fold"
    with pytest.raises(AcotError, match="--instruction"):
        decode_request(request, make_embodiment(cameras, 14, 14))


@pytest.mark.parametrize(("state_dim", "action_dim", "waist"), [(14, 16, 0), (16, 16, 0), (21, 21, 0.5)])
def test_decode_observation_reads_genie_sim_request(state_dim, action_dim, waist):
    observation = decode_request(
        make_genie_sim_request(waist), make_embodiment(AGILEX, state_dim, action_dim, (14, 15))
    )
    assert_cameras(observation, AGILEX)
    np.testing.assert_allclose(observation.state, make_genie_sim_request(waist)["state"][:state_dim])


@pytest.mark.parametrize(
    ("embodiment", "waist"),
    [
        (make_embodiment(AGILEX, 14, 14), 0),
        (make_embodiment(AGILEX, 16, 16, (7, 15)), 0),
        (make_embodiment(AGILEX, 20, 22), 0),
        (G1, 0.5),
    ],
)
def test_decode_observation_rejects_genie_sim_for_other_embodiment(embodiment, waist):
    with pytest.raises(AcotError, match="The policy is for another"):
        decode_request(make_genie_sim_request(waist), embodiment)


def test_decode_observation_drops_only_state_padding():
    for state in (np.r_[1:8, [0] * 25], list(range(1, 8)), np.arange(1, 8)[None]):
        assert decode_request(make_message(state=state)).state.tolist() == list(range(1, 8))
    for state in (np.r_[1:8, 0], np.r_[1:9, [0] * 24], np.ones(6)):
        with pytest.raises(AcotError, match="trained with 7"):
            decode_request(make_message(state=state))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_decode_observation_converts_float_images_losslessly(dtype):
    levels = np.arange(768).reshape(16, 16, 3).astype(np.uint8)
    floats = (levels / 255).astype(dtype)
    observation = decode_request(make_message(images={"front": floats, "wrist": floats.transpose(2, 0, 1)}))
    assert all(np.array_equal(image, levels) for image in observation.images.values())


@pytest.mark.parametrize("prompt", ["拿 it", "拿 it".encode(), np.array("拿 it"), np.array(["拿 it"], ">U9")])
def test_decode_observation_accepts_prompt_encodings(prompt):
    assert decode_request(make_message(prompt=prompt), instruction="other").instruction == "拿 it"


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (make_image(0).astype(float), "floats from 0 to 1"),
        (make_image(0) / 127.5 - 1, "floats from 0 to 1"),
        (make_image(0) * np.nan, "floats from 0 to 1"),
        (make_image(0).astype(np.uint16), "uint8"),
        (make_image(0, 3, 8), "channel axis is ambiguous"),
        (make_image(0)[..., :2], "3 channels"),
        (make_image(0)[..., 0], "shape"),
        (make_image(0)[:0], "shape"),
        (b"\xff\xd8", "shape"),
        (make_image(0, 4, 4097), "4096 pixels"),
    ],
)
def test_decode_observation_rejects_invalid_image(image, cause):
    with pytest.raises(AcotError, match=cause):
        decode_request(make_message(images={"front": image, "wrist": make_image(1)}))


@pytest.mark.parametrize(
    ("client_cameras", "cameras"),
    [
        (ALOHA, ("cam_high", "wrist")),
        (("left", "right"), ("a", "b")),
        (("head", "cam_high"), ("top_head",)),
        (("image",), ("front", "image")),
        (("image",), ("front", "agentview")),
    ],
)
def test_decode_observation_rejects_ambiguous_camera(client_cameras, cameras):
    with pytest.raises(AcotError, match="--camera"):
        decode_request(
            make_message(images=make_channels_first_images(client_cameras)), make_embodiment(cameras)
        )


def test_decode_observation_applies_camera_overrides():
    request = make_message(images=make_channels_first_images(["cam_high", "cam_right_wrist", "wrist"]))
    assert_cameras(
        decode_request(request, cameras={"front": "cam_high", "wrist": "cam_right_wrist"}), ("front", "wrist")
    )
    with pytest.raises(AcotError, match="camera 'wrist'"):
        decode_request(make_message(), cameras={"front": "wrist"})


@pytest.mark.parametrize("gripper", [np.array([7.0]), np.array(7.0), np.float32(7), 7.0, [7.0]])
@pytest.mark.parametrize(
    "cameras",
    [
        ("exterior_image_1_left", "wrist_image_left"),
        ("observation.images.exterior_1_left", "observation.images.wrist_left"),
    ],
)
def test_decode_observation_reads_droid_request(cameras, gripper):
    request = {
        "observation/exterior_image_1_left": make_image(0),
        "observation/wrist_image_left": make_image(1),
        "observation/joint_position": np.arange(7.0),
        "observation/gripper_position": gripper,
        "prompt": "pick up the fork",
    }
    observation = decode_request(request, make_embodiment(cameras, 8, 8))
    assert_cameras(observation, cameras)
    assert observation.state.tolist() == list(range(8))
    with pytest.raises(AcotError, match="gripper_position"):
        decode_request(request | {"observation/gripper_position": [1, 2]}, make_embodiment(cameras, 8, 8))
