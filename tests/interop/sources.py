"""Writes the metadata files of openpi and LeRobot checkpoints."""

import json

import numpy as np
import torch
from safetensors.torch import save_file

import acot


def make_statistics(width, seed=0):
    """Return synthetic statistics that are exact in float32. The last dimension is constant."""
    rng = np.random.default_rng(seed)
    mean, std = rng.normal(0, 0.3, width), np.append(rng.uniform(0.3, 1, width - 1), 0)
    z_scores = {"min": -3, "q01": -2, "q10": -1.2, "mean": 0, "q90": 1.3, "q99": 2.5, "max": 4}
    columns = {name: mean + z_score * std for name, z_score in z_scores.items()} | {"std": std}
    return {name: column.astype(np.float32).astype(float) for name, column in columns.items()}


def write_statistics(directory, state_dim=8, action_dim=7, padded=False):
    """Write openpi's norm_stats.json, and return the statistics without padding."""
    statistics = {
        "state": make_statistics(state_dim),
        "actions": make_statistics(action_dim, 1),
        "coarse_actions": make_statistics(action_dim, 2),
    }
    norm_stats = {
        quantity: {
            name: [*columns[name], *[0] * (32 - len(columns[name])) * padded]
            for name in ("mean", "std", "q01", "q99")
        }
        for quantity, columns in statistics.items()
    }
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "norm_stats.json").write_text(json.dumps({"norm_stats": norm_stats}))
    return statistics


def write_lerobot(directory, state_mode="QUANTILES", action_mode="QUANTILES", steps=None, **config):
    """Return the statistics. `steps` overrides preprocessor steps. A `config` value of None omits the key."""
    cameras = ("observation.images.top", "observation.images.wrist", "observation.images.empty_camera_0")
    settings = {
        "type": "pi05",
        "input_features": {name: {"type": "VISUAL", "shape": [3, 224, 224]} for name in cameras}
        | {"observation.state": {"type": "STATE", "shape": [32]}},
        "chunk_size": 12,
        "num_inference_steps": 3,
        "use_relative_actions": False,
    } | config
    (directory / "config.json").write_text(
        json.dumps({key: value for key, value in settings.items() if value is not None})
    )
    statistics = {"observation.state": make_statistics(8), "action": make_statistics(7, 1)}
    tensors = {
        f"{feature}.{name}": torch.tensor(column, dtype=torch.float32)
        for feature, columns in statistics.items()
        for name, column in (columns | {"count": [100]}).items()
    }
    normalizer = {"eps": 1e-8, "norm_map": {"VISUAL": "IDENTITY", "STATE": state_mode, "ACTION": action_mode}}
    preprocessor_steps = {
        "to_batch_processor": {},
        "normalizer_processor": normalizer,
        "tokenizer_processor": {"max_length": 90},
    }
    for stem, configs in (
        ("pre", preprocessor_steps | (steps or {})),
        ("post", {"unnormalizer_processor": normalizer}),
    ):
        entries = [{"registry_name": name, "config": step_config} for name, step_config in configs.items()]
        for index, entry in enumerate(entries):
            if "normalizer" in entry["registry_name"]:
                entry["state_file"] = (
                    f"policy_{stem}processor_step_{index}_{entry['registry_name']}.safetensors"
                )
                save_file(tensors, directory / entry["state_file"])
        (directory / f"policy_{stem}processor.json").write_text(json.dumps({"steps": entries}))
    return statistics


def load_and_plan(checkpoint):
    policy = acot.load(checkpoint, device="cpu")
    image = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
    images, state = dict.fromkeys(policy.embodiment.cameras, image), np.zeros(policy.embodiment.state_dim)
    return policy.plan(acot.Observation(images, state, "pick up the cube"))
