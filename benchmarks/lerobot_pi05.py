"""Verify that an imported lerobot pi0.5 checkpoint predicts the same actions as LeRobot for the same noise.

Usage: python benchmarks/lerobot_pi05.py --python LEROBOT_ENV/bin/python WORK [--small]

LeRobot builds the model with random weights, and predicts through its own processors. At full size, that
needs about 19 GB of memory and 30 GB of disk in WORK. Existing LeRobot output in WORK is reused. PaliGemma's
tokenizer is gated, so a small one of the same class replaces it. The peak memory assumes Linux's units.
"""

import argparse
import os
import shutil
import string
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

CAMERAS = ("observation.images.front", "observation.images.wrist")
STATE_DIM, ACTION_NAMES = 8, ["x", "y", "z", "roll", "pitch", "yaw", "gripper"]
SEED, TOLERANCE = 0, 1e-3


def create_cases() -> dict[str, tuple[dict[str, np.ndarray], np.ndarray, str]]:
    """Return (images, state, instruction) by name. The variants show that the actions depend on the input."""
    rng = np.random.default_rng(1)
    images, other_images = (
        {
            name: rng.integers(256, size=(14, 14, 3), dtype=np.uint8).repeat(16, 0).repeat(16, 1)
            for name in CAMERAS
        }
        for _ in range(2)
    )
    state = rng.uniform(-1, 1, STATE_DIM).astype(np.float32)
    state[-1] = create_statistics()["observation.state"]["q01"][-1]  # On the edge of a bin
    return {
        "baseline": (images, state, "pick up the red_cube"),
        "other images": (other_images, state, "pick up the red_cube"),
        "other instruction": (images, state, "Open the drawer, slowly."),
    }


def create_statistics() -> dict[str, dict[str, np.ndarray]]:
    rng, statistics = np.random.default_rng(2), {}
    for feature, width in (("observation.state", STATE_DIM), ("action", len(ACTION_NAMES))):
        values = rng.normal(rng.normal(0, 0.2, width), rng.uniform(0.2, 0.6, width), (1000, width))
        columns = {name: getattr(values, name)(0) for name in ("min", "max", "mean", "std")}
        columns |= {"q01": np.quantile(values, 0.01, 0), "q99": np.quantile(values, 0.99, 0)}
        statistics[feature] = {name: column.astype(np.float32) for name, column in columns.items()}
    return statistics


def write_tokenizer(directory: Path) -> None:
    """Write a tokenizer with a subword for each ASCII character and for each state bin."""
    from transformers import GemmaTokenizer

    merges = [(f"▁{str(index)[:-1]}", str(index)[-1]) for index in range(256)]
    subwords = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *string.printable, *map("".join, merges)]
    vocabulary = {subword: index for index, subword in enumerate(subwords)}
    GemmaTokenizer(vocabulary, merges, add_bos_token=True).save_pretrained(directory)


def patch_model_sizes(modeling: Any) -> None:
    """Shrink the model, because LeRobot's config supports only the full sizes."""
    modeling.get_gemma_config = lambda variant: modeling.GemmaConfig(
        128 if "2b" in variant else 64, 3, 256, 8, 1, 32
    )
    build_model = modeling.PaliGemmaForConditionalGenerationWithPiGemma

    def build_small_model(config: Any) -> Any:
        config.text_config.vocab_size = 512
        config.vision_config.update({"hidden_size": 64, "num_hidden_layers": 2, "projection_dim": 128})
        return build_model(config)

    modeling.PaliGemmaForConditionalGenerationWithPiGemma = build_small_model


