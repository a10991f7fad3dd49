"""`acot import`, and training from the same sources."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import acot
from acot.checkpoints.manifest import find_checkpoint, read_manifest
from acot.data.dataset import open_dataset
from acot.envs.pick import TASKS
from acot.envs.record import record_demonstrations
from acot.interop.import_options import RECIPES
from acot.interop.sources import open_pretrained
from acot.training.trainer import train
from tests.conftest import SHARED, build_small_config, snapshot_files
from tests.golden.cases import COMMITTED_VECTORS, GoldenCase
from tests.interop.sources import load_and_plan, write_lerobot, write_statistics
from tests.interop.test_weights import add_lora
from tests.networks import load_stored_network
from tests.pretrained import LAYERS, load_pi05_tree, train_toy_tokenizer, write_orbax, write_pytorch

LIBERO_OPTIONS = ("--recipe", "pi05_libero")


def run_import(cli, source, *options):
    result = cli("import", source, "out", *options, "--json")
    assert result.code == 0, result.err
    return read_manifest(find_checkpoint("out")).codec


def run_failing_import(cli, tmp_path, *arguments):
    before = set(tmp_path.rglob("*"))
    result = cli("import", *arguments)
    assert (result.code, result.out, set(tmp_path.rglob("*"))) == (1, "", before)
    return result.err


def parse_missing_options(message):
    return [line.split()[0] for line in message.splitlines() if line.startswith("  --")]


def assert_matches_golden(checkpoint, name):
    case = GoldenCase(name)
    case.network = load_stored_network(checkpoint)
    actions, reference = case.sample()
    torch.testing.assert_close(actions, case.expected["sampled_actions"], atol=5e-3, rtol=0)
    if case.config.ear:
        torch.testing.assert_close(reference, case.expected["sampled_coarse_actions"], atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("directory", "recipe", "cases"),
    [("acot_full", "acot_libero", ["full", "full_padded"]), ("pi05", "pi05_libero", ["pi05"])],
)
def test_import_reproduces_golden_samples_from_orbax(cli, tmp_path, monkeypatch, directory, recipe, cases):
    if not (source := SHARED / "golden/checkpoints" / directory).is_dir():
        pytest.skip("the recorded checkpoints are not beside this checkout")
    monkeypatch.setattr("tests.golden.cases.VECTORS", SHARED / "golden")
    (tmp_path / "tokenizer.model").write_bytes(train_toy_tokenizer())
    run_import(cli, source, "--recipe", recipe, "--tokenizer", "tokenizer.model")
    for name in cases:
        assert_matches_golden("out", name)


def test_import_preserves_acot_vla_samples_dtypes_and_padding(cli, acot_vla, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.golden.cases.VECTORS", COMMITTED_VECTORS)
    result = cli("import", acot_vla / "params", "out", "--recipe", "acot_libero", "--json").json()
    assert result.items() >= {"format": "Orbax", "ear": True, "iar": "downsample", "action_dim": 7}.items()
    assert result["unused"] == ["PaliGemma/llm/final_norm/scale"]
    assert_matches_golden("out", "full_padded")
    stored = load_file("out/model.safetensors")
    assert stored["backbone.layers.0.gate_up.weight"].dtype == torch.bfloat16
    assert stored["head.layers.0.gate_up.weight"].dtype == torch.float32
    codec = read_manifest(tmp_path / "out").codec
    images, image_mask, tokens, *_ = codec.encode_inputs(
        np.ones((1, 2, 224, 224, 3), np.uint8), np.zeros((1, 8)), ["go"]
    )
    assert (image_mask.tolist(), images[0, 2].max(), tokens.shape) == ([[True, True, False]], 0, (1, 200))
    plan = load_and_plan("out")
    assert (plan.actions.shape, plan.reference_steps.tolist()) == ((10, 7), [*range(0, 30, 2)])


def test_import_merges_lora(cli, tmp_path):
    tree, down, up = add_lora(load_pi05_tree(), f"{LAYERS}/attn/q_einsum_1/w")
    write_statistics(write_orbax(tmp_path / "lora", tree) / "assets")
    (tmp_path / "lora/tokenizer.model").write_bytes(train_toy_tokenizer())
    assert (
        cli("import", "lora", "out", *LIBERO_OPTIONS, "--lora-scale", 3, "--json").json()["merged_lora"] == 2
    )
    first_head = load_file("out/model.safetensors")["head.layers.1.projection.qkv.weight"][:16]
    torch.testing.assert_close(
        first_head.T, tree[f"{LAYERS}/attn/q_einsum_1/w"][1, 0] + 3 * down[1, 0] @ up[1, 0]
    )


def test_import_is_self_contained(cli, pi05, tmp_path):
    run_import(cli, pi05, *LIBERO_OPTIONS, "--flow-steps", 2)
    expected = load_and_plan("out").actions
    shutil.rmtree(pi05)
    assert (load_and_plan(shutil.move("out", tmp_path / "elsewhere")).actions == expected).all()
    assert str(tmp_path) not in (tmp_path / "elsewhere/checkpoint.json").read_text()


def test_import_lists_all_missing_options(cli, acot_vla, pi05, tmp_path):
    common = ["--normalization", "--state-in-prompt", "--action-horizon", "--cameras", "--relative", "--fps"]
    assert parse_missing_options(run_failing_import(cli, tmp_path, pi05, "out")) == common
    padded = [
        "--prompt-state-width",
        "--state-dim",
        "--action-dim",
        "--reference-horizon",
        "--reference-stride",
        "--adapt-to-pi",
    ]
    assert sorted(parse_missing_options(run_failing_import(cli, tmp_path, acot_vla, "out"))) == sorted(
        common + padded
    )
    (pi05 / "config.json").write_text('{"action_dim": 32, "action_horizon": 4, "precision": "float32"}')
    options = "--normalization mean_std --state-in-prompt --cameras a,b --relative 0-2,5 --fps 30"
    codec = run_import(cli, pi05, *options.split())
    assert (codec.model.action_horizon, codec.model.state_in_prompt, codec.embodiment.fps) == (4, True, 30)
    assert (codec.embodiment.cameras, codec.relative) == (("a", "b"), {0: 0, 1: 1, 2: 2, 5: 5})


def test_import_selects_statistics_by_assets_option(cli, pi05, tmp_path):
    write_statistics(pi05 / "assets/droid", action_dim=8)
    assert "the statistics to use, one of: droid, owner/libero" in run_failing_import(
        cli, tmp_path, pi05, "out", *LIBERO_OPTIONS
    )
    assert "Did you mean 'droid'" in run_failing_import(
        cli, tmp_path, pi05, "out", *LIBERO_OPTIONS, "--assets", "driod"
    )
    assert run_import(cli, pi05, "--recipe", "pi05_droid", "--assets", "droid").embodiment.action_dim == 8
    shutil.move(pi05 / "assets", "moved")
    assert "the checkpoint has no statistics" in run_failing_import(
        cli, tmp_path, pi05, "other", *LIBERO_OPTIONS
    )
    assert cli("import", pi05, "other", *LIBERO_OPTIONS, "--assets", "moved/owner/libero").code == 0


@pytest.mark.parametrize("method", ["mean_std", "quantile"])
@pytest.mark.parametrize("padded", [False, True])
def test_import_preserves_openpi_normalization(cli, pi05, method, padded):
    statistics = write_statistics(pi05 / "assets/owner/libero", padded=padded)
    codec = run_import(cli, pi05, *LIBERO_OPTIONS, "--normalization", method, "--relative", "0-5")

    def normalize_like_openpi(values, columns):
        if method == "mean_std":
            return (values - columns["mean"]) / (columns["std"] + 1e-6)
        return (values - columns["q01"]) / (columns["q99"] - columns["q01"] + 1e-6) * 2 - 1

    state = np.random.default_rng(0).normal(0, 30, (1, 8))
    actions = np.random.default_rng(1).normal(size=(1, 3, 7))
    encoded = codec.encode_inputs(np.zeros((1, 2, 224, 224, 3), np.uint8), state, ["go"])[-1]
    np.testing.assert_allclose(encoded, normalize_like_openpi(state, statistics["state"]), rtol=1e-6)
    offsets = actions - np.append(state[0, :6], 0)
    encoded = codec.encode_actions("actions", actions, state)[..., :7]
    np.testing.assert_allclose(encoded, normalize_like_openpi(offsets, statistics["actions"]), rtol=1e-6)


def test_import_validates_prompt_state_padding(cli, pi05, tmp_path):
    write_statistics(pi05 / "assets/owner/libero", padded=True)
    options = (*LIBERO_OPTIONS, "--state-in-prompt", "--prompt-state-width", 32)
    # Quantile normalization maps the padding to -1.
    assert "Pass --state-dim 32" in run_failing_import(cli, tmp_path, pi05, "out", *options)
    codec = run_import(cli, pi05, *options, "--normalization", "mean_std")
    assert codec.tokenizer.backend.decode(codec.encode_prompt("go", np.ones(8))).count(" 128") == 24


def test_import_uses_openpi_statistics_if_lerobot_has_none(cli, pi05, tmp_path):
    write_lerobot(pi05)
    for file in pi05.glob("policy_*"):
        file.unlink()
    shutil.move(pi05 / "assets", "assets")
    assert "--assets" in parse_missing_options(run_failing_import(cli, tmp_path, pi05, "out"))
    options = (pi05, "out", "--assets", "assets/owner/libero/norm_stats.json")
    message = run_failing_import(cli, tmp_path, *options)
    assert parse_missing_options(message) == ["--normalization", "--relative", "--fps"]


def normalize_like_lerobot(mode, values, columns):
    if mode in ("IDENTITY", "MEAN_STD"):
        return values if mode == "IDENTITY" else (values - columns["mean"]) / (columns["std"] + 1e-8)
    low, high = {"MIN_MAX": ("min", "max"), "QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90")}[mode]
    span = columns[high] - columns[low]
    return 2 * (values - columns[low]) / np.where(span == 0, 1e-8, span) - 1


@pytest.mark.parametrize(
    "modes",
    [
        ("QUANTILES", "MEAN_STD"),
        ("MEAN_STD", "QUANTILES"),
        ("MIN_MAX", "IDENTITY"),
        ("IDENTITY", "QUANTILE10"),
    ],
)
def test_import_preserves_lerobot_normalization_and_prompt(cli, pi05, modes):
    statistics = write_lerobot(pi05, *modes)
    codec, state_statistics = run_import(cli, pi05, "--fps", 30), statistics["observation.state"]
    # States at the range's bounds. The constant dimension equals its statistic, or is 3e-9 above it.
    states = np.stack(
        [
            state_statistics["q01"],
            state_statistics["min"],
            state_statistics["mean"],
            state_statistics["q90"] + 3e-9,
        ]
    )
    _, _, tokens, mask, encoded = codec.encode_inputs(
        np.zeros((4, 2, 224, 224, 3), np.uint8), states, ["a_b"] * 4
    )
    expected = normalize_like_lerobot(modes[0], states, state_statistics)
    np.testing.assert_allclose(encoded, expected, atol=1e-6)
    for ids, valid, state in zip(tokens, mask, expected, strict=True):
        bins = " ".join(map(str, np.digitize(state, np.linspace(-1, 1, 257)[:-1]) - 1))
        assert codec.tokenizer.backend.decode(ids[valid].tolist()) == f"Task: a b, State: {bins};\nAction: "
    actions = np.stack([statistics["action"]["q10"], statistics["action"]["max"] + 2e-8])[None]
    encoded = codec.encode_actions("actions", actions, states[:1])[..., :7]
    np.testing.assert_allclose(
        encoded, normalize_like_lerobot(modes[1], actions, statistics["action"]), atol=1e-6
    )


def test_import_needs_only_fps_for_lerobot(cli, pi05, tmp_path):
    names = [*"abcdef", "Gripper.pos"]
    steps = {
        "relative_actions_processor": {"enabled": True, "exclude_joints": ["gripper"], "action_names": names},
        "rename_observations_processor": {
            "rename_map": {"hand": "observation.images.wrist", "above": "observation.images.top"}
        },
    }
    write_lerobot(pi05, steps=steps, action_feature_names=names)
    assert parse_missing_options(run_failing_import(cli, tmp_path, pi05, "out")) == ["--fps"]
    codec = run_import(cli, pi05, "--fps", 30)
    model, embodiment = codec.model, codec.embodiment
    assert (model.action_horizon, model.flow_steps, model.prompt_length, embodiment.state_dim) == (
        12,
        3,
        90,
        8,
    )
    assert (embodiment.cameras, embodiment.actions[6].kind) == (("above", "hand"), "gripper")
    assert list(codec.relative) == [*range(6)]
    assert load_and_plan("out").actions.shape == (12, 7)


def test_import_lists_missing_options_for_older_lerobot(cli, pi05, tmp_path):
    renaming = {"rename_observations_processor": {"rename_map": {"above": "observation.images.top"}}}
    write_lerobot(pi05, steps=renaming, use_relative_actions=None)
    message = run_failing_import(cli, tmp_path, pi05, "out")
    assert parse_missing_options(message) == ["--prompt-state-width", "--cameras", "--fps"]
    codec = run_import(cli, pi05, "--prompt-state-width", 32, "--cameras", "above", "--fps", 0)
    assert codec.tokenizer.backend.decode(codec.encode_prompt("go", np.ones(8))).count(" 128") == 24


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"type": "smolvla"}, "the policy type is 'smolvla'"),
        ({"use_visual_memory": True}, "use_visual_memory is true"),
        ({"max_period": 10}, "max_period must be"),
        ({"chunk_size": "many"}, "config.json: chunk_size"),
        ({"steps": {"crop_processor": {}}}, "unsupported processor steps: crop_processor"),
        ({"state_mode": "LOG"}, "unsupported normalization"),
    ],
)
def test_import_rejects_unsupported_lerobot_config(cli, pi05, tmp_path, changes, cause):
    write_lerobot(pi05, **changes)
    assert cause in run_failing_import(cli, tmp_path, pi05, "out", "--fps", 30)


def test_import_rejects_peft_adapter(cli, pi05, tmp_path):
    (pi05 / "adapter_config.json").write_text("{}")
    assert "merge_and_unload" in run_failing_import(cli, tmp_path, pi05, "out", *LIBERO_OPTIONS)
    with pytest.raises(acot.AcotError, match="PEFT adapter"):
        open_pretrained(pi05)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--recipe pi05_librro", "Did you mean 'pi05_libero'"),
        ("--action-horizon 0", "--action-horizon: "),
        ("--fps nan", "--fps: "),
        ("--cameras a,a", "listed twice"),
        ("--cameras a,", "--cameras: "),
        ("--action-dim 9", "--action-dim is 9"),
        ("--relative 5-7", "--relative: '5-7' is not within 0-6"),
        ("--relative 6 --state-dim 4", "index 6 is out of range"),
        ("--state-in-prompt --prompt-state-width 4", "the state has 8 values"),
    ],
)
def test_import_rejects_invalid_options(cli, pi05, tmp_path, options, cause):
    recipe = () if "--recipe" in options else LIBERO_OPTIONS
    assert cause in run_failing_import(cli, tmp_path, pi05, "out", *recipe, *options.split())


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("model.safetensors", "truncated", "invalid or truncated safetensors file"),
        ("tokenizer.model", "<html>", "tokenizer.model: this is not PaliGemma's"),
        ("checkpoint.json", "{}", "already an acot checkpoint"),
        ("assets/owner/libero/norm_stats.json", "{", "norm_stats.json: "),
        ("assets/owner/libero/norm_stats.json", '{"norm_stats": {}}', "no statistics of state"),
        (
            "assets/owner/libero/norm_stats.json",
            '{"norm_stats": {"state": {"mean": [NaN]}}}',
            "must be finite",
        ),
    ],
)
def test_import_reports_corrupt_file(cli, pi05, tmp_path, name, content, cause):
    (pi05 / name).write_text(content)
    assert cause in run_failing_import(cli, tmp_path, pi05, "out", *LIBERO_OPTIONS)


def test_import_never_overwrites_or_leaves_partial_output(cli, pi05, tmp_path):
    before = snapshot_files(pi05)
    assert "nothing is overwritten" in run_failing_import(cli, tmp_path, pi05, pi05, *LIBERO_OPTIONS)
    assert "must be a local directory" in run_failing_import(
        cli, tmp_path, pi05, "gs://bucket/out", *LIBERO_OPTIONS
    )
    assert "no such directory" in run_failing_import(cli, tmp_path, "absent", "out")
    assert "this is not a pi0.5" in run_failing_import(cli, tmp_path, pi05 / "assets", "out")
    assert snapshot_files(pi05) == before
    tensors = load_file(pi05 / "model.safetensors")
    write_pytorch(pi05, tensors | {"action_out_proj.bias": torch.ones(32, dtype=torch.int8)})
    assert "Quantized weights" in run_failing_import(cli, tmp_path, pi05, "new/out", *LIBERO_OPTIONS)


def test_import_validates_options_before_gcs_weight_download(cli, storage, acot_vla, tmp_path):
    storage.upload_directory(acot_vla, "openpi-assets/run")
    storage.objects["openpi-assets/run/train_state/d/0"] = b"optimizer"
    tokenizer = storage.objects.pop("openpi-assets/run/tokenizer.model")
    name, recipe = "gs://openpi-assets/run/params", ("--recipe", "acot_libero")
    assert "--reference-stride" in parse_missing_options(run_failing_import(cli, tmp_path, name, "out"))
    message = run_failing_import(cli, tmp_path, name, "out", *recipe)
    assert all(fragment in message for fragment in ("paligemma_tokenizer.model", "gated", "--tokenizer"))
    assert {key.rpartition("/")[2] for key, _ in storage.downloads} == {"_METADATA", "norm_stats.json"}

    storage.objects["big_vision/paligemma_tokenizer.model"] = tokenizer
    assert run_import(cli, name, *recipe).tokenizer.content == tokenizer
    assert not any("train_state" in key for key, _ in storage.downloads)
    storage.status = 503
    weights = open_pretrained(Path(name)).weights
    assert torch.equal(weights["ear.out.weight"].read(), load_file("out/model.safetensors")["ear.out.weight"])


def test_import_validates_options_before_hub_weight_download(
    cli, pi05, tmp_path, tmp_path_factory, monkeypatch
):
    from huggingface_hub.utils import filter_repo_objects

    write_lerobot(pi05)
    snapshot_directory = tmp_path_factory.mktemp("hub")

    def download_snapshot(name, allow_patterns, **_):
        files = [file.name for file in {"me/arm": pi05}[name].iterdir() if file.is_file()]
        for file in filter_repo_objects(files, allow_patterns=allow_patterns):
            shutil.copy(pi05 / file, snapshot_directory)
        return snapshot_directory

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    assert parse_missing_options(run_failing_import(cli, tmp_path, "hf://me/arm", "out")) == ["--fps"]
    assert not (snapshot_directory / "model.safetensors").exists()
    assert run_import(cli, "hf://me/arm", "--fps", 30).model.action_horizon == 12


def test_import_prefers_bundled_lerobot_tokenizer(cli, pi05, tmp_path):
    tokens = ["<pad>", "<eos>", "<bos>", "\n", "g", "o", "go"]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    saved = {
        "version": "1.0",
        "padding": {"strategy": {"Fixed": 200}, "direction": "Right", "pad_id": 0, "pad_token": "<pad>"},
        "added_tokens": [{"id": 512, "content": "<image>"} | flags],  # An id equal to the embedding size
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": [["g", "o"]],
        },
    }
    (pi05 / "tokenizer").mkdir()
    (pi05 / "tokenizer/tokenizer.json").write_text(json.dumps(saved))
    shutil.move(pi05 / "tokenizer.model", "other.model")
    assert (
        "--tokenizer is not used"
        in cli("import", pi05, "out", *LIBERO_OPTIONS, "--tokenizer", "other.model").err
    )
    assert read_manifest(tmp_path / "out").codec.encode_prompt("go", np.zeros(8)) == [2, 6, 3]
    (pi05 / "tokenizer/tokenizer.json").write_text(json.dumps(saved).replace("<bos>", "<s>"))
    assert "this is not PaliGemma's" in run_failing_import(cli, tmp_path, pi05, "again", *LIBERO_OPTIONS)


def test_import_rejects_tokenizer_larger_than_embedding(cli, pi05, tmp_path):
    tensors = load_file(pi05 / "model.safetensors")
    write_pytorch(
        pi05, {key: tensor[:100] if "lm_head" in key else tensor for key, tensor in tensors.items()}
    )
    assert "but the weights embed 100" in run_failing_import(cli, tmp_path, pi05, "out", *LIBERO_OPTIONS)


def test_import_help_lists_every_recipe(cli):
    text = cli("import", "--help").out
    assert all(name in text for name in RECIPES)


@pytest.fixture(scope="module")
def episode(tmp_path_factory):
    directory = tmp_path_factory.mktemp("episode")
    record_demonstrations("pick", TASKS, directory, range(1), seed=0)
    return directory


def train_one_step(data, start, output_directory):
    config = build_small_config(
        data, output_directory, steps=1, batch_size=1, start=start, learning_rate=1e-9, workers=0
    )
    train(config)
    network = load_stored_network(output_directory)
    return network.config, dict(network.state_dict())


def test_train_initializes_ear_from_pi05_head(pi05, episode, tmp_path):
    shutil.rmtree(pi05 / "assets")
    model, trained = train_one_step(episode, pi05, tmp_path / "run")
    assert (model.backbone, model.ear, model.iar, model.depth) == ("pi05", True, "downsample", 3)
    for name, weight in open_pretrained(pi05).weights.items():
        for target_name in {name, name.replace("head.", "ear.", 1) if name.startswith("head.") else name}:
            torch.testing.assert_close(trained[target_name], weight.read(), atol=1e-6, rtol=0)


def test_import_supports_evaluation_and_fine_tuning(cli, pi05, episode, tmp_path):
    embodiment = open_dataset(episode).embodiment
    wide_statistics = {"q01": [-3] * 32, "q99": [3] * 32}
    (pi05 / "assets/owner/libero/norm_stats.json").write_text(
        json.dumps({"norm_stats": {"state": wide_statistics, "actions": wide_statistics}})
    )
    options = f"--cameras {embodiment.cameras[0]} --state-dim {embodiment.state_dim}"
    options += f" --action-dim {embodiment.action_dim}"
    run_import(cli, pi05, *LIBERO_OPTIONS, *options.split(), "--flow-steps", 1)
    result = cli("eval", "out", "--data", episode, "--json")
    assert result.code == 0, result.err
    assert result.json()["action_rmse"] > 0
    model, trained = train_one_step(episode, tmp_path / "out", tmp_path / "run")
    start = load_file("out/model.safetensors")["head.out.weight"]
    torch.testing.assert_close(trained["ear.out.weight"], start, atol=1e-6, rtol=0)
    assert model.iar == "downsample"
