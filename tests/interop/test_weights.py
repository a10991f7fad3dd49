"""Every format and key convention maps to the same weights, and every invalid tensor is reported."""

import json
import shutil
import sys
import tempfile

import pytest
import torch
from safetensors.torch import save_file

from acot.config import ModelConfig
from acot.errors import AcotError
from acot.interop.jax_key_mapping import iter_tensor_mappings
from acot.interop.jax_layout import build_jax_layout
from acot.interop.pi05 import open_weights
from acot.interop.weight_mapping import SourceTensor, disable_absent_reasoners, map_weights
from tests.golden.cases import CASES, VECTORS, GoldenCase
from tests.golden.test_full_size import FULL_SIZE
from tests.pretrained import (
    EXPERT,
    LAYERS,
    PALIGEMMA,
    convert_to_pytorch,
    load_acot_tree,
    load_pi05_tree,
    write_orbax,
    write_pytorch,
)


def map_tree(tree, lora_scale=1):
    """Map an in-memory tree as if it were an Orbax checkpoint."""
    arrays = {
        path: SourceTensor(
            tuple(array.shape), lambda layer, array=array: array if layer is None else array[layer]
        )
        for path, array in tree.items()
    }
    return map_weights("tree", build_jax_layout(arrays, lora_scale))


def read_weights(mapped):
    return {name: weight.read() for name, weight in mapped.weights.items()}


def assert_same_weights(mapped, expected):
    torch.testing.assert_close(
        read_weights(mapped), read_weights(expected), atol=0, rtol=0, check_dtype=False
    )


@pytest.mark.parametrize("name", CASES)
def test_map_weights_infers_variant_and_sizes(name):
    case = GoldenCase(name)
    mapped = map_tree(case.weights)
    torch.testing.assert_close(read_weights(mapped), dict(case.network.state_dict()), atol=0, rtol=0)
    settings = disable_absent_reasoners(mapped.settings)
    vocabulary = json.loads((VECTORS / "cases" / name / "config.json").read_text())["sizes"]["vocab_size"]
    assert (settings.pop("vocabulary"), settings.pop("camera_slots", 3)) == (vocabulary, 3)
    compared = [key for key in settings if case.config.ear or not key.startswith("ear_")]
    assert {key: settings[key] for key in compared} == {key: getattr(case.config, key) for key in compared}
    assert ("ear" in mapped.settings, "iar" in mapped.settings) == (
        case.config.ear,
        case.config.iar != "none",
    )


@pytest.mark.parametrize("variant", ["full", "pi05"])
def test_map_weights_infers_full_size_pi05_without_reading(variant):
    arrays = {path: SourceTensor(tuple(shape), None) for path, shape in FULL_SIZE["shapes"][variant].items()}
    settings = map_weights("tree", build_jax_layout(arrays)).settings
    overrides = {"vocabulary": 257_152, "camera_slots": 3, "iar_reads_padding": True, "agp": "authors"}
    assert settings.items() <= (ModelConfig(backbone="pi05").model_dump() | overrides).items()


def test_map_weights_omits_unused_ear():
    mapped = map_tree({path: array for path, array in load_acot_tree().items() if "reason" not in path})
    assert_same_weights(mapped, map_tree(load_pi05_tree()))
    assert "ear" not in mapped.settings
    assert {"coarse_action_in_proj/kernel", f"{LAYERS}/mlp_1/linear"} < set(mapped.unused_tensors)


@pytest.mark.parametrize(
    "options", [{"chunk_count": 4}, {"zarr3": True, "leaf": ["value"]}, {"ocdbt": False}]
)
def test_open_weights_reads_every_orbax_layout(tmp_path, options):
    assert_same_weights(
        open_weights(write_orbax(tmp_path, load_pi05_tree(), **options)), map_tree(load_pi05_tree())
    )


def test_open_weights_decompresses_stacked_array_once_and_releases_it(acot_vla, monkeypatch):
    temporary_files, create_file = [], tempfile.TemporaryFile
    monkeypatch.setattr(
        tempfile,
        "TemporaryFile",
        lambda **options: temporary_files.append(create_file(**options)) or temporary_files[-1],
    )
    mapped = open_weights(acot_vla)
    assert not temporary_files
    assert_same_weights(mapped, map_tree(load_acot_tree()))
    mappings = iter_tensor_mappings(ModelConfig(**mapped.settings))
    assert len(temporary_files) == len(
        {path for mapping in mappings if mapping.layer is not None for path in mapping.paths}
    )
    assert all(file.closed for file in temporary_files)
    assert_same_weights(mapped, map_tree(load_acot_tree()))


