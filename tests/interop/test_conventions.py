"""The codec applies an imported checkpoint's conversions, so every interface gets the same plans."""

import json
from dataclasses import replace

import numpy as np
import pytest

import acot
from acot.checkpoints.manifest import MANIFEST_FILE, _compute_codec_checksum, read_manifest
from acot.codec.codec import replace_black_padding, resize_with_padding
from acot.interop.sources import open_pretrained
from tests.interop.sources import load_and_plan, write_lerobot, write_statistics

ALOHA_OPTIONS = ["--normalization", "mean_std", "--no-state-in-prompt", "--action-horizon", 4]
ALOHA_OPTIONS += ["--cameras", "observation.images.top", "--relative", "0-5,7-12", "--fps", 50]
ALOHA_OPTIONS += ["--flow-steps", 1]
ALOHA_VALUES = np.arange(1, 15) / 20
# The outputs of openpi's aloha_policy.py for ALOHA_VALUES, as a state and as the network's action
PI_STATE = [0.05, -0.1, -0.15, 0.2, 0.25, 0.3, -0.35555, 0.4, -0.45, -0.5, 0.55, 0.6, 0.65, 0.14594]
ROBOT_ACTION = [0.05, -0.1, -0.15, 0.2, 0.25, 0.3, 0.71907, 0.4, -0.45, -0.5, 0.55, 0.6, 0.65, 0.88477]


@pytest.fixture
def aloha_source(pi05):
    write_statistics(pi05 / "assets/owner/libero", state_dim=14, action_dim=14)
    return pi05


def convert_to_format_3(directory):
    """Remove the fields that an imported checkpoint of format 3 does not have."""
    manifest = json.loads((directory / MANIFEST_FILE).read_text()) | {"format_version": 3}
    del manifest["codec"]["adapt_to_pi"], manifest["codec"]["model"]["image_padding"]
    manifest["checksums"]["codec"] = _compute_codec_checksum(manifest)
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest))


def plan_actions(policy, state):
    images = dict.fromkeys(policy.embodiment.cameras, np.zeros((8, 8, 3), np.uint8))
    return policy.plan(acot.Observation(images, state, "fold")).actions


def test_import_converts_aloha_states_and_actions_like_openpi(cli, aloha_source):
    assert "--adapt-to-pi or --no-adapt-to-pi" in cli("import", aloha_source, "out", *ALOHA_OPTIONS).err
    for flag in ("adapt-to-pi", "no-adapt-to-pi"):
        assert cli("import", aloha_source, flag, *ALOHA_OPTIONS, f"--{flag}").code == 0
    converted, unconverted = (acot.load(name, device="cpu") for name in ("adapt-to-pi", "no-adapt-to-pi"))
    absolute = replace(converted.codec.representation, relative={})
    np.testing.assert_allclose(absolute.encode_state(ALOHA_VALUES), PI_STATE, atol=1e-5)
    actions = absolute.decode_actions(ALOHA_VALUES[None, None], ALOHA_VALUES[None])
    np.testing.assert_allclose(actions[0, 0], ROBOT_ACTION, atol=1e-5)
    np.testing.assert_allclose(
        absolute.encode_actions(actions, ALOHA_VALUES[None])[0, 0], ALOHA_VALUES, atol=1e-5
    )

    expected = absolute.decode_actions(plan_actions(unconverted, PI_STATE)[None], ALOHA_VALUES[None])[0]
    np.testing.assert_allclose(plan_actions(converted, ALOHA_VALUES), expected, atol=1e-3)
    robot_statistics = converted.codec.robot_statistics["state"]
    network_statistics = converted.codec.statistics["state"]
    np.testing.assert_allclose(
        absolute.encode_state(np.array(robot_statistics.mean)), network_statistics.mean, atol=1e-6
    )
    assert (robot_statistics.q01[1], robot_statistics.q99[1]) == (
        -network_statistics.q99[1],
        -network_statistics.q01[1],
    )
    with pytest.raises(acot.AcotError, match="the checkpoint stores True"):
        converted.codec.resolve_adapt_to_pi("out", False)


def test_import_sets_adapt_to_pi_of_imported_checkpoint(cli, aloha_source, tmp_path):
    cli("import", aloha_source, "old", *ALOHA_OPTIONS, "--no-adapt-to-pi")
    convert_to_format_3(tmp_path / "old")
    with pytest.warns(UserWarning, match="does not record adapt_to_pi"):
        policy = acot.load("old", device="cpu")
    assert not policy.metadata.signature.is_adapt_to_pi_known
    assert cli("import", "old", "new", "--adapt-to-pi", "--fps", 25).code == 0
    updated = acot.load("new", device="cpu")
    assert (updated.embodiment.fps, updated.embodiment.actions[6].kind) == (25, "gripper")
    expected = plan_actions(acot.load("old", device="cpu", adapt_to_pi=True), ALOHA_VALUES)
    np.testing.assert_array_equal(plan_actions(updated, ALOHA_VALUES), expected)
    assert "only to set --adapt-to-pi" in cli("import", "old", "other", "--action-horizon", 5).err


@pytest.mark.parametrize(
    ("options", "expected"),
    [(["--recipe", "pi05_libero"], "delta"), (["--recipe", "pi05_droid", "--assets", "droid"], "velocity")],
)
def test_import_recipe_declares_action_type(cli, pi05, tmp_path, options, expected):
    write_statistics(tmp_path / "droid", action_dim=8)
    assert cli("import", pi05, "out", *options).code == 0
    *joints, gripper = (action.kind for action in read_manifest(tmp_path / "out").codec.embodiment.actions)
    assert (set(joints), gripper) == ({expected}, "gripper")
    assert "needs an ALOHA's 14" in cli("import", pi05, "other", *options, "--adapt-to-pi").err


@pytest.mark.parametrize(("state_width", "expected"), [(32, -3), (8, -1)])
def test_import_uses_image_padding_of_lerobot_release(cli, pi05, tmp_path, state_width, expected):
    write_lerobot(pi05, use_relative_actions=None, steps={"tokenizer_processor": {"max_length": 200}})
    assert cli("import", pi05, "out", "--fps", 30, "--prompt-state-width", state_width).code == 0
    codec = read_manifest(tmp_path / "out").codec
    images = dict.fromkeys(codec.embodiment.cameras, np.zeros((48, 64, 3), np.uint8))
    pixels = codec.preprocess_images(acot.Observation(images, np.zeros(8), ""))[0, :, 0, 0] / 127.5 - 1
    assert pixels.tolist() == [expected] * 3 + [-1] * 21 + [expected] * 4
    assert np.isfinite(load_and_plan("out").actions).all()
    convert_to_format_3(tmp_path / "out")
    assert read_manifest(tmp_path / "out").codec == codec


@pytest.mark.parametrize(("use_relative_actions", "expected"), [(None, -3), (False, None)])
def test_open_pretrained_uses_image_padding_of_lerobot_release(pi05, use_relative_actions, expected):
    write_lerobot(pi05, use_relative_actions=use_relative_actions)
    assert open_pretrained(pi05).model_settings.get("image_padding") == expected


@pytest.mark.parametrize("shape", [(48, 64), (64, 40), (30, 30)])
def test_replace_black_padding_matches_inference_padding(shape):
    image = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    image[-5:] = 0  # Black content next to the padding
    padded = replace_black_padding(resize_with_padding(image, 28)[None, None], -255)
    np.testing.assert_array_equal(padded[0, 0], resize_with_padding(image, 28, -255))
