"""The smolvlm template, on a tiny local model."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import acot
from acot.config import load_config
from acot.training.estimate import estimate_training_cost
from acot.training.trainer import train
from tests.data.builders import write_acot_episode
from tests.smolvlm.case import TINY_MODEL_DIRECTORY

TEMPLATE = Path(__file__).parents[2] / "templates/smolvlm.toml"
SMALL_MODEL_OVERRIDES = [
    "model.image_size=64",
    "model.flow_steps=2",
    "train.device=cpu",
    "train.validation_frames=2",
    *(f"model.{expert}_{size}=16" for expert in ("ear", "head") for size in ("width", "mlp")),
    "train.steps=2",
    "train.batch_size=2",
    "data.relative=false",
]
LORA_OVERRIDES = [
    'train.lora=["language", "vision"]',
    "train.precision=bfloat16",
    "train.activation_checkpointing=true",
]


def load_template(tmp_path, *overrides):
    (tmp_path / "data").mkdir()
    for seed in range(2):
        write_acot_episode(tmp_path / f"data/{seed}.h5", frames=20, seed=seed)
    paths = [f"data.path={tmp_path / 'data'}", f"train.out={tmp_path / 'run'}"]
    paths.append(f"train.start={shutil.copytree(TINY_MODEL_DIRECTORY, tmp_path / 'start')}")
    return load_config(TEMPLATE, [*SMALL_MODEL_OVERRIDES, *paths, *overrides])


@pytest.mark.parametrize("overrides", [[], LORA_OVERRIDES], ids=["frozen", "lora"])
def test_template_trains_self_contained_checkpoint(tmp_path, overrides):
    config = load_template(tmp_path, *overrides)
    checkpoint = train(config).checkpoint
    shutil.rmtree(config.train.start)
    trained = load_file(checkpoint / "model.safetensors")
    updates = [tensor for name, tensor in trained.items() if name.startswith("backbone.")]
    assert bool(updates) == bool(overrides)
    assert all(tensor.any() for tensor in updates)

    policy = acot.load(checkpoint)
    embodiment, statistics = policy.codec.embodiment, policy.codec.statistics["state"]
    assert policy.codec.model.norm_epsilon == 1e-2

    def predict_actions(brightness=0, state=statistics.min, instruction="wave"):
        images = {camera: np.full((48, 64, 3), brightness, np.uint8) for camera in embodiment.cameras}
        return policy.plan(acot.Observation(images, np.array(state), instruction), seed=0).actions

    baseline_actions = predict_actions()
    assert baseline_actions.shape == (round(embodiment.fps), embodiment.action_dim)
    np.testing.assert_array_equal(predict_actions(), baseline_actions)
    for change in ({"brightness": 255}, {"state": statistics.max}, {"instruction": "stop"}):
        assert np.abs(predict_actions(**change) - baseline_actions).max() > 0
    with pytest.raises(acot.AcotError, match="not blank"):
        predict_actions(instruction=" ")


def test_template_supports_dry_run(tmp_path):
    report = estimate_training_cost(load_template(tmp_path, *LORA_OVERRIDES))
    assert 0 < report.trainable_parameters < report.parameters
    assert report.hours > 0
