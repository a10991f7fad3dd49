from pathlib import Path

import pytest

from acot.ablation.config import load_ablation
from acot.errors import AcotError
from acot.model.backbone import DataShape
from acot.model.network import COMPONENTS, Network

TEMPLATE_DIRECTORY = Path(__file__).parents[2] / "templates"
TEMPLATES = ["modules", "reference", "iar", "ear-size", "equal-size"]
CONFIG_TEXT = """
[data]
path = "data"
[train]
steps = 7
[ablate]
cpu_minutes = 1
[variants.none]
model.reasoners = false
[variants.short]
"train.steps" = 3
model = { depth = 1 }
"""


@pytest.fixture
def config_path(tmp_path):
    (tmp_path / "a.toml").write_text(CONFIG_TEXT)
    return tmp_path / "a.toml"


def build_variant_networks(template):
    variants = load_ablation(TEMPLATE_DIRECTORY / f"ablate-{template}.toml").variants
    return {
        variant.name: Network(variant.config.model, DataShape(2, 7, 7, 20), meta_components=COMPONENTS)
        for variant in variants
    }


def count_parameters(module):
    return sum(weight.numel() for weight in module.parameters())


@pytest.mark.parametrize("template", TEMPLATES)
def test_template_variants_are_tiny_and_distinct(template):
    models = [network.config for network in build_variant_networks(template).values()]
    assert len({model.model_dump_json() for model in models}) == len(models) >= 4
    assert {model.backbone for model in models} == {"tiny"}
    assert not models[0].reasoners


def test_equal_size_template_matches_parameters_and_flow_steps():
    networks = build_variant_networks("equal-size")
    for name in ("large-head", "large-head-more-steps"):
        assert count_parameters(networks[name]) == pytest.approx(count_parameters(networks["ear"]), rel=0.03)
    assert networks["large-head-more-steps"].config.flow_steps == 2 * networks["ear"].config.flow_steps


def test_ear_size_template_has_documented_ratios():
    size_ratios = [
        count_parameters(network.ear) / count_parameters(network.head)
        for network in build_variant_networks("ear-size").values()
        if network.ear
    ]
    assert size_ratios == pytest.approx([1 / 2, 5 / 6, 1, 5 / 3], rel=0.05)


def test_load_ablation_applies_variants_after_base_overrides(config_path):
    overrides = ["model.depth=3", "ablate.suites=[long,pick]", "variants.none.model.flow_steps=5"]
    ablation = load_ablation(config_path, [*overrides, "ablate.out=2027"])
    none, short = ablation.variants
    assert (none.config.model.depth, none.config.model.flow_steps, none.config.model.ear) == (3, 5, False)
    assert (short.config.model.depth, short.config.train.steps, short.config.model.ear) == (1, 3, True)
    assert (none.cpu_minutes, short.cpu_minutes) == (1, 0)
    assert none.config.data.path == config_path.parent / "data"
    assert (ablation.baseline, ablation.config.suites) == ("none", ["long", "pick"])
    assert ablation.config.out == Path.cwd() / "2027"


@pytest.mark.parametrize(
    ("extra_text", "override", "message"),
    [
        ("[variants.x]\nmodel.eer = false", "", "Variant 'x'.*Did you mean 'model.ear'"),
        ("[variants.x]\nmodel.head_width = 30", "", "Variant 'x'.*multiple of 4"),
        ("[variants.x]\near = false", "", "the key 'ear' needs a table prefix"),
        ("[variants.x]\ntrain.seed = 1", "", "ablate.seeds"),
        ('[variants."../x"]', "", "is not a valid variant"),
        ("[variants.None]", "", "only in case"),
        ("", "ablate.seed=1", "Did you mean 'seeds'"),
        ("", "ablate.seeds=3", "should be a list"),
        ("", "ablate.seeds=[1, 1]", "contains a duplicate"),
        ("", "ablate.suites=[lnog]", "Did you mean 'long'"),
        ("", "ablate.episodes={long=5}", "no entry for the suite 'robust'"),
        ("", "ablate.baseline=non", "Did you mean 'none'"),
        ("", "variants.non.model.ear=false", "Did you mean 'none'"),
        ("", "train.steps=5", "cpu_minutes"),
        ("", "train.out=x", "ablate.out"),
    ],
)
def test_load_ablation_rejects_invalid_config(config_path, extra_text, override, message):
    config_path.write_text(CONFIG_TEXT + extra_text)
    with pytest.raises(AcotError, match=message):
        load_ablation(config_path, [override] if override else [])
