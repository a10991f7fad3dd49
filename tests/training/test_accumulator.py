"""Compiled, captured and retried passes give the same update as an eager pass."""

import json
import logging
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from acot.errors import AcotError
from acot.model.network import Network
from acot.training.plan import TrainingPlan, read_plan
from acot.training.trainer import train
from tests.training.runs import LORA_SETTINGS, assert_same_training, build_toy_config, create_train_state


def run_steps(state, batches, step_count=2):
    """Each step's metrics, and the last gradients."""
    metrics = [state.train_step(next(batches)) for _ in range(step_count)]
    return metrics, {name: weight.grad for name, weight in state.trainable_parameters.items()}


def get_accumulator_warnings(caplog):
    source = ("acot.training.accumulator", logging.WARNING)
    return [message for name, level, message in caplog.record_tuples if (name, level) == source]


def limit_batch_size(monkeypatch, method, max_size):
    """Run out of memory after the forward pass of a larger batch."""
    original = getattr(Network, method)

    def run_limited(network, inputs, *args, **kwargs):
        result = original(network, inputs, *args, **kwargs)
        if len(inputs.state) > max_size:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    monkeypatch.setattr(Network, method, run_limited)


@pytest.fixture
def captured_passes(monkeypatch):
    """A capturer that, like CUDA's, warms up and then replays on the tensors that it captured."""
    captured = []

    def capture_graph(run_pass):
        run_pass()
        captured.append(run_pass)
        return run_pass

    monkeypatch.setattr(
        "acot.training.cuda_graphs.GraphCapturer", lambda _: SimpleNamespace(capture_graph=capture_graph)
    )
    return captured


@pytest.fixture
def set_backend(monkeypatch):
    torch.compiler.reset()
    yield lambda backend, **options: monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=backend, **options)
    )
    torch.compiler.reset()


def test_train_recovers_from_out_of_memory_and_resumes_with_smaller_plan(
    demonstrations, tmp_path, monkeypatch, caplog
):
    config = partial(build_toy_config, demonstrations, noise_draws=2)
    expected = train(config(tmp_path / "unlimited"))
    limit_batch_size(monkeypatch, "forward", 2)  # The micro-batches have sizes 2 and 3, so the second fails.
    build_limited_config = partial(config, tmp_path / "limited", micro_batch_size=3)
    result = train(build_limited_config())
    assert sum("out of memory" in message for message in caplog.messages) == 1
    assert_same_training(tmp_path / "limited", tmp_path / "unlimited")
    assert result.validation == pytest.approx(expected.validation, rel=1e-4)
    assert read_plan(build_limited_config().train) == TrainingPlan(1)

    train(build_limited_config(steps=5), resume=True)
    assert "micro-batches of 1," in caplog.messages[-2]
    record = json.loads((tmp_path / "limited/metrics.jsonl").read_text().splitlines()[-1])
    assert min(record["samples_per_second"], record["matmul_rate_fraction"]) > 0
    assert 0 < record["data_wait_fraction"] < 1


def test_validation_recovers_from_out_of_memory(demonstrations, tmp_path, monkeypatch):
    expected = train(build_toy_config(demonstrations, tmp_path / "unlimited", steps=1))
    limit_batch_size(monkeypatch, "compute_losses_and_samples", 2)
    result = train(build_toy_config(demonstrations, tmp_path / "limited", steps=1))
    assert result.validation == pytest.approx(expected.validation, rel=1e-4)


def test_graphs_give_eager_update_and_are_captured_once_per_shape(demonstrations, tmp_path, captured_passes):
    config = build_toy_config(
        demonstrations, tmp_path, {"prompt_length": 40}, micro_batch_size=2, clip_norm=0.1
    )
    state, batches = create_train_state(config, uses_cuda_graphs=True)
    state.clips_on_device = True
    torch.testing.assert_close(
        run_steps(state, batches), run_steps(*create_train_state(config)), atol=1e-5, rtol=1e-3
    )
    assert len(captured_passes) == 2  # Five samples split into 1, 2 and 2.
    for prompt_length in (20, 23, 9):
        state.train_step(next(create_train_state(config)[1]).resize_prompt(prompt_length))
    assert len(captured_passes) == 4


def test_device_side_update_skips_non_finite_loss(demonstrations, tmp_path):
    state, batches = create_train_state(build_toy_config(demonstrations, tmp_path))
    state.clips_on_device, batch = True, next(batches)
    state.train_step(batch)
    tensors = {
        "weights": state.trainable_parameters,
        "ema_weights": state.ema_weights,
        "moments": state.optimizer_state,
    }
    expected = torch.utils._pytree.tree_map(torch.clone, tensors)
    with pytest.raises(FloatingPointError, match="loss became nan"):
        state.train_step(batch._replace(time=batch.time * torch.nan))
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)
    assert state.step == 1


def test_capture_failure_falls_back_with_warning(demonstrations, tmp_path, monkeypatch, caplog):
    def capture_graph(run_pass):
        run_pass()
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(
        "acot.training.cuda_graphs.GraphCapturer", lambda _: SimpleNamespace(capture_graph=capture_graph)
    )
    config = build_toy_config(demonstrations, tmp_path)
    actual = run_steps(*create_train_state(config, uses_cuda_graphs=True))
    torch.testing.assert_close(actual, run_steps(*create_train_state(config)))
    assert [
        "capture failed: RuntimeError: operation" in message for message in get_accumulator_warnings(caplog)
    ] == [True]


def test_layers_compile_once_per_kind(demonstrations, tmp_path, set_backend):
    set_backend(counter := CompileCounterWithBackend("eager"), fullgraph=True)
    sizes = {"depth": 3, "vision_depth": 2}
    config = build_toy_config(
        demonstrations, tmp_path, sizes, batch_size=4, micro_batch_size=2, noise_draws=2, **LORA_SETTINGS
    )
    actual = run_steps(*create_train_state(config, is_compiled=True, checkpointed_layer_count=3))
    torch.testing.assert_close(actual, run_steps(*create_train_state(config)), atol=1e-5, rtol=1e-3)
    assert counter.frame_count == 4  # The vision encoder, the language model, the EAR and the head


def test_compiler_failure_raises_only_if_compile_is_true(demonstrations, tmp_path, set_backend, caplog):
    def raise_compiler_error(*_):
        raise RuntimeError("no C compiler")

    set_backend(raise_compiler_error)
    config = partial(build_toy_config, demonstrations, tmp_path)
    actual = run_steps(*create_train_state(config(), is_compiled=True))
    torch.testing.assert_close(actual, run_steps(*create_train_state(config())))
    assert ["compilation failed" in message for message in get_accumulator_warnings(caplog)] == [True]
    with pytest.raises(AcotError, match=r"train\.compile failed.*set it to false"):
        run_steps(*create_train_state(config(compile=True)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_graphs_give_eager_losses(demonstrations, tmp_path):
    losses = []
    for uses_graphs in (False, True):
        config = build_toy_config(
            demonstrations, tmp_path / str(uses_graphs), device="cuda", cuda_graphs=uses_graphs
        )
        result = train(config)
        assert read_plan(config.train).uses_cuda_graphs == uses_graphs
        losses.append(result.validation)
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
