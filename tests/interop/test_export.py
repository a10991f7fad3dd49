"""acot export, as safetensors."""

import json
import re
import shutil
import signal
import socket
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

import acot
from acot.checkpoints.manifest import TrainingDatasetInfo
from acot.config import DatasetConfig
from acot.interop import exporter
from acot.interop.export_verification import compute_plan_differences
from acot.interop.sources import open_pretrained
from acot.kernels.cpu import has_onednn
from acot.monitoring.calibration import Calibration, write_calibration
from acot.training.trainer import train
from acot.utils.signals import handle_signals
from tests.conftest import build_small_config, snapshot_files
from tests.data.builders import ARM
from tests.interop.exports import (
    make_random_requests,
    make_small_codec,
    run_model_hub,
    write_random_checkpoint,
)

CALIBRATION = Calibration(threshold=0.25, false_alarm_rate=0.1, episodes=30, source="pick")
REQUIRES_X86 = pytest.mark.skipif(not has_onednn(torch.device("cpu")), reason="int8 needs an x86 processor")
INT8 = pytest.param("int8", marks=REQUIRES_X86)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = write_random_checkpoint(tmp_path_factory.mktemp("export") / "source", make_small_codec())
    write_calibration(directory, CALIBRATION)
    return directory


@pytest.fixture
def hub(monkeypatch):
    """The real Hub client, restricted to the fake server."""
    import huggingface_hub

    with run_model_hub() as server:
        getaddrinfo = socket.getaddrinfo

        def resolve_fake_server_only(host, port, *args, **kwargs):
            assert (host, port) == server.server_address
            return getaddrinfo(host, port, *args, **kwargs)

        monkeypatch.setattr(socket, "getaddrinfo", resolve_fake_server_only)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "hf_mock")
        monkeypatch.setenv("no_proxy", "*")
        huggingface_hub.close_session()
        yield server
        huggingface_hub.close_session()


def patch_stored_tensors(monkeypatch, modify_tensor):
    convert_weights = exporter.convert_weights
    monkeypatch.setattr(
        exporter,
        "convert_weights",
        lambda *arguments: (modify_tensor(*item) for item in convert_weights(*arguments)),
    )


@pytest.mark.parametrize("precision", ["float32", "bfloat16", INT8])
def test_export_matches_source_in_its_precision(cli, source, precision):
    result = cli("export", source, "out", "--precision", precision, "--json").json()
    exported, original = acot.load("out", device="cpu"), acot.load(source, device="cpu", precision=precision)
    assert (result["difference"], exported.precision) == (0, precision)
    assert exported.monitor().threshold == (0.25 if precision == "float32" else None)
    assert (result["float32_error"] > 0) == (precision != "float32")
    for seed in range(3):
        requests = make_random_requests(original, seed)
        assert not compute_plan_differences(
            original.codec, original.plan_batch(requests), exported.plan_batch(requests)
        ).any()
    file_sizes = [(directory / "model.safetensors").stat().st_size for directory in (Path("out"), source)]
    assert file_sizes[0] < (1.01 if precision == "float32" else 0.7) * file_sizes[1]
    # Training can start from the export's rounded weights.
    pretrained_weights = open_pretrained(Path("out")).weights
    for name, weight in load_file(source / "model.safetensors").items():
        torch.testing.assert_close(pretrained_weights[name].read().float(), weight, rtol=0, atol=0.01)


def test_export_merges_lora_and_supports_fine_tuning(cli, trained_run, demonstrations, tmp_path):
    lora = {"start": trained_run, "lora": ["language", "head"], "steps": 2, "learning_rate": 0.1}
    train(build_small_config(demonstrations, tmp_path / "lora", **lora))
    assert cli("export", "lora", "out").code == 0
    files = snapshot_files(Path("out"))
    assert {file.name for file in files} == {"README.md", "checkpoint.json", "model.safetensors"}
    assert not any(str(tmp_path.parent).encode() in content for content in files.values())
    name, merged = "head.layers.0.down", load_file("out/model.safetensors")
    saved = {
        key: tensor
        for file in Path("lora").rglob("[mf]*.safetensors")
        for key, tensor in load_file(file).items()
    }
    update = saved[f"{name}.lora_up"] @ saved[f"{name}.lora_down"]
    assert update.any() and not any("lora" in key for key in merged)
    torch.testing.assert_close(merged[f"{name}.weight"], saved[f"{name}.weight"] + update)
    assert train(
        build_small_config(demonstrations, tmp_path / "again", start=tmp_path / "out", steps=1)
    ).finished


def test_export_stores_flow_steps_and_drops_threshold(cli, source):
    result = cli("export", source, "out", "--flow-steps", 5)
    policy = acot.load("out")
    assert (policy.flow_steps, policy.monitor().threshold) == (5, None)
    assert "Calibrate the export" in result.err


@pytest.mark.parametrize("precision", ["float32", INT8])
@pytest.mark.parametrize(
    "name", ["backbone.vision.heatmaps.weight", "ear.layers.2.down.weight", "iar.groups.1.out.bias"]
)
def test_export_writes_nothing_if_plans_differ(cli, source, monkeypatch, name, precision):
    patch_stored_tensors(monkeypatch, lambda key, tensor: (key, tensor.roll(1, 0) if key == name else tensor))
    result = cli("export", source, "new/out", "--precision", precision)
    assert (result.code, result.out, "plans differ from those of" in result.err) == (1, "", True)
    assert not any(Path().iterdir())


