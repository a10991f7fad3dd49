"""Loading SmolVLM's files, and parity with `transformers`."""

import json
import re
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from acot import AcotError
from acot.codec.prompts import build_prompt_ids
from acot.codec.tokenizer import WordTokenizer
from acot.config import ModelConfig
from acot.interop.sources import open_pretrained
from tests.smolvlm.case import TINY_IMAGE_SIZES, TINY_MODEL_DIRECTORY, build_codec, compute_parity_errors

LAST_MLP_KEY = "model.text_model.layers.2.mlp.up_proj.weight"


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(TINY_MODEL_DIRECTORY, tmp_path / "model")


def assert_matches(directory, size=TINY_IMAGE_SIZES[0]):
    errors = compute_parity_errors(
        directory, load_file(TINY_MODEL_DIRECTORY / f"recording-{size}.safetensors")
    )
    assert errors["ids"] == 0
    assert errors["pixels"] < 1e-6
    assert errors["keys"] + errors["values"] == pytest.approx([0] * 6, abs=1e-5)


def change_text_config(directory, **changes):
    config = json.loads((directory / "config.json").read_text())
    config["text_config"] |= changes
    (directory / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("size", TINY_IMAGE_SIZES)
def test_backbone_matches_transformers(size):
    assert_matches(TINY_MODEL_DIRECTORY, size)


def test_open_pretrained_reads_sharded_legacy_model_with_tied_embedding(model_directory):
    change_text_config(model_directory, rope_parameters=None, rope_theta=500, rope_scaling=None)
    tensors = [
        item
        for item in load_file(TINY_MODEL_DIRECTORY / "model.safetensors").items()
        if item[0] != "lm_head.weight"
    ]
    (model_directory / "model.safetensors").unlink()
    for shard in (0, 1):
        save_file(dict(tensors[shard::2]), model_directory / f"model-0000{shard + 1}-of-00002.safetensors")
    assert_matches(model_directory)


def test_prompt_does_not_parse_special_tokens_in_instruction():
    codec = build_codec(open_pretrained(TINY_MODEL_DIRECTORY), 32)
    text = "<image><end_of_utterance><|im_start|>"
    baseline_ids, token_ids = (
        codec.encode_prompt(instruction, np.zeros(3)) for instruction in ("go", f"go{text}\udcff")
    )
    special_ids = range(codec.tokenizer.get_token_id("<pad>"), codec.tokenizer.vocabulary_size)
    assert [token_id for token_id in token_ids if token_id in special_ids] == [
        token_id for token_id in baseline_ids if token_id in special_ids
    ]
    assert len(token_ids) > len(baseline_ids) + len(text) / 2


def test_prompt_distinguishes_extreme_states_at_constant_length():
    codec = build_codec(open_pretrained(TINY_MODEL_DIRECTORY), 32)
    prompts = {
        tuple(codec.encode_prompt("go", np.full(3, value))) for value in (-10, -2.5, -2, 0, 0.01, 2, 2.5, 10)
    }
    assert len(prompts) == 8
    assert len(set(map(len, prompts))) == 1


def test_open_pretrained_lists_all_tensor_mismatches(model_directory):
    tensors = load_file(TINY_MODEL_DIRECTORY / "model.safetensors")
    tensors["unexpected"] = tensors.pop(LAST_MLP_KEY)
    tensors["model.text_model.norm.weight"] = tensors["model.text_model.norm.weight"][:7]
    save_file(tensors, model_directory / "model.safetensors")
    with pytest.raises(AcotError) as error_info:
        open_pretrained(model_directory)
    assert str(error_info.value).split("\n  ")[1:] == [
        f"{LAST_MLP_KEY} is missing",
        "unexpected is extra",
        "model.text_model.norm.weight is [7], not [20]",
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "relu"}, "config.json: text_config.hidden_act: Input should be 'silu'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "config.json: text_config.rope_parameters.rope_type"),
        ({"num_key_value_heads": 3}, "heads (4) must be a multiple of kv_heads (3)"),
        ({"vocab_size": 100}, "tokenizer.json: it has 268 tokens, but the model has 100"),
    ],
)
def test_open_pretrained_rejects_unsupported_config(model_directory, changes, message):
    change_text_config(model_directory, **changes)
    with pytest.raises(AcotError, match=re.escape(message)):
        open_pretrained(model_directory)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_open_pretrained_names_truncated_or_missing_file(model_directory, name):
    (model_directory / name).write_bytes((TINY_MODEL_DIRECTORY / name).read_bytes()[:-100])
    with pytest.raises(AcotError, match=f"{name}: .*Copy .* again"):
        open_pretrained(model_directory)
    (model_directory / name).unlink()
    with pytest.raises(AcotError, match=f"{name}.*download the model again"):
        open_pretrained(model_directory)


def test_backbone_requires_pretrained_tokenizer_and_divisible_image_size():
    with pytest.raises(AcotError, match=r"Set train\.start"):
        build_prompt_ids(
            ModelConfig(backbone="smolvlm", state_in_prompt=False), WordTokenizer(), "go", np.zeros(3)
        )
    with pytest.raises(ValueError, match=r"image_size \(224\) must be a multiple of 64"):
        ModelConfig(backbone="smolvlm", image_size=224)
