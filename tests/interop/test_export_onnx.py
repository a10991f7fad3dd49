"""acot export --format onnx. Tracing is slow, so the other architectures need ACOT_ALL_EXPORTS=1."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

import acot
from acot.checkpoints.manifest import (
    ONNX_GRAPH_FILE,
    ONNX_WEIGHTS_FILE,
    ExportInfo,
    compute_checksum,
    find_checkpoint,
    read_manifest,
)
from acot.codec.tokenizer import SubwordTokenizer
from acot.config import ModelConfig
from acot.interop import exporter
from acot.interop.export_verification import compute_plan_differences
from acot.interop.sources import open_pretrained
from tests.conftest import snapshot_files
from tests.interop.exports import (
    SMALL_MODEL,
    make_random_requests,
    make_small_codec,
    run_model_hub,
    write_random_checkpoint,
)
from tests.pretrained import train_toy_tokenizer
from tests.smolvlm.case import TINY_MODEL_DIRECTORY

ROOT = Path(__file__).parents[2]
ONNX_EXPORT = ExportInfo(format="onnx", precision="float32")
SIGLIP = {"vision_depth": 2, "vision_heads": 2, "vision_mlp": 12, "patch_size": 4, "camera_slots": 3}
ARCHITECTURES = {
    "authors": lambda: make_small_codec(
        SubwordTokenizer("sentencepiece", train_toy_tokenizer()),
        **SIGLIP | {"backbone": "pi05", "iar_reads_padding": True, "iar": "query", "state_in_prompt": True},
    ),
    "smolvlm-without-ear": lambda: make_small_codec(
        open_pretrained(TINY_MODEL_DIRECTORY).tokenizer,
        **SIGLIP | {"backbone": "smolvlm", "pixel_shuffle": 2, "ear": False, "iar": "pooling"},
    ),
    "without-iar": lambda: make_small_codec(
        tiny_vision="modulated", iar="none", agp="authors", predicts="velocity"
    ),
    "without-reasoners": lambda: make_small_codec(tiny_vision="pointers", reasoners=False, depth=1),
}
# All commands run in one process, so that modules are imported only once.
RUN_COMMANDS_SCRIPT = """
import json, sys
from acot_cli.main import app
for command in json.loads(sys.argv[1]):
    assert not (code := app(command, standalone_mode=False)) or command[0] == "serve", (command, code)
