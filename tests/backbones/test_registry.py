import ast
from pathlib import Path

import pytest
import torch

import acot
from acot.backbones import BACKBONES
from acot.config import ModelConfig
from acot.model.network import ActionTensors
from acot.registry import import_target
from tests.model.test_network import build_network

PLUGIN_SOURCE = """
from dataclasses import replace
from acot.backbones import pi05
SPEC = replace(pi05.SPEC, defaults={"noise_bias": 7}, activation="silu", has_connector_bias=False)
"""


@pytest.fixture
def plugin_backbone(tmp_path, monkeypatch):
    (tmp_path / "backbone_plugin.py").write_text(PLUGIN_SOURCE)
    metadata_directory = tmp_path / "backbone_plugin-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: backbone-plugin\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text("[acot.backbones]\ncustom = backbone_plugin:SPEC\n")
    monkeypatch.syspath_prepend(tmp_path)
    vars(BACKBONES).pop("_targets", None)
    yield "custom"
    vars(BACKBONES).pop("_targets", None)


@pytest.mark.parametrize("name", BACKBONES.built_in)
def test_built_in_spec_is_valid(name):
    spec = BACKBONES.load(name)
    assert spec.defaults.items() <= ModelConfig(backbone=name).model_dump().items()
    assert all(
        callable(import_target(target)) for target in (spec.vision_encoder, spec.prompt_builder) if target
    )


def test_plugin_backbone_builds_trainable_network(plugin_backbone):
    network, inputs, targets = build_network(plugin_backbone)
    assert network.config.noise_bias == 7
    assert network.head.layers[0].activation == "silu"
    assert network.backbone.vision.head.bias is None
    network(inputs, targets, ActionTensors(*map(torch.randn_like, targets)), torch.rand(2)).total.backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


def test_source_does_not_branch_on_backbone_name():
    def is_backbone_name(node):
        return isinstance(node, ast.Attribute) and node.attr == "backbone"

    locations = [
        f"{file}:{node.lineno}"
        for file in Path(acot.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if (isinstance(node, ast.Subscript) and is_backbone_name(node.slice))
        or (
            isinstance(node, ast.Compare)
            and is_backbone_name(node.left)
            and isinstance(node.comparators[0], ast.Constant | ast.Tuple | ast.Set | ast.List)
        )
    ]
    assert locations == []
