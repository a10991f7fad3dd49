"""The examples conform, and each copy with one typical mistake fails with a message that names it."""

from pathlib import Path

import pytest

from acot.conformance import (
    ConformanceError,
    check_backbone,
    check_cameras,
    check_dataset_format,
    check_robot,
    check_suite,
)
from acot.control.clock import SimulatedClock
from acot.envs.pool import PoolConfig
from tests.conformance.examples import mutate_example, write_npz_dataset

CONSTRUCTOR_END = "np.zeros(8), np.zeros(8)\n"
ROBOT_MISTAKES = {
    "__init__.. calls enable": [(CONSTRUCTOR_END, f"{CONSTRUCTOR_END}        self.enable()\n")],
    "__init__.. calls send_targets": [
        (
            CONSTRUCTOR_END,
            f"{CONSTRUCTOR_END}        try: self.send_targets(np.ones(7), 1)\n        except: pass\n",
        )
    ],
    "close.. calls release": [("    def release", "    def close(self): self.release()\n    def release")],
    "does not move before enable": [
        ("get_time(), False", "get_time(), True"),
        (CONSTRUCTOR_END, "np.zeros(8), np.ones(8)\n"),
    ],
    "at the current pose.*expected 0": [("is_enabled = self.pose, True", "is_enabled = np.ones(8), True")],
    r"read_pose.. must be an array \[8\], got float64 \[7\]": [("return self.pose", "return self.pose[:7]")],
    "outside get_travel": [(CONSTRUCTOR_END, "np.full(8, 45.0), np.zeros(8)\n")],
    "scale implies degrees_per_unit": [("(Driver):", "(Driver):\n    degrees_per_unit = np.ones(7)")],
    "seems to be in radians": [('"rad"', '"deg"')],
    "follows its own target.*joint_1": [("np.append(joints,", "np.append(joints[::-1],")],
    "follows its own target.*joint_1' .* -0": [("np.append(joints,", "np.append(-joints,")],
    "follows its own target.*gripper": [(" if gripper_target is None else gripper_target", "")],
    "keeps the gripper's.*gripper": [("self.target[-1] if", "0 if")],
    "They take 50 ms": [
        ("target.\n        self.target =", "target.\n        self.clock.sleep(0.05)\n        self.target =")
    ],
    "abstract method.? .?release": [("def release", "def power_off")],
}
CAMERA_MISTAKES = {
    r"must be uint8 .* got int64 \[64, 64, 3\]": [(", dtype=np.uint8", "")],
    r"got uint8 \[3, 64, 64\]": [("config.height, config.width, 3", "3, config.height, config.width")],
    "must return two functions": [(", lambda: None", "")],
    "delivers 32x64, not 64x64": [("config.width", "32")],
    "overwrites an earlier image": [
        ("    def read_frame():", "    def read_frame(buffer=np.zeros((64, 64, 3), np.uint8)):"),
        ("return rng.integers", "buffer += 1\n        return buffer  # "),
    ],
}
SUITE_MISTAKES = {
    "One scene gave two first observations": [("default_rng(seed)", "default_rng()")],
    "Two seeds give the same": [("default_rng(seed)", "default_rng(0)")],
    "Equal commands gave two": [("= command ", "= command + np.random.normal(0, 0.1) ")],
    "free of side effects": [("        return {", "        self.goal = self.goal * 0.9\n        return {")],
    "must return copies": [
        (".astype(np.float32)", ""),
        ("self.position = command", "self.position[:] = command"),
    ],
    r"images.. must have the keys \('top',\)": [('{"top": image}', '{"front": image}')],
    "must be uint8": [('{"top": image}', '{"top": image / 255}')],
    "has_succeeded.. is true at the start": [("self.position) < MARKER", "self.position) > MARKER")],
    "limits must have low <= high": [("low=np.zeros(2)", "low=np.full(2, 2)")],
    "describe_outcome.. must return a string": [("def describe_outcome", "def describe")],
    "tasks must be unique": [('(Task("reach"),)', '(Task("reach"),) * 2')],
}
FORMAT_MISTAKES = {
    "true for an empty directory": [('any(path.glob("*.npz"))', "path.is_dir()")],
    "must be float32, got float64": [(".astype(np.float32)", "")],
    r"must be an array \[12, 8\], got float32 \[11, 8\]": [("name, state,", "name, state[1:],")],
    "instructions must be 12 strings": [(" * len(action)", "")],
    "has 11 images for 12 frames": [('index, "images")', 'index, "images")[1:]')],
    "list_files.. must return": [("def list_files", "def get_files")],
    "pickled reader": [
        ("        self.columns =", "        self.open = lambda: None\n        self.columns =")
    ],
    "index.cache was written": [
        ("        self.columns =", '        (path / "index.cache").touch()\n        self.columns =')
    ],
    "names in episode_metadata": [("EpisodeMetadata(file.name", 'EpisodeMetadata("episode"')],
}
BACKBONE_SOURCE = """
from dataclasses import replace
import torch
from torch import nn
from acot.backbones import tiny

class Encoder(nn.Module):
    token_count = 1
    def __init__(self, config, camera_count):
        super().__init__()
        self.linear = nn.Linear(3, config.language_width)
        {constructor}
    def forward(self, pixels, camera_indices, pooled_prompt):
        tokens = self.linear(pixels[:, None, :, 0, 0])
        return {output}

SPEC = replace(tiny.SPEC, vision_encoder="lab_backbone:{encoder}", defaults={defaults})
"""
BACKBONE_PARTS = {"constructor": "", "output": "tokens", "encoder": "Encoder", "defaults": {}}
BACKBONE_MISTAKES = {
    "defaults are valid.*dept": {"defaults": {"dept": 3}},
    "has no attribute 'Encodr'": {"encoder": "Encodr"},
    r"Expected \[4, 1, 64\], got \[4, 64\]": {"output": "tokens[:, 0]"},
    "not parameters: backbone.vision.norm": {"constructor": "self.norm = nn.BatchNorm1d(1)"},
    "not parameters: backbone.vision.mean": {
        "constructor": "self.mean = torch.ones(64)",
        "output": "tokens - self.mean",
    },
    "must be deterministic": {"output": "nn.functional.dropout(tokens)"},
    "mixes the images of a batch": {"output": "tokens - tokens.mean(0)"},
    "unused parameters: backbone.vision.head": {"constructor": "self.head = nn.Linear(1, 1)"},
}