"""


@pytest.fixture(scope="module")
def source(trained_run, tmp_path_factory):
    """A checkpoint for the built-in arm, deep enough that every layer stack has a repeated layer."""
    trained = read_manifest(find_checkpoint(str(trained_run)))
    model = ModelConfig(**SMALL_MODEL, tiny_vision="pointers", predicts="rows", flow_steps=2)
    directory = tmp_path_factory.mktemp("onnx") / "source"
    return write_random_checkpoint(directory, replace(trained.codec, model=model), datasets=trained.datasets)


@pytest.fixture(scope="module")
def exported(source):
    exporter.export_policy(str(source), source.parent / "out", ONNX_EXPORT)
    return source.parent / "out"


def assert_same_plans(source, exported, flow_steps=None):
    torch_policy, onnx_policy = (
        acot.load(path, precision="float32", flow_steps=flow_steps) for path in (source, exported)
    )
    for seed in range(6):
        requests = make_random_requests(torch_policy, seed)
        expected, actual = torch_policy.plan_batch(requests), onnx_policy.plan_batch(requests)
        assert compute_plan_differences(torch_policy.codec, expected, actual).max() < 5e-4


@pytest.mark.parametrize("flow_steps", [None, 1, 3])
def test_onnx_export_matches_torch_for_random_batches(source, exported, flow_steps):
    assert_same_plans(source, exported, flow_steps)


@pytest.mark.skipif(not os.environ.get("ACOT_ALL_EXPORTS"), reason="set ACOT_ALL_EXPORTS=1")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_onnx_export_matches_torch_for_every_architecture(cli, tmp_path, name):
    write_random_checkpoint(tmp_path / "source", ARCHITECTURES[name]())
    result = cli("export", "source", "out", "--format", "onnx", "--flow-steps", 2, "--json")
    assert (result.code, result.json()["format"], "Warning" in result.err) == (0, "onnx", False)
    assert_same_plans("source", "out", 2)
    onnx.checker.check_model(f"out/{ONNX_GRAPH_FILE}", full_check=True)


def test_onnx_graph_is_standard_without_duplicates_or_local_paths(source, exported):
    onnx.checker.check_model(exported / ONNX_GRAPH_FILE, full_check=True)
    model = onnx.load(exported / ONNX_GRAPH_FILE, load_external_data=False)
    assert [opset.domain for opset in model.opset_import] == [""]
    assert [node.op_type for node in model.graph.node].count("Loop") == 2
    source_bytes = (source / "model.safetensors").stat().st_size
    assert 0.8 < (exported / ONNX_WEIGHTS_FILE).stat().st_size / source_bytes < 1
    paths = re.compile(
        b"|".join(re.escape(os.fsencode(path)) for path in (ROOT, sys.prefix, source.parent, ".py"))
    )
    assert not any(
        paths.search(content) for file, content in snapshot_files(exported).items() if file.suffix != ".data"
    )


@pytest.mark.parametrize(
    "name", ["backbone.layers.1.down.weight", "ear.out.bias", "head.layers.2.down.weight"]
)
def test_onnx_export_writes_nothing_if_plans_differ(cli, source, exported, monkeypatch, tmp_path, name):
    def copy_stale_graph(directory, *_):
        return {
            file: compute_checksum(Path(shutil.copy(exported / file, directory)))
            for file in (ONNX_GRAPH_FILE, ONNX_WEIGHTS_FILE)
        }

    write_random_checkpoint(
        tmp_path / "other", read_manifest(source).codec, lambda weights: weights[name].mul_(1.5)
    )
    monkeypatch.setattr(exporter, "_write_onnx", copy_stale_graph)
    result = cli("export", "other", "new/out", "--format", "onnx")
    assert (result.code, result.out, "plans differ from those of other" in result.err) == (1, "", True)
    assert list(Path().iterdir()) == [Path("other")]


@pytest.mark.parametrize("name", [ONNX_GRAPH_FILE, ONNX_WEIGHTS_FILE, "checkpoint.json"])
@pytest.mark.parametrize(
    "corrupt_file", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-4] + b"1234")]
)
def test_load_reports_corrupt_onnx_file(exported, tmp_path, name, corrupt_file):
    corrupt_file(shutil.copytree(exported, tmp_path / "copy") / name)
    with pytest.raises(acot.AcotError, match=f"{name}: the checkpoint is corrupt"):
        acot.load(tmp_path / "copy")


def test_onnx_export_rejects_unsupported_operations(cli, exported, monkeypatch):
    assert "supports only inference" in cli("export", exported, "again").err
    with pytest.raises(acot.AcotError, match="supports only inference"):
        open_pretrained(exported)
    with pytest.raises(acot.AcotError, match="computes in float32"):
        acot.load(exported, precision="int8")
    with pytest.raises(acot.AcotError, match="no device 'mps'"):
        acot.load(exported, device="mps")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(acot.AcotError, match=r"pip install \S+onnx"):
        acot.load(exported)


def test_onnx_export_runs_commands_without_torch(exported, demonstrations, tmp_path):
    """The export is loaded from the Hub, and so through the symlinks of its cache."""
    (tmp_path / "torch.py").write_text(
        f"open({str(tmp_path / 'imported')!r}, 'w'); raise SystemExit('torch')"
    )
    name = "hf://me/arm"
    run = ["run", "--robot", "sim", "--task", "pick the blue doll", "--max-seconds", "0.3"]
    commands = [
        ["eval", name, "--suite", "pick", "--episodes", "1", "--videos", "0", "--workers", "1"],
        ["eval", name, "--data", str(demonstrations), "--episodes", "1"],
        ["viz-ref", name, str(demonstrations)],
        [*run, "--checkpoint", name],
        [*run, "--checkpoint", name, "--dry-run"],  # It plans in another process.
        ["serve", name, "--port", "0"],
    ]
    environment = {key: value for key, value in os.environ.items() if not re.match("HF_|.*_proxy", key, re.I)}
    environment |= {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with run_model_hub() as hub:
        hub.repositories["me/arm"] = {
            "files": {file.name: data for file, data in snapshot_files(exported).items()}
        }
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "ACOT_API_KEY": ""}
        arguments = [sys.executable, "-c", RUN_COMMANDS_SCRIPT, json.dumps(commands)]
        with subprocess.Popen(
            arguments, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True
        ) as child:
            is_serving = any(line.startswith("Serving") for line in child.stdout)
            child.send_signal(signal.SIGTERM)
            child.stdout.read()
    assert (is_serving, child.returncode, (tmp_path / "imported").exists()) == (True, 0, False)
