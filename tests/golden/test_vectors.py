"""The network reproduces every tensor that was recorded from the paper's JAX code."""

import json

import pytest
import torch

from tests.golden.cases import CASES, GoldenCase

# The maximum absolute error with the recorded time features, and with recomputed ones
TOLERANCES = {
    "prefix_embeddings": (2e-5, 2e-5),
    "prefix_k": (3e-4, 3e-4),
    "prefix_v": (5e-5, 5e-5),
    "iar_output": (5e-5, 5e-5),
    "head_tokens": (5e-5, 5e-5),
    "ear_cond": (5e-5, 2e-3),
    "head_cond": (5e-5, 2e-3),
    "ear_velocity": (3e-4, 2e-3),
    "head_velocity": (3e-4, 2e-3),
    "sampled_actions": (2e-4, 5e-3),
    "sampled_coarse_actions": (2e-4, 5e-3),
    "loss": (2e-5, 2e-4),
    "time_features": (1e-3, 1e-3),
    "grad": (5e-4, 2e-3),  # Relative to the tensor's largest entry.
}


def capture_activations(case, use_recorded_time):
    """Register hooks, and return the dict that they fill with intermediate activations."""
    activations = {}

    def register_expert_hooks(name, expert):
        recorded = (
            case.expected[f"time_features/train_{name}"],
            *case.expected[f"time_features/sample_{name}"],
        )
        calls = []

        def capture_time_features(_, arguments):
            recorded_features = recorded[len(calls)]
            calls.append(arguments[0][:, 0].expand_as(recorded_features))
            activations[f"time_features/train_{name}"] = calls[0]
            activations[f"time_features/sample_{name}"] = torch.stack(calls)[1:]
            return (recorded_features[:, None],) if use_recorded_time else None

        expert.time_mlp[0].register_forward_pre_hook(capture_time_features)
        expert.time_mlp.register_forward_hook(
            lambda _, inputs, output: store_activation(f"{name}_cond", output[:, 0])
        )
        expert.register_forward_hook(lambda _, inputs, output: store_activation(f"{name}_velocity", output))

    def store_activation(key, value):  # The recording holds the first call's values, from the loss.
        activations.setdefault(key, value)

    network = case.network
    register_expert_hooks("head", network.head)
    network.head.register_forward_pre_hook(lambda _, inputs: store_activation("head_tokens", inputs[0]))
    if network.ear:
        register_expert_hooks("ear", network.ear)
    if network.iar:
        network.iar.register_forward_hook(lambda _, inputs, output: store_activation("iar_output", output))
    return activations


def compute_prefix_activations(case):
    """The recorded prefix positions. They include padding, which requires `keeps_padding`."""
    backbone, index = case.network.backbone, case.expected["prefix_index"].long()
    keeps_padding, backbone.keeps_padding = backbone.keeps_padding, True
    tokens, prefix = backbone.embed_inputs(case.inputs)[0], backbone(case.inputs)
    backbone.keeps_padding = keeps_padding
    return {
        "prefix_embeddings": tokens[:, index],
        "prefix_k": torch.stack(prefix.keys).flatten(3)[:, :, index],
        "prefix_v": torch.stack(prefix.values).flatten(3)[:, :, index],
    }


def is_zero_gradient(path):
    """Softmax ignores a key bias, so its gradient is only rounding error."""
    return path.endswith("key/bias") or ("/k_proj/" in path and path.endswith("bias"))


@pytest.mark.parametrize("use_recorded_time", [True, False], ids=["recorded_time", "computed_time"])
@pytest.mark.parametrize("name", CASES)
def test_network_matches_golden_vectors(name, use_recorded_time):
    case = GoldenCase(name)
    tolerances = {key: pair[not use_recorded_time] for key, pair in TOLERANCES.items()}
    activations = capture_activations(case, use_recorded_time)
    activations["loss"] = case.compute_loss()
    activations["loss"].backward()
    activations["sampled_actions"], activations["sampled_coarse_actions"] = case.sample()
    gradients = case.compute_jax_gradients()
    activations |= {f"grad/{path}": gradient for path, gradient in gradients.items()}
    if "prefix_index" in case.expected:
        activations |= compute_prefix_activations(case)

    for key, expected in case.expected.items():
        if key == "prefix_index":
            continue
        tolerance = tolerances[key.split("/")[0]]
        if key.startswith("grad/"):
            tolerance = 1e-5 if is_zero_gradient(key) else tolerance * expected.abs().max().item()
        torch.testing.assert_close(
            activations[key], expected, atol=tolerance, rtol=0, msg=lambda text, key=key: f"{key}: {text}"
        )

    if (norms := case.directory / "grad_norms.json").exists():
        for path, norm in json.loads(norms.read_text()).items():
            expected_norm = pytest.approx(
                norm, rel=tolerances["grad"], abs=1e-5 if is_zero_gradient(path) else 0
            )
            assert gradients[path].norm().item() == expected_norm, path


@pytest.mark.parametrize("name", CASES)
def test_masking_padding_affects_only_iar_output(name):
    case = GoldenCase(name, iar_reads_padding=False)
    actions, reference = case.sample()
    if case.config.ear:
        torch.testing.assert_close(reference, case.expected["sampled_coarse_actions"], atol=5e-3, rtol=0)
    is_padded = not (case.inputs.image_mask.all() and case.inputs.token_mask.all())
    is_different = (actions - case.expected["sampled_actions"]).abs().max() > 5e-3
    assert is_different == (is_padded and case.config.iar != "none")
