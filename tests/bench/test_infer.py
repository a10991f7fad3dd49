import pytest

from acot.bench import hardware, infer
from acot.checkpoints.tensor_io import build_meta_network
from acot_cli.bench import find_benchmark_target


@pytest.fixture(autouse=True)
def small_matmul(monkeypatch):
    monkeypatch.setattr(hardware, "CPU_MATMUL_SHAPE", (16, 64, 64))


def test_bench_infer_times_checkpoint_by_stage(cli, trained_run):
    result = cli(
        "bench", "infer", trained_run, "--plans=1", "--flow-steps=1", "--device=cpu", "--json"
    ).json()
    assert (result["precision"], result["device"], result["flow_steps"]) == ("float32", "cpu", 1)
    assert list(result["stages_ms"]) == ["codec", "vision", "language", "iar", "ear", "head"]
    assert 0 < sum(result["stages_ms"].values()) <= result["median_ms"]
    assert result["peak_memory_bytes"] > 4 * result["parameters"] > 0


def test_bench_infer_uses_embodiment_of_config_data(cli, demonstrations, tmp_path):
    (tmp_path / "my.toml").write_text(
        f'[data]\npath = "{demonstrations}"\ncameras = ["wrist"]\n[model]\near = false'
    )
    output = cli(
        "bench", "infer", "my.toml", "--plans=1", "--precision=bfloat16", "--batch=2", "--samples=2"
    ).out
    assert "random, in bfloat16" in output
    assert "Cameras: 1 " in output
    assert " ear " not in output


def test_count_flops_matches_pi05_formula():
    codec = find_benchmark_target(
        "pi05", ["model.depth=2", "model.vision_depth=1", "model.reasoners=false"]
    ).codec
    inputs = infer._encode_requests(codec, infer._build_requests(codec, 1, 1))
    vision = 512 * (1152 * (4 * 1152 + 2 * 4304 + 588 + 2048) + 2 * 256 * 1152)
    language = 532 * 2048 * (2560 + 2048 + 3 * 16384 + 2 * 532 + 512)
    head = 10 * 10 * 2 * (1024 * (2560 + 2048 + 3 * 4096) + 2 * 542 * 2048)
    flops = infer.count_flops(build_meta_network(codec), inputs, 1, 10)
    assert flops == pytest.approx(2 * (vision + language + head), rel=0.0003)


def test_bench_infer_rejects_oversized_model_before_building(cli, monkeypatch):
    monkeypatch.setattr(hardware, "get_available_memory", lambda _: 8e9)
    monkeypatch.setattr(infer, "TorchSampler", None)
    result = cli("bench", "infer", "pi05", "--precision=float32", "--device=cpu")
    assert result.code == 1
    assert "has 8.0 GB free. Choose a lower --precision" in result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["pi5"], "pi05"),
        (["so101"], "no checkpoint, config or model template"),
        (["absent.toml"], "no such config"),
        (["tiny", "--precision=int4"], "Choose from: auto, float32, bfloat16, fp8, int8"),
        (["tiny", "--flow-steps=100000"], "flow_steps must be"),
    ],
)
def test_bench_infer_rejects_invalid_arguments(cli, arguments, message):
    result = cli("bench", "infer", *arguments)
    assert result.code == 1
    assert message in result.err