def test_export_rejects_excessive_float32_error(cli, source, monkeypatch):
    monkeypatch.setattr(exporter, "MAX_FLOAT32_ERROR", 1e-5)
    assert "Choose a higher --precision" in cli("export", source, "out", "--precision", "bfloat16").err
    assert not any(Path().iterdir())


def test_export_rejects_diverged_checkpoint(cli, tmp_path):
    write_random_checkpoint(
        tmp_path / "nan", make_small_codec(), lambda weights: weights["head.out.bias"].fill_(np.nan)
    )
    assert "not finite" in cli("export", "nan", "out").err
    assert not Path("out").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_export_writes_nothing_if_interrupted(cli, source, monkeypatch, signal_number):
    monkeypatch.setattr(exporter, "render_model_card", lambda *_: signal.raise_signal(signal_number))
    with handle_signals(signal.default_int_handler, signal.SIGINT):  # A background job ignores SIGINT.
        assert cli("export", source, "new/out").code == 130
    assert not any(Path().iterdir())


def test_export_rejects_existing_output(cli, source):
    before = snapshot_files(source)
    for output_path in (source, source / "checkpoint.json"):
        assert "nothing is overwritten" in cli("export", source, output_path).err
    assert snapshot_files(source) == before


@pytest.mark.parametrize("name", ["model.safetensors", "checkpoint.json", "monitor.json"])
def test_export_reports_corrupt_source_file(cli, source, name):
    file = shutil.copytree(source, Path("copy")) / name
    file.write_bytes(file.read_bytes()[:-9])
    assert re.search(f"{name}: the .* is corrupt", cli("export", "copy", "out").err)
    assert not Path("out").exists()


def test_load_rejects_edited_export_precision(cli, source):
    cli("export", source, "out")
    file = Path("out/checkpoint.json")
    manifest = json.loads(file.read_text())
    for edit in (manifest["export"] | {"precision": "int8"}, None):
        file.write_text(json.dumps(manifest | {"export": edit}))
        with pytest.raises(acot.AcotError, match="changed since it was saved"):
            acot.load("out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--format", "onnx", "--precision", "int8"], "use --format safetensors"),
        (["--flow-steps", 10**6], "from 1 to"),
        (["--public"], "requires --push"),
        *(
            (["--push", name], "expected hf://owner/name")
            for name in ("me/arm", "", "hf://me/a@v", "hf://datasets/me/a")
        ),
    ],
)
def test_export_rejects_invalid_options(cli, hub, source, options, message):
    result = cli("export", source, "out", *options)
    assert (result.code, message in result.err, Path("out").exists()) == (1, True, False)


def test_model_card_escapes_dataset_text(cli, tmp_path):
    texts = [
        'a\n```\n# <img src=x> "b" \\',
        "---\nlicense: mit",
        "拿起 [x](y) | *z\u2028\x85\u202e\x1b: &a {b}",
    ]
    settings = DatasetConfig(instruction=texts[0], instructions={"one": texts[1], "two": texts[2]})
    codec = make_small_codec(embodiment=replace(ARM, robot=texts[0], cameras=tuple(texts[1:])))
    write_random_checkpoint(
        tmp_path / "in", codec, datasets=[TrainingDatasetInfo(layout="", settings=settings, episodes=[])]
    )
    assert cli("export", "in", "out").code == 0
    card = Path("out/README.md").read_text(encoding="utf-8")
    _, header, _ = re.split("^---$", card, flags=re.M)
    assert set(yaml.safe_load(header)) == {"library_name", "pipeline_tag", "tags"}
    *before, block, after = re.split("^ *```.*$", card, flags=re.M)
    interface = yaml.safe_load(block)
    assert (interface["robot"], interface["cameras"], interface["instructions"]) == (
        texts[0],
        texts[1:],
        sorted(texts),
    )
    assert len(before) == 3 and not re.search("img|mit|拿", "".join([*before, after]))


@pytest.mark.parametrize("public", [[], ["--public"]])
def test_push_is_private_by_default_and_uploads_only_export(cli, hub, source, public):
    Path("out").mkdir()
    Path("out/.env").write_text("KEY=secret")
    result = cli("export", source, "out", "--push", "hf://me/arm", "--json", *public)
    assert (result.code, result.json()["pushed"]) == (0, "hf://me/arm")
    files = {
        file.name: content for file, content in snapshot_files(Path("out")).items() if file.name != ".env"
    }
    assert hub.repositories == {"me/arm": {"private": not public, "files": files}}
    assert b'acot.load("hf://me/arm")' in files["README.md"]


def test_push_validates_repository_before_export(cli, hub, source, monkeypatch):
    hub.repositories["me/arm"] = {"private": True, "files": {}}
    assert "the repository exists" in cli("export", source, "out", "--push", "hf://me/arm").err
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    assert "hf auth login" in cli("export", source, "out", "--push", "hf://me/new").err
    assert (list(hub.repositories), Path("out").exists()) == (["me/arm"], False)


def test_push_failure_deletes_repository_and_keeps_export(cli, hub, source):
    hub.failing_path = "/commit/"
    result = cli("export", source, "out", "--push", "hf://me/arm")
    assert (result.code, hub.repositories, "No storage is left" in result.err) == (1, {}, True)
    assert acot.load("out").manifest.export