def run_lerobot(work_directory: Path, is_small: bool) -> None:
    import torch
    from lerobot.configs import FeatureType, PolicyFeature
    from lerobot.policies.pi05 import modeling_pi05
    from lerobot.policies.pi05.configuration_pi05 import PI05Config
    from lerobot.policies.pi05.processor_pi05 import make_pi05_pre_post_processors

    write_tokenizer(work_directory / "tokenizer")
    if is_small:
        patch_model_sizes(modeling_pi05)
    inputs = {name: PolicyFeature(FeatureType.VISUAL, (3, 224, 224)) for name in CAMERAS}
    config = PI05Config(
        input_features=inputs | {"observation.state": PolicyFeature(FeatureType.STATE, (STATE_DIM,))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (len(ACTION_NAMES),))},
        empty_cameras=1,
        use_relative_actions=True,
        action_feature_names=ACTION_NAMES,
        text_tokenizer_name=str(work_directory / "tokenizer"),
        device="cpu",
    )
    torch.manual_seed(0)
    policy = modeling_pi05.PI05Policy(config).requires_grad_(False)
    # The default initialization zeroes biases, norms and modulations, which would hide a wrong key mapping.
    for weight in policy.parameters():
        if weight.ndim == 1:
            weight.add_(torch.randn_like(weight), alpha=0.1)
        else:
            weight.normal_(std=weight[0].numel() ** -0.5)
    preprocessor, postprocessor = make_pi05_pre_post_processors(config, create_statistics())

    shape, predicted = (1, config.chunk_size, config.max_action_dim), {}
    noise = np.random.default_rng(SEED).standard_normal(shape, np.float32)  # As acot draws it from a seed
    for name, (images, state, instruction) in create_cases().items():
        batch = {camera: torch.from_numpy(image).permute(2, 0, 1) / 255 for camera, image in images.items()}
        batch = preprocessor(batch | {"observation.state": torch.from_numpy(state), "task": instruction})
        actions = policy.predict_action_chunk(batch, noise=torch.tensor(noise))
        predicted[name] = postprocessor(actions)[0].numpy()
    for part in (policy, preprocessor, postprocessor):
        part.save_pretrained(work_directory / "lerobot")
    np.savez(work_directory / "lerobot.npz", **predicted)


def run_acot(work_directory: Path) -> None:
    import resource

    import acot

    policy = acot.load(work_directory / "imported", device="cpu", precision="float32")
    print(
        f"acot.load: peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB",
        flush=True,
    )
    plans = {
        name: policy.plan(acot.Observation(*case), seed=SEED).actions for name, case in create_cases().items()
    }
    np.savez(work_directory / "acot.npz", **plans)


def measure_command(label: str, *command: str | Path) -> None:
    start = time.perf_counter()
    child = subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{label} failed.")
    print(
        f"{label}: {time.perf_counter() - start:.0f} s, peak {usage.ru_maxrss * 1024 / 1e9:.2f} GB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--python", help="The interpreter of an environment with lerobot[pi]")
    parser.add_argument("--small", action="store_true", help="Use a model with only a few layers")
    parser.add_argument("--worker", choices=["lerobot", "acot"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    work_directory = options.work.resolve()
    if options.worker:
        return (
            run_acot(work_directory)
            if options.worker == "acot"
            else run_lerobot(work_directory, options.small)
        )
    if not options.python:
        parser.error("--python is required")

    self_command = [__file__, work_directory, *["--small"] * options.small, "--worker"]
    if not (work_directory / "lerobot.npz").exists():
        measure_command("LeRobot builds, predicts and saves", options.python, *self_command, "lerobot")
    if (work_directory / "imported/checkpoint.json").exists():
        shutil.rmtree(work_directory / "imported")
    paths = work_directory / "lerobot", work_directory / "imported"
    measure_command("acot import", sys.executable, "-m", "acot_cli", "import", *paths, "--fps", "30")
    measure_command("acot loads and plans", sys.executable, *self_command, "acot")
    for directory in ("lerobot", "imported"):
        size = sum(file.stat().st_size for file in (work_directory / directory).glob("model*.safetensors"))
        print(f"Weights in {directory}: {size / 1e9:.2f} GB")

    expected, actual = np.load(work_directory / "lerobot.npz"), np.load(work_directory / "acot.npz")
    errors = {name: np.abs(actual[name] - expected[name]).max() for name in expected}
    for name, error in errors.items():
        input_effect = np.abs(expected[name] - expected["baseline"]).max()
        print(
            f"{name}: acot differs by {error:.2g}. The input change moves the actions by {input_effect:.2g}."
        )
    if not all(error < TOLERANCE for error in errors.values()):
        sys.exit(f"The actions differ by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
