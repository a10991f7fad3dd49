"""Helpers that build small runs and compare their checkpoints."""

import json
from dataclasses import replace

import torch

from acot.checkpoints.manifest import FROZEN_KIND, MODEL_KIND, TRAINING_KIND, find_checkpoint, read_manifest
from acot.checkpoints.tensor_io import open_tensors
from acot.config import Config
from acot.training.batches import iter_batches
from acot.training.distributed import DistributedContext
from acot.training.planner import plan_training
from acot.training.setup import build_training_setup
from acot.training.train_state import TrainState
from acot.types import ignore_progress

# The paper's architecture, with sizes that no world size divides evenly
TOY_MODEL = {
    "backbone": "pi05",
    "depth": 2,
    "heads": 2,
    "kv_heads": 1,
    "head_dim": 8,
    "iar_group": 1,
    "flow_steps": 2,
}
TOY_MODEL |= {"image_size": 28, "vision_width": 8, "vision_heads": 2, "vision_depth": 1, "action_width": 7}
TOY_MODEL |= {"language_width": 13, "ear_width": 8, "head_width": 8, "prompt_length": 8}
TOY_MODEL |= {f"{tower}_mlp": 11 for tower in ("language", "ear", "head", "vision")}
LORA_SETTINGS = {"lora": ["language", "ear", "head"], "lora_rank": 3, "freeze": ["vision"]}


CPU_CONTEXT = DistributedContext(torch.device("cpu"))


def create_train_state(config, **plan_changes):
    """Return a TrainState before its first step, and its batches."""
    setup = build_training_setup(config, False, CPU_CONTEXT, ignore_progress)
    _, plan = plan_training(setup, CPU_CONTEXT)
    state = TrainState(
        setup.network, setup.config.train, CPU_CONTEXT, setup.dtype, replace(plan, **plan_changes)
    )
    state.load_weights(setup.weight_source.build_weights())
    return state, iter_batches(setup.data, setup.config, 0, CPU_CONTEXT)


def build_toy_config(data, output_directory, model=None, **train):
    settings = {
        "out": output_directory,
        "steps": 4,
        "batch_size": 5,
        "save_every": 2,
        "validation_frames": 7,
        "device": "cpu",
    }
    return Config(data={"path": data}, model=TOY_MODEL | (model or {}), train=settings | train)


def write_config(config, path):
    """TOML reads JSON's strings, numbers and lists."""
    tables = config.model_dump(mode="json", exclude_unset=True)
    lines = [
        f"{name}.{key} = {json.dumps(value)}"
        for name, table in tables.items()
        for key, value in table.items()
    ]
    path.write_text("\n".join(lines))
    return path


def read_checkpoint_tensors(run, kinds=(MODEL_KIND, FROZEN_KIND, TRAINING_KIND)):
    directory = find_checkpoint(str(run))
    return {
        name: tensor.read()
        for name, tensor in open_tensors(directory, read_manifest(directory), *kinds).items()
    }


def assert_same_training(actual_run, expected_run):
    """Skip weights with a near-zero gradient, where Adam amplifies rounding errors into a full step."""
    actual, expected = read_checkpoint_tensors(actual_run), read_checkpoint_tensors(expected_run)
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        exp_avg_sq = expected.get(f"exp_avg_sq/{key.rpartition('/')[2]}")
        has_gradient = torch.ones_like(tensor, dtype=bool) if exp_avg_sq is None else exp_avg_sq > 1e-13
        torch.testing.assert_close(
            actual[key][has_gradient],
            tensor[has_gradient],
            atol=2e-6,
            rtol=1e-3,
            msg=lambda text, key=key: key + text,
        )
