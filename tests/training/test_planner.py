"""Selection of the training plan, on simulated devices."""

import weakref
from dataclasses import replace
from functools import cache
from importlib.resources import files

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from acot.bench.target import open_benchmark_target
from acot.bench.train import count_flops, make_synthetic_batch
from acot.checkpoints.tensor_io import build_meta_network
from acot.config import TrainConfig, load_config
from acot.errors import AcotError
from acot.training import memory
from acot.training.cost_model import CostModel
from acot.training.device_throughput import DeviceThroughput
from acot.training.distributed import DistributedContext
from acot.training.finetuning import configure_finetuning
from acot.training.plan import PLAN_FILE, TrainingPlan, read_plan, round_prompt_length, write_plan
from acot.training.planner import TrainingPlanner
from tests.training.runs import LORA_SETTINGS, build_toy_config, create_train_state

CUDA = torch.device("cuda", 0)


@cache
def build_template(name):
    target = open_benchmark_target(files("acot_templates") / f"{name}.toml", is_template=True)
    dtype = torch.float32 if name == "tiny" else torch.bfloat16
    network = configure_finetuning(build_meta_network(target.codec), target.config.train, dtype)
    return target, network, dtype, make_synthetic_batch(target.codec, target.config, 1)


@pytest.fixture
def make_planner(monkeypatch):
    def create_planner(name, gigabytes, device=CUDA, **settings):
        target, network, dtype, batch = build_template(name)
        monkeypatch.setattr(
            "acot.training.planner.measure_device_throughput", lambda *_: DeviceThroughput(8e14, 3e12)
        )
        monkeypatch.setattr("acot.training.planner.get_available_memory", lambda _: gigabytes * 10**9)
        return TrainingPlanner(
            network,
            target.config.train.model_copy(update=settings),
            DistributedContext(device),
            dtype,
            batch,
        )

    return create_planner


def test_planner_trades_speed_for_memory(make_planner):
    seconds = []
    for gigabytes in (160, 80, 40, 24, 20):
        planner = make_planner("pi05", gigabytes)
        plan = planner.select_plan(5000)
        assert planner.has_enough_memory(plan)
        assert plan.is_compiled
        assert (plan.checkpointed_layer_count == 0) == (gigabytes >= 40)
        seconds.append(planner.estimate_step_seconds(plan))
    assert seconds == sorted(seconds)


def test_planner_returns_smallest_plan_when_nothing_fits(make_planner):
    planner = make_planner("pi05", 8)
    plan = planner.select_plan(5000)
    assert (plan.micro_batch_size, plan.checkpointed_layer_count) == (1, 27 + 17 + 2 * 18)
    assert not planner.has_enough_memory(plan)


def test_planner_respects_explicit_settings(make_planner):
    settings = {"micro_batch_size": 5, "compile": False, "cuda_graphs": False}
    plan = make_planner("pi05", 80, activation_checkpointing=True, **settings).select_plan(5000)
    assert plan == TrainingPlan(5, 80)
    plan = make_planner("pi05", 24, activation_checkpointing=False).select_plan(5000)
    assert plan.checkpointed_layer_count == 0


def test_planner_compiles_only_long_cuda_runs(make_planner):
    assert not make_planner("pi05", 80).select_plan(20).is_compiled
    assert make_planner("pi05", 80, compile=True).select_plan(20).is_compiled
    assert make_planner("tiny", 80).select_plan(5000) == TrainingPlan(32, uses_cuda_graphs=True)
    assert make_planner("tiny", 80, torch.device("cpu")).select_plan(10**9) == TrainingPlan(32)


def test_planner_keeps_previous_plan_only_if_it_fits(make_planner):
    small, large = (make_planner("pi05", gigabytes) for gigabytes in (24, 80))
    small_plan, large_plan = small.select_plan(5000), large.select_plan(5000)
    assert large.select_plan(5000, small_plan) == replace(small_plan, uses_cuda_graphs=True) != large_plan
    assert small.select_plan(5000, large_plan) == small_plan


