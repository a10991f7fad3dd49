"""Measure how much a lower precision and fewer flow steps change a checkpoint's actions.

Usage: python benchmarks/precision.py CKPT DATA [--frames N] [--device NAME]

Each variant uses the same frames and noise as the baseline, which is float32 with 10 steps. Errors are in
standard deviations of the training actions. The row for another seed shows the sampling variance.
On a CPU, FP8 is emulated: the same rounded values are multiplied in float32.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import acot
from acot.checkpoints.manifest import find_checkpoint, read_manifest
from acot.checkpoints.tensor_io import open_policy_weights
from acot.evaluation.dataset import open_evaluation_dataset
from acot.inference.torch_sampler import TorchSampler
from acot.policies.network_policy import NetworkPolicy

BATCH_SIZE = 8
BASELINE = ("float32", 10)
VARIANTS = [("bfloat16", 10), ("fp8", 10), ("int8", 10), ("float32", 2), ("float32", 1)]


def load_observations(checkpoint: str, dataset_path: Path, frame_count: int) -> list[acot.Observation]:
    """Sample evenly from up to eight episodes, which are held-out episodes if there are any."""
    evaluation_data = open_evaluation_dataset(dataset_path, read_manifest(find_checkpoint(checkpoint)))
    episodes = (evaluation_data.held_out_indices or list(range(len(evaluation_data.dataset))))[:8]
    observations = []
    for index in episodes:
        frame_indices = np.linspace(
            0, evaluation_data.summaries[index].length - 1, -(-frame_count // len(episodes)), dtype=int
        )
        observations += [
            observation for _, observation in evaluation_data.iter_observations(index, set(frame_indices))
        ]
    return observations[:frame_count]


def predict_actions(
    policy: acot.Policy, observations: list[acot.Observation], first_seed: int = 0
) -> np.ndarray:
    requests = [acot.Request(observation, seed) for seed, observation in enumerate(observations, first_seed)]
    batches = (
        policy.plan_batch(requests[start : start + BATCH_SIZE])
        for start in range(0, len(observations), BATCH_SIZE)
    )
    return np.stack([plan.actions for batch in batches for plan in batch])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("data", type=Path)
    parser.add_argument("--frames", type=int, default=32)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    observations = load_observations(options.checkpoint, options.data, options.frames)
    manifest = read_manifest(directory := find_checkpoint(options.checkpoint))
    scale = manifest.codec.statistics["actions"].compute_scaling("mean_std")[1]

    def load_policy(precision: str, flow_steps: int) -> acot.Policy:
        if (precision, options.device) == ("fp8", "cpu"):  # acot.load rejects it, since it is slow.
            weights = open_policy_weights(directory, manifest)
            sampler = TorchSampler(manifest.codec, weights, torch.device("cpu"), precision, flow_steps)
            return NetworkPolicy(directory, manifest, sampler)
        policy = acot.load(directory, device=options.device, precision=precision, flow_steps=flow_steps)
        policy.warm_up(BATCH_SIZE)
        return policy

    def print_errors(label: str, actions: np.ndarray) -> None:
        errors = np.abs(actions - baseline_actions) / scale
        print(f"| {label} | {np.sqrt(np.mean(errors**2)):.4f} | {errors.max():.3f} |", flush=True)

    baseline_actions = predict_actions(policy := load_policy(*BASELINE), observations)
    print(f"| Against float32 with 10 steps, on {len(observations)} frames | RMS | Max |\n|---|---|---|")
    print_errors("Another seed", predict_actions(policy, observations, len(observations)))
    del policy
    for precision, flow_steps in VARIANTS:
        if precision != "int8" or options.device == "cpu":
            print_errors(
                f"{precision}, {flow_steps} step{'s' * (flow_steps > 1)}",
                predict_actions(load_policy(precision, flow_steps), observations),
            )


if __name__ == "__main__":
    main()
