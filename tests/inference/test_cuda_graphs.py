"""CUDA graphs. Without a GPU, a replay calls the captured function again on the same buffers."""

import copy
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import acot
from acot.inference import buckets, cuda_graphs, optimization
from acot.inference.buckets import Bucket, create_probe, list_buckets, split_requests
from acot.inference.cuda_graphs import GraphCache
from acot.kernels import cpu
from acot.kernels.kernel_set import KernelSet, set_kernels
from acot.model.backbone import NetworkInputs
from acot.model.network import ActionTensors
from tests.inference.test_optimization import ACTION_PREFIX_MASK, HAS_REFERENCE, make_request
from tests.model.test_network import build_network
from tests.networks import build_optimized_network

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def use_cuda_code_paths(monkeypatch):
    monkeypatch.setattr(cpu, "has_onednn", lambda _: False)
    monkeypatch.setattr(cpu, "has_bfloat16", lambda _: True)
    monkeypatch.setattr(optimization.FoldedTime, "forward", lambda _, time: time)
    monkeypatch.setattr(cuda_graphs, "_time_graph", lambda graph: 1 if graph.is_fused else 2)
    if DEVICE == "cpu":
        monkeypatch.setattr(
            cuda_graphs,
            "GraphCapturer",
            lambda _: SimpleNamespace(capture_graph=lambda function, _: function),
        )
    yield
    torch.compiler.reset()


@pytest.fixture
def load_policy(trained_run):
    def create_policy(fused_kernels=None, has_graphs=True):
        policy, fused = acot.load(trained_run, device=DEVICE), None
        sampler = policy.sampler
        if fused_kernels:
            set_kernels(fused := copy.deepcopy(sampler.network), fused_kernels)
        probe = create_probe(sampler.network, 2, [1, 2, 3])
        sampler.graphs = (
            GraphCache(sampler.network, fused, 2, probe, torch.device(DEVICE)) if has_graphs else None
        )
        return policy

    return create_policy


class HookedKernels(KernelSet):
    """Passes each expert's final tokens through `hook`."""

    def __init__(self, hook):
        self.hook = hook

    def apply_norm(self, *arguments):
        return self.hook(super().apply_norm(*arguments))


def assert_same_plans(policy, expected_policy, batch):
    for actual, expected in zip(policy.plan_batch(batch), expected_policy.plan_batch(batch), strict=True):
        np.testing.assert_allclose(actual.action_samples, expected.action_samples, atol=1e-4)
        np.testing.assert_allclose(actual.reference_samples, expected.reference_samples, atol=1e-4)


@pytest.mark.parametrize(("backbone", "agp"), [("smolvlm", "authors"), ("tiny", "timed")])
def test_sampling_traces_to_one_static_graph_without_synchronization(backbone, agp):
    network, inputs, noise = build_network(backbone, agp=agp, depth=2)
    network, graphs = build_optimized_network(network, "bfloat16", 1), []

    def sample_plan(inputs, noise, request_indices, has_reference, action_prefix_mask):
        return network.sample(
            network.encode(NetworkInputs(*inputs)).select_samples(request_indices),
            ActionTensors(*noise),
            has_reference,
            action_prefix_mask,
            1,
        )

    def capture_graph(graph, _):
        graphs.append(graph)
        return graph

    arguments = tuple(inputs), tuple(noise), torch.arange(2), HAS_REFERENCE, ACTION_PREFIX_MASK
    with torch.inference_mode():
        compiled = torch.compile(sample_plan, backend=capture_graph, fullgraph=True, dynamic=False)(
            *arguments
        )
        torch.testing.assert_close(compiled, sample_plan(*arguments))
    (graph,) = graphs
    values = [node.meta.get("example_value") for node in graph.graph.nodes]
    assert not any(isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) for value in values)
    assert all(type(size) is int for value in values if torch.is_tensor(value) for size in value.shape)
    operator_names = {getattr(node.target, "__name__", node.target) for node in graph.graph.nodes}
    assert not operator_names & {"item", "tolist", "cpu", "nonzero", "tensor", "as_tensor", "new_tensor"}


@pytest.mark.parametrize(("requests", "samples"), [(1, 4), (3, 5), (7, 1), (50, 4), (8, 20), (2, 300)])
def test_list_buckets_covers_every_smaller_call(requests, samples):
    network, rng = build_network(prompt_length=100)[0], np.random.default_rng(0)
    all_buckets = list_buckets(network, requests, samples)
    for _ in range(200):
        sample_counts = rng.integers(1, samples + 1, rng.integers(1, requests + 1)).tolist()
        parts = list(split_requests(sample_counts))
        assert [count for part in parts for count in sample_counts[part]] == sample_counts
        for part in parts:
            required = Bucket(len(sample_counts[part]), max(sample_counts[part]), rng.integers(1, 101))
            assert any(bucket.can_serve(required) for bucket in all_buckets), required


def test_list_buckets_preserves_padding_for_iar():
    assert list_buckets(build_network(prompt_length=100, iar_reads_padding=True)[0], 1, 1) == [
        Bucket(1, 1, 100)
    ]