def test_reduce_memory_ends_at_smallest_plan():
    plans = [TrainingPlan(12, uses_cuda_graphs=True)]
    while plan := plans[-1].reduce_memory(24, 7):
        plans.append(plan)
    assert [plan.micro_batch_size for plan in plans] == [12, 6, 3, 1, 1, 1]
    assert plans[-2:] == [replace(plans[-1], uses_cuda_graphs=True), TrainingPlan(1, 7)]


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"settings": {}, "plan": {"size": 4}}'])
def test_read_plan_ignores_corrupt_file(tmp_path, text):
    (tmp_path / PLAN_FILE).write_text(text)
    assert read_plan(TrainConfig(out=tmp_path)) is None


def test_read_plan_ignores_plan_of_other_settings(tmp_path):
    write_plan(TrainConfig(out=tmp_path, micro_batch_size=2), TrainingPlan(2))
    assert read_plan(TrainConfig(out=tmp_path, micro_batch_size=2, steps=7)) == TrainingPlan(2)
    assert read_plan(TrainConfig(out=tmp_path)) is None


def test_round_prompt_length_gives_few_lengths():
    assert {round_prompt_length(length, 70) for length in range(1, 71)} == {8, 16, 24, 32, 48, 64, 70}


def test_available_memory_honors_cuda_fraction(monkeypatch):
    values = {"mem_get_info": (70, 80), "memory_reserved": 6, "memory_allocated": 4}
    for name, value in values.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    for fraction, expected in ((1.0, 72), (0.25, 16)):
        monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _, value=fraction: value)
        assert memory.get_available_memory(CUDA) == expected


def test_config_rejects_unknown_switch_value():
    with pytest.raises(AcotError, match=r"""^--set: train.compile = 'max': [^\n]*true, false or "auto"\.$"""):
        load_config(files("acot_templates") / "tiny.toml", ["train.compile=max"])


class PeakMemoryTracker(TorchDispatchMode):
    """Tracks the peak bytes of the tensors that operations allocate."""

    live_bytes = peak_bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        inputs, outputs = (
            {leaf.untyped_storage() for leaf in tree_leaves(values) if torch.is_tensor(leaf)}
            for values in (args, result)
        )
        for storage in outputs - inputs:
            self.add_bytes(storage.nbytes())
            weakref.finalize(storage, self.add_bytes, -storage.nbytes())
        return result

    def add_bytes(self, count):
        self.live_bytes += count
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


@pytest.mark.parametrize("options", [{}, LORA_SETTINGS, {"activation_checkpointing": True}], ids=str)
def test_cost_model_bounds_measured_peak(demonstrations, tmp_path, options):
    sizes = {"image_size": 56, "depth": 6, "vision_depth": 6, "vision_width": 128, "vision_mlp": 512}
    sizes |= {"language_width": 128, "language_mlp": 1024, "head_width": 64, "head_mlp": 256, "head_dim": 64}
    state, batches = create_train_state(
        build_toy_config(demonstrations, tmp_path, sizes, batch_size=8, **options)
    )
    batch = next(batches)
    with PeakMemoryTracker() as tracker:
        state.accumulator.compute_gradients(batch)
    cost = CostModel(state.network, batch, torch.float32, is_compiled=False)
    estimate = cost.estimate_activation_bytes(8, state.accumulator.plan.checkpointed_layer_count)
    assert 1 < estimate / tracker.peak_bytes < 1.8  # The estimate assumes that attention saves its scores.


def test_cost_model_matches_counted_flops():
    target, network, dtype, batch = build_template("tiny")
    expected = count_flops(target.codec, target.config.train, batch)
    assert CostModel(network, batch, dtype, False).flops_per_sample == pytest.approx(expected, rel=0.15)
