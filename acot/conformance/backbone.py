"""The conformance test of a backbone."""

import torch

from acot.backbones import BACKBONES
from acot.config import ModelConfig
from acot.conformance.checklist import Checklist, assert_true
from acot.errors import format_truncated_list
from acot.model.backbone import DataShape, NetworkInputs
from acot.model.network import COMPONENTS, ActionTensors, Network
from acot.registry import load_plugin

# A small network has the same structure. The encoder keeps its width and its image size.
TEST_SIZES = {"depth": 2, "vision_depth": 1} | {
    f"{component}_{size}": 64 for component in ("language", "ear", "head") for size in ("width", "mlp")
}
BATCH_SIZE, PROMPT_LENGTH, CAMERA_COUNT, STATE_DIM, ACTION_DIM, VOCABULARY_SIZE = 2, 12, 2, 5, 4, 16


def check_backbone(name: str) -> list[str]:
    """Test a `BackboneSpec` in a small network with random weights. `name` may be MODULE:ATTRIBUTE."""
    spec, checklist = BACKBONES.load(name), Checklist(BACKBONES.describe_entry(name))
    with checklist.run_check("defaults are valid [model] settings"):
        config = ModelConfig().apply_defaults({"backbone": name} | TEST_SIZES)
    with checklist.run_check("vision_encoder and prompt_builder are callable"):
        for target in filter(None, (spec.vision_encoder, spec.prompt_builder)):
            assert_true(callable(load_plugin(target, f"'{target}'")), f"'{target}' is not callable.")
    _check_network(checklist, config)
    return checklist.passed_checks


def _check_network(checklist: Checklist, config: ModelConfig) -> None:
    generator, shape = (
        torch.Generator().manual_seed(0),
        DataShape(CAMERA_COUNT, STATE_DIM, ACTION_DIM, VOCABULARY_SIZE),
    )
    image_shape = (BATCH_SIZE, CAMERA_COUNT, config.image_size, config.image_size, 3)
    inputs = NetworkInputs(
        torch.randint(256, image_shape, dtype=torch.uint8, generator=generator),
        torch.ones(BATCH_SIZE, CAMERA_COUNT, dtype=torch.bool),
        torch.randint(1, VOCABULARY_SIZE, (BATCH_SIZE, PROMPT_LENGTH), generator=generator),
        torch.ones(BATCH_SIZE, PROMPT_LENGTH, dtype=torch.bool),
        torch.randn(BATCH_SIZE, STATE_DIM, generator=generator),
    )
    with checklist.run_check("the vision encoder returns [N, token_count, language_width]"):
        network = Network(config, shape)
        encoder, expected_shape = (
            network.backbone.vision,
            [BATCH_SIZE * CAMERA_COUNT, network.backbone.vision.token_count, config.language_width],
        )

        def check_output(module: torch.nn.Module, arguments: object, output: torch.Tensor) -> None:
            assert_true(
                list(output.shape) == expected_shape, f"Expected {expected_shape}, got {list(output.shape)}."
            )

        with encoder.register_forward_hook(check_output), torch.no_grad():
            expected_embeddings, _ = network.backbone.embed_inputs(inputs)
    with (
        checklist.run_check("a checkpoint, which stores only parameters, restores the network"),
        torch.no_grad(),
    ):
        unstored_names = [name for name, _ in network.named_buffers()] + [
            f"{prefix}.{name}"
            for prefix, module in network.named_modules()
            for name, value in vars(module).items()
            if torch.is_tensor(value)
        ]
        assert_true(not unstored_names, f"These are not parameters: {format_truncated_list(unstored_names)}.")
        restored = Network(config, shape, meta_components=COMPONENTS)
        restored.load_state_dict(dict(network.named_parameters()), assign=True)
        embeddings, _ = restored.backbone.embed_inputs(inputs)
        assert_true(
            _is_close(embeddings, expected_embeddings),
            "The output differs or is NaN. The encoder must be deterministic.",
        )
    with checklist.run_check("a sample does not depend on its batch"), torch.no_grad():
        embeddings, _ = network.backbone.embed_inputs(NetworkInputs(*(tensor[:1] for tensor in inputs)))
        assert_true(
            _is_close(embeddings, expected_embeddings[:1]), "The encoder mixes the images of a batch."
        )
    with checklist.run_check("every parameter receives a gradient"):
        targets = ActionTensors(
            *(
                torch.ones(BATCH_SIZE, horizon, ACTION_DIM)
                for horizon in (config.action_horizon, config.reference_horizon)
            )
        )
        noise = ActionTensors(*map(torch.zeros_like, targets))
        network(inputs, targets, noise, torch.full((BATCH_SIZE,), 0.5)).total.backward()
        unused_names = [name for name, weight in network.named_parameters() if weight.grad is None]
        assert_true(
            not unused_names, f"DDP rejects unused parameters: {format_truncated_list(unused_names)}."
        )


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return torch.allclose(actual, expected, rtol=1e-3, atol=1e-3)
