"""Golden cases from the paper's JAX code, loaded into a `Network` with the sizes in their config.json."""

import json
import os
from pathlib import Path

import torch
from safetensors.torch import load_file

from acot.config import PAPER_SETTINGS, ModelConfig
from acot.interop.jax_key_mapping import iter_tensor_mappings
from acot.model.backbone import DataShape, NetworkInputs
from acot.model.network import ActionTensors, Network
from tests.conftest import SHARED

COMMITTED_VECTORS = Path(__file__).parent / "vectors"
CAMERAS = ("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb")
DEFAULT_VECTORS = SHARED / "golden" if (SHARED / "golden").is_dir() else COMMITTED_VECTORS
VECTORS = Path(os.environ.get("ACOT_GOLDEN") or DEFAULT_VECTORS)
CASES = sorted(path.parent.name for path in VECTORS.glob("cases/*/config.json"))
assert CASES, f"{VECTORS} holds no cases"


def build_model_config(sizes, ear, iar, **changes):
    vision, ear_sizes = sizes["vision"], sizes.get("ear", sizes["head"])
    settings = {
        "backbone": "pi05",
        "ear": ear,
        "iar": iar or "none",
        "iar_reads_padding": True,
        "reference_loss_weight": 1,
        "action_loss_weight": 1,
        "action_horizon": sizes["action_horizon"],
        "reference_horizon": sizes.get("coarse_action_horizon", 1),
        "action_width": sizes["action_dim"],
        "depth": sizes["depth"],
        "heads": sizes["num_heads"],
        "kv_heads": sizes["num_kv_heads"],
        "head_dim": sizes["head_dim"],
        "image_size": vision["image_size"],
        "patch_size": vision["patch_size"],
        "vision_depth": vision["depth"],
        "vision_heads": vision["num_heads"],
    }
    for component, size in {
        "language": sizes["llm"],
        "ear": ear_sizes,
        "head": sizes["head"],
        "vision": vision,
    }.items():
        settings |= {f"{component}_width": size["width"], f"{component}_mlp": size["mlp_dim"]}
    return ModelConfig(**PAPER_SETTINGS | settings | changes)


def build_data_shape(sizes):
    return DataShape(len(CAMERAS), sizes["action_dim"], sizes["action_dim"], sizes["vocab_size"])


class GoldenCase:
    def __init__(self, name, **changes):
        self.directory = VECTORS / "cases" / name
        spec = json.loads((self.directory / "config.json").read_text())
        self.config = build_model_config(
            spec["sizes"], spec["ear"], spec["iar"], flow_steps=spec["num_steps"], **changes
        )
        self.weights = load_file(VECTORS / spec["weights"])
        self.mappings = list(
            iter_tensor_mappings(self.config, head_suffix="_1" if spec["model"] == "pi05" else "_2")
        )
        self.network = Network(self.config, build_data_shape(spec["sizes"]))
        self.network.load_state_dict({mapping.name: mapping.read(self.weights) for mapping in self.mappings})
        self.expected = load_file(self.directory / "expected.safetensors")

        arrays = load_file(self.directory / "inputs.safetensors") | load_file(VECTORS / spec["images"])
        self.inputs = NetworkInputs(
            torch.stack([arrays[f"image/{camera}"] for camera in CAMERAS], 1),
            torch.stack([arrays[f"image_mask/{camera}"] for camera in CAMERAS], 1),
            arrays["tokenized_prompt"].long(),
            arrays["tokenized_prompt_mask"],
            arrays["state"],
        )
        self.targets = ActionTensors(arrays["actions"], arrays.get("coarse_actions"))
        self.train_noise = ActionTensors(arrays["train/noise"], arrays.get("train/coarse_noise"))
        self.sample_noise = ActionTensors(arrays["sample/noise"], arrays.get("sample/coarse_noise"))
        self.time = arrays["train/time"]

    def compute_loss(self):
        return self.network(self.inputs, self.targets, self.train_noise, self.time).total

    def sample(self):
        return self.network.sample(self.network.encode(self.inputs), self.sample_noise)

    def compute_jax_gradients(self):
        """The gradients in the JAX layout. Each mapping is linear, so autograd applies its transpose."""
        tree = {path: weight.clone().requires_grad_() for path, weight in self.weights.items()}
        parameters = dict(self.network.named_parameters())
        sum(
            (mapping.read(tree) * parameters[mapping.name].grad).sum() for mapping in self.mappings
        ).backward()
        return {
            path: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for path, leaf in tree.items()
        }