def test_open_weights_reports_corrupt_orbax(acot_vla, tmp_path):
    directory = shutil.copytree(acot_vla, tmp_path / "copy")
    largest = max(directory.glob("params/d/*"), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    with pytest.raises(AcotError, match=r"params: cannot read .* Copy the checkpoint again"):
        read_weights(open_weights(directory))


def test_open_weights_reports_missing_orbax_extra(acot_vla, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(AcotError, match=r'pip install "\.\[orbax\]"'):
        open_weights(acot_vla)


KEY_CONVENTIONS = {
    "openpi": lambda key: key,
    "LeRobot": lambda key: f"model.{key}",
    "transformers 5": lambda key: f"model.{key}".replace(".vision_model", ""),
    "embedding": lambda key: key.replace("paligemma.lm_head", "paligemma.model.language_model.embed_tokens"),
    "time MLP": lambda key: key.replace("time_mlp", "action_time_mlp"),
    "transformers 4.51": lambda key: (
        key.replace("paligemma.lm_head", "paligemma.language_model.lm_head")
        .replace("paligemma.model.language_model", "paligemma.language_model.model")
        .replace("paligemma.model.", "paligemma.")
    ),
}


@pytest.mark.parametrize("convention", KEY_CONVENTIONS)
def test_open_weights_normalizes_key_conventions(tmp_path, convention):
    tensors = {
        KEY_CONVENTIONS[convention](key): tensor
        for key, tensor in convert_to_pytorch(load_pi05_tree()).items()
    }
    mapped, expected = open_weights(write_pytorch(tmp_path, tensors)), map_tree(load_pi05_tree())
    assert_same_weights(mapped, expected)
    assert mapped.settings | {"vision_heads": 2} == expected.settings


def test_open_weights_reads_shards_and_ignores_pi0_keys(tmp_path):
    tensors = convert_to_pytorch(load_pi05_tree())
    tensors[f"{PALIGEMMA}.model.language_model.embed_tokens.weight"] = tensors[f"{PALIGEMMA}.lm_head.weight"]
    pi0_keys = [
        "state_proj.bias",
        f"{EXPERT}.model.norm.weight",
        f"{EXPERT}.model.layers.0.input_layernorm.weight",
    ]
    items = [
        (key, tensor.contiguous().clone())
        for key, tensor in (tensors | dict.fromkeys(pi0_keys, torch.ones(32))).items()
    ]
    for shard in range(2):
        save_file(dict(items[shard::2]), tmp_path / f"model-0000{shard + 1}-of-00002.safetensors")
    mapped = open_weights(tmp_path)
    assert_same_weights(mapped, map_tree(load_pi05_tree()))
    assert set(pi0_keys) < set(mapped.unused_tensors)


def collect_errors(open_checkpoint):
    with pytest.raises(AcotError) as error_info:
        open_checkpoint()
    return [line.strip() for line in str(error_info.value).splitlines()[1:]]


def test_map_weights_lists_every_invalid_jax_tensor():
    tree = load_acot_tree() | {"extra/kernel": torch.ones(2), "time_mlp_in/kernel": torch.ones(32, 40)}
    tree["action_out_proj/weight"] = tree.pop("action_out_proj/kernel")
    tree[f"{LAYERS}/mlp_2/linear"] = tree[f"{LAYERS}/mlp_2/linear"].repeat(2, 1, 1)
    tree["PaliGemma/img/embedding/bias"] = torch.ones(31)
    assert sorted(collect_errors(lambda: map_tree(tree))) == [
        "PaliGemma/img/embedding/bias is [31], which does not map to [32]",
        f"{LAYERS}/mlp_2/linear has 12 layers, not 6",
        "action_out_proj/kernel is missing",
        "action_out_proj/weight is extra",
        "extra/kernel is extra",
        "time_mlp_in/kernel is [32, 40], which does not map to [32, 32]",
    ]


def test_open_weights_lists_every_invalid_pytorch_key(tmp_path):
    tensors, layer = convert_to_pytorch(load_pi05_tree()), f"{EXPERT}.model.layers.0"
    del tensors[f"{layer}.mlp.up_proj.weight"]
    tensors[f"{layer}.self_attn.q_proj.lora_A.weight"] = torch.ones(4, 32)
    tensors[f"{layer}.self_attn.o_proj.weight"] = torch.ones(32, 60)
    assert collect_errors(lambda: open_weights(write_pytorch(tmp_path, tensors))) == [
        f"{layer}.mlp.up_proj.weight is missing",
        f"{layer}.self_attn.q_proj.lora_A.weight is extra",
        f"{layer}.self_attn.o_proj.weight is [32, 60], which does not map to [32, 64]",
    ]


@pytest.mark.parametrize(
    "path",
    ["llm/embedder/input_embedding", "img/pos_embedding", "img/embedding/kernel", "llm/layers/mlp/linear"],
)
def test_map_weights_reports_only_invalid_shape_source(path):
    tree, path = load_pi05_tree(), f"PaliGemma/{path}"
    tensor = tree.pop(path)
    assert collect_errors(lambda: map_tree(tree)) == [f"{path} is missing"]
    assert {
        line.split()[0] for line in collect_errors(lambda: map_tree(tree | {path: tensor.flatten()}))
    } == {path}


def test_open_weights_rejects_pi0(tmp_path):
    tensors = {
        key: tensor for key, tensor in convert_to_pytorch(load_pi05_tree()).items() if ".dense." not in key
    }
    with pytest.raises(AcotError, match="this is a pi0 checkpoint"):
        open_weights(write_pytorch(tmp_path, tensors | {"state_proj.weight": torch.ones(32, 32)}))


# For each weight: the input's shape, and openpi's einsums with the weight, lora_a and lora_b
LORA_EINSUMS = {
    "attn/q_einsum/w": ((64,), "d,ndh->nh", "d,ndl->nl", "nl,nlh->nh"),
    "attn/kv_einsum/w": ((64,), "d,xkdh->xkh", "d,xkdl->xkl", "xkl,xklh->xkh"),
    "attn/attn_vec_einsum/w": ((4, 16), "nh,nhd->d", "nh,nhl->l", "l,nld->d"),
    "mlp/gating_einsum": ((64,), "d,xdf->xf", "d,xdl->xl", "xl,xlf->xf"),
    "mlp/linear": ((128,), "f,fd->d", "f,fl->l", "l,ld->d"),
}


def add_lora(tree, path):
    stem, (*stack, inputs, outputs) = path[:-1] if path.endswith("/w") else f"{path}_", tree[path].shape
    update = torch.randn(*stack, inputs, 3) / 10, torch.randn(*stack, 3, outputs) / 10
    return tree | dict(zip((f"{stem}lora_a", f"{stem}lora_b"), update, strict=True)), *update


@pytest.mark.parametrize("weight", LORA_EINSUMS)
def test_map_weights_merges_lora_like_openpi(weight):
    path, (shape, weight_einsum, down_einsum, up_einsum) = f"{LAYERS}/{weight}", LORA_EINSUMS[weight]
    tree, down, up = add_lora(load_pi05_tree(), path)
    tree[path], inputs = tree[path].bfloat16(), torch.randn(shape)
    update = torch.einsum(up_einsum, torch.einsum(down_einsum, inputs, down[2]), up[2])
    expected = torch.einsum(weight_einsum, inputs, tree[path][2].float()) + update * (
        2 if "attn" in weight else 1
    )

    name, rows = {
        "attn/q_einsum/w": ("projection.qkv", slice(64)),
        "attn/kv_einsum/w": ("projection.qkv", slice(64, None)),
        "attn/attn_vec_einsum/w": ("attention_out", ...),
        "mlp/gating_einsum": ("gate_up", ...),
        "mlp/linear": ("down", ...),
    }[weight]
    merged = map_tree(tree, lora_scale=2).weights[f"backbone.layers.2.{name}.weight"].read()
    torch.testing.assert_close(merged[rows] @ inputs.flatten(), expected.flatten(), atol=2e-5, rtol=0)


def test_map_weights_lists_invalid_lora_updates():
    tree = add_lora(add_lora(load_pi05_tree(), f"{LAYERS}/mlp/linear")[0], f"{LAYERS}/attn/q_einsum_1/w")[0]
    del tree[f"{LAYERS}/mlp/linear_lora_b"]
    tree |= {f"{LAYERS}/attn/q_einsum_1/lora_b": torch.ones(6, 4, 5, 16), "orphan/lora_a": torch.ones(2, 2)}
    assert sorted(collect_errors(lambda: map_tree(tree))) == [
        f"{LAYERS}/attn/q_einsum_1/lora_a is [6, 4, 32, 3] and lora_b is [6, 4, 5, 16], "
        "whose product is not [6, 4, 32, 16]",
        f"{LAYERS}/mlp/linear_lora_b is missing",
        "orphan/lora_a is extra",
    ]