@pytest.fixture
def write_arm7(write_module, monkeypatch):
    monkeypatch.setattr("acot.cameras.camera._validate_fps", lambda *_: None)

    def write_plugin(replacements):
        write_module(
            "acot_arm7",
            mutate_example("robot_plugin/acot_arm7.py", ("1 / config.fps", "0.001"), *replacements),
        )
        targets = ('"arm7"', '"acot_arm7:Arm7Profile"'), ('"noise"', '"acot_arm7:open_noise_camera"')
        Path("arm7.toml").write_text(mutate_example("robot_plugin/arm7.toml", *targets))

    return write_plugin


def assert_outcome(message, check, *arguments, **options):
    """Without a `message`, the plugin has no mistake."""
    if message is None:
        assert check(*arguments, **options)
    else:
        with pytest.raises(ConformanceError, match=message):
            check(*arguments, **options)


@pytest.mark.parametrize("message", [None, *ROBOT_MISTAKES])
def test_check_robot_finds_mistake(write_arm7, message):
    write_arm7(ROBOT_MISTAKES.get(message, []))
    assert_outcome(message, check_robot, "arm7", move=True, clock=SimulatedClock())


def test_check_robot_commands_nothing_by_default(write_arm7):
    write_arm7([("def enable(self):", "def enable(self):\n        raise AssertionError")])
    assert check_robot("arm7", clock=SimulatedClock())[-1] == "the arm does not move before enable()"


@pytest.mark.parametrize("message", [None, *CAMERA_MISTAKES])
def test_check_cameras_finds_mistake(write_arm7, message):
    write_arm7(CAMERA_MISTAKES.get(message, []))
    assert_outcome(message, check_cameras, "arm7")


@pytest.mark.parametrize("message", [None, *SUITE_MISTAKES])
def test_check_suite_finds_mistake(write_module, monkeypatch, message):
    if message:  # Starting a worker takes most of the time.
        monkeypatch.setattr("acot.conformance.suite.PoolConfig", lambda **_: PoolConfig(workers=0))
    write_module("reach", mutate_example("reach_environment.py", *SUITE_MISTAKES.get(message, [])))
    assert_outcome(message, check_suite, "reach:ReachSuite")


@pytest.mark.parametrize("message", [None, *FORMAT_MISTAKES])
def test_check_dataset_format_finds_mistake(write_module, message):
    write_module("npz_format", mutate_example("npz_format.py", *FORMAT_MISTAKES.get(message, [])))
    assert_outcome(message, check_dataset_format, "npz_format:NpzReader", write_npz_dataset(Path("data")))


@pytest.mark.parametrize("message", [None, *BACKBONE_MISTAKES])
def test_check_backbone_finds_mistake(write_module, message):
    write_module(
        "lab_backbone", BACKBONE_SOURCE.format(**BACKBONE_PARTS | BACKBONE_MISTAKES.get(message, {}))
    )
    assert_outcome(message, check_backbone, "lab_backbone:SPEC")
