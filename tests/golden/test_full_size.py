"""At full size, the network has the parameters of the paper's code, except for the unused ones."""

import json
import math

import pytest
import torch

from acot.config import ModelConfig
from acot.interop.jax_key_mapping import iter_tensor_mappings
from acot.model.network import Network
from tests.golden.cases import CASES, COMMITTED_VECTORS, VECTORS, GoldenCase, build_data_shape

FULL_SIZE_FILE = next(
    path for root in (VECTORS, COMMITTED_VECTORS) if (path := root / "full_size_parameters.json").exists()
)
FULL_SIZE = json.loads(FULL_SIZE_FILE.read_text())
REASONER_SETTINGS = {
    "full": (True, "downsample"),
    "ear_only": (True, "none"),
    "iar_only": (False, "downsample"),
    "iar_query": (False, "query"),
    "iar_pooling": (False, "pooling"),
    "baseline": (False, "none"),
    "pi05": (False, "none"),
}
FINAL_NORM = "PaliGemma/llm/final_norm/scale"
# The language model's last layer needs none of these to compute its keys and values.
UNUSED_IN_LAST_LAYER = [
    f"PaliGemma/llm/layers/{path}"
    for path in (
        "attn/q_einsum/w",
        "attn/attn_vec_einsum/w",
        "pre_ffw_norm/scale",
        "mlp/gating_einsum",
        "mlp/linear",
    )
]


def build_paper_network(variant):
    ear, iar = REASONER_SETTINGS[variant]
    with torch.device("meta"):
        return Network(
            ModelConfig(backbone="pi05", agp="authors", ear=ear, iar=iar),
            build_data_shape(FULL_SIZE["sizes"]),
        )


@pytest.mark.parametrize("variant", FULL_SIZE["totals"])
def test_parameter_count_matches_paper(variant):
    shapes = FULL_SIZE["shapes"]["full"]
    unused_count = math.prod(shapes[FINAL_NORM]) + sum(
        math.prod(shapes[path][1:]) for path in UNUSED_IN_LAST_LAYER
    )
    parameter_count = sum(parameter.numel() for parameter in build_paper_network(variant).parameters())
    assert parameter_count + unused_count == FULL_SIZE["totals"][variant]["without_idle_ear"]


@pytest.mark.parametrize(("variant", "head_suffix"), [("full", "_2"), ("pi05", "_1")])
def test_tensor_shapes_match_paper(variant, head_suffix):
    network = build_paper_network(variant)
    tree = {path: torch.empty(shape, device="meta") for path, shape in FULL_SIZE["shapes"][variant].items()}
    mappings = list(iter_tensor_mappings(network.config, head_suffix=head_suffix))
    assert {mapping.name: mapping.read(tree).shape for mapping in mappings} == {
        name: tensor.shape for name, tensor in network.state_dict().items()
    }
    assert set(tree) - {path for mapping in mappings for path in mapping.paths} == {FINAL_NORM}


def test_omitted_tensors_do_not_affect_loss():
    """The loss matches the recording even if all omitted tensors are NaN."""
    case = GoldenCase(CASES[0])
    case.weights[FINAL_NORM].fill_(math.nan)
    for path in UNUSED_IN_LAST_LAYER:
        case.weights[path][-1] = math.nan
    case.network.load_state_dict({mapping.name: mapping.read(case.weights) for mapping in case.mappings})
    assert case.compute_loss().item() == pytest.approx(case.expected["loss"].item(), abs=2e-4)