@pytest.mark.parametrize("is_real_time", [True, False])
def test_graphs_match_eager_plans_at_any_batch_size(load_policy, monkeypatch, is_real_time):
    monkeypatch.setattr(buckets, "MAX_BUCKET_REQUESTS", 4)
    eager, policy = load_policy(has_graphs=False), load_policy()
    policy.sampler.graphs.is_real_time = is_real_time
    first_plan = policy.plan_batch([make_request()])[0]
    assert not policy.sampler.graphs.captured_buckets  # A single plan captures nothing.
    short_request = replace(
        make_request(1), observation=replace(make_request(1).observation, instruction="pick")
    )
    for sample_count in (3, 4, 17):
        policy.plan_batch([replace(make_request(), samples=sample_count)])
    monkeypatch.setattr(policy.sampler, "network", None)  # Makes any eager fallback fail
    for batch in (
        [
            make_request(2),
            replace(short_request, samples=3),
            replace(make_request(3), reference=first_plan.reference),
        ],
        [replace(make_request(), previous=first_plan, executed=5, delay=2, samples=4)],
        [short_request, short_request],
        [make_request(4)],
        [replace(make_request(), samples=17)],
        [replace(make_request(seed), samples=1 + seed % 3) for seed in range(9)],
    ):
        assert_same_plans(policy, eager, batch)


def test_warm_up_captures_all_buckets(load_policy):
    policy = load_policy(KernelSet())
    policy.warm_up(3, 2)
    captured = policy.sampler.graphs.captured_buckets
    for count in (1, 2, 3):
        policy.plan_batch([replace(make_request(), samples=1 + count % 2)] * count)
    assert policy.sampler.graphs.is_fused
    assert policy.sampler.graphs.captured_buckets == captured


def test_real_time_plans_continue_while_kernels_compile(load_policy):
    compile_finished = threading.Event()
    policy = load_policy(HookedKernels(lambda tokens: compile_finished.wait(60) and tokens))
    eager = load_policy(has_graphs=False)
    for seed in range(4):
        assert_same_plans(policy, eager, [make_request(seed)])
    assert not policy.sampler.graphs.is_fused
    compile_finished.set()
    policy.sampler.graphs._compile_thread.join()
    assert_same_plans(policy, eager, [make_request()])
    assert policy.sampler.graphs.is_fused


def test_offline_plans_compile_only_after_many_calls(load_policy):
    policy = load_policy(KernelSet())
    policy.sampler.graphs.is_real_time, policy.sampler.graphs.calls_before_compiling = False, 3
    states = []
    for _ in range(4):
        policy.plan_batch([replace(make_request(), samples=4)])  # The monitor's calls count separately.
        policy.plan_batch([make_request()])
        states.append(any(graph.is_fused for graph in policy.sampler.graphs._graphs.values()))
    assert states == [False, False, False, True]


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda tokens: tokens.roll(1, -1), "differs from torch's by"),
        (lambda tokens: tokens * torch.nan, "differs from torch's by nan"),
        (lambda tokens: tokens.missing_compiler, "AttributeError.*missing_compiler"),
    ],
)
def test_incorrect_fused_kernels_warn_once_and_fall_back(load_policy, hook, message):
    policy = load_policy(HookedKernels(hook))
    with pytest.warns(
        UserWarning, match=f"slower, since the fused kernels failed.*{message}"
    ) as recorded_warnings:
        policy.warm_up(2)
    assert len(recorded_warnings) == 1
    assert policy.sampler.graphs.captured_buckets and not policy.sampler.graphs.is_fused
    assert_same_plans(policy, load_policy(has_graphs=False), [make_request()])


def test_failed_capture_warns_once_and_falls_back(load_policy, monkeypatch):
    def fail_capture(*_):
        raise RuntimeError("operation not permitted when stream is capturing\nand a long trace")

    monkeypatch.setattr(cuda_graphs, "GraphCapturer", lambda _: SimpleNamespace(capture_graph=fail_capture))
    policy = load_policy()
    with pytest.warns(UserWarning, match="slower.*stream is capturing$") as recorded_warnings:
        policy.warm_up()
        policy.warm_up(2)
    assert len(recorded_warnings) == 1
    assert_same_plans(policy, load_policy(has_graphs=False), [make_request()])


def test_out_of_memory_disables_only_affected_bucket(load_policy):
    def limit_samples(tokens):
        if len(tokens) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return tokens

    policy = load_policy(HookedKernels(limit_samples))
    with pytest.warns(UserWarning, match="4 requests does not fit in memory"):
        policy.warm_up(4)
    captured = policy.sampler.graphs._graphs
    assert {bucket.request_count for bucket in captured if captured[bucket].is_fused} == {1, 2}
    for _ in range(3):
        assert_same_plans(policy, load_policy(has_graphs=False), [make_request()] * 4)
    assert policy.sampler.graphs._compile_thread is None


def test_slower_fused_kernels_are_not_used(load_policy, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_time_graph", lambda graph: 2 if graph.is_fused else 1)
    policy = load_policy(KernelSet())
    policy.warm_up()
    for _ in range(3):
        policy.plan_batch([make_request()])
    assert [graph.is_fused for graph in policy.sampler.graphs._graphs.values()] == [False, False]
    assert policy.sampler.graphs._compile_thread is None
