import threading
from itertools import count, islice, pairwise

import numpy as np
import pytest

from acot.data.prefetch import prefetch_batches
from acot.data.sampling import FrameSubset, MixtureSampler, permute_indices


def make_random_sampler(seed):
    """Subset i has frames from 1000 * i on, in segments with gaps between them."""
    rng = np.random.default_rng(seed)
    subsets = [
        FrameSubset([range(start, start + rng.integers(1, 40)) for start in range(first, first + 150, 50)])
        for first in range(0, 1000 * rng.integers(1, 5), 1000)
    ]
    return MixtureSampler(subsets, rng.uniform(0.1, 3, len(subsets)).tolist())


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 16, 17, 99, 1000, 65_537])
def test_permute_indices_is_permutation(size):
    for seed in range(3):
        order = permute_indices(np.arange(size), size, (seed,))
        np.testing.assert_array_equal(np.sort(order), np.arange(size))
        np.testing.assert_array_equal(permute_indices(np.arange(size)[::7], size, (seed,)), order[::7])


def test_permute_indices_is_uncorrelated():
    order = permute_indices(indices := np.arange(10_000), 10_000, (0,))
    for unrelated in (indices, np.roll(order, 1), permute_indices(indices, 10_000, (1,))):
        assert abs(np.corrcoef(order, unrelated)[0, 1]) < 0.04


@pytest.mark.parametrize("seed", range(10))
def test_sampler_matches_weights_in_any_range(seed):
    sampler, rng = make_random_sampler(seed), np.random.default_rng(seed)
    for start, length in zip(rng.integers(10**12, size=5), rng.integers(1, 500, 5), strict=True):
        subset_indices = sampler.sample_frames(seed, range(start, start + length)) // 1000
        expected_counts = length * np.array(sampler.weights) / sum(sampler.weights)
        assert np.abs(
            np.bincount(subset_indices, minlength=len(expected_counts)) - expected_counts
        ).max() < len(expected_counts)


@pytest.mark.parametrize("seed", range(10))
def test_sampler_visits_each_frame_once_per_epoch(seed):
    sampler = make_random_sampler(seed)
    frames = sampler.sample_frames(seed, range(20_000))
    for index, subset in enumerate(sampler.subsets):
        first, second = frames[frames // 1000 == index][: 2 * len(subset)].reshape(2, -1).tolist()
        assert sorted(first) == sorted(second) == [frame for segment in subset.segments for frame in segment]
        assert first != second


@pytest.mark.parametrize("seed", range(10))
def test_sampler_is_independent_of_batch_boundaries(seed):
    sampler = make_random_sampler(seed)
    boundaries = sorted([0, 900, *np.random.default_rng(seed).integers(900, size=20)])
    expected = sampler.sample_frames(seed, range(900))
    batches = [sampler.sample_frames(seed, range(*bounds)) for bounds in pairwise(boundaries)]
    np.testing.assert_array_equal(np.concatenate(batches), expected)
    assert (sampler.sample_frames(seed + 1, range(900)) != expected).any()


def test_prefetch_preserves_order():
    finished = [threading.Event() for _ in range(10)]

    def load_batch(step):
        assert step % 2 or finished[step + 1].wait(60)
        finished[step].set()
        return step

    assert list(prefetch_batches(load_batch, range(10), 2)) == list(range(10))


@pytest.mark.parametrize("worker_count", [0, 1, 3])
def test_prefetch_bounds_lookahead_and_joins_threads(worker_count):
    loaded_steps, threads = [], set(threading.enumerate())
    stream = prefetch_batches(lambda step: loaded_steps.append(step) or step, count(5), worker_count)
    assert list(islice(stream, 4)) == [5, 6, 7, 8]
    stream.close()
    assert len(loaded_steps) <= 4 + 2 * worker_count
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("worker_count", [0, 2])
def test_prefetch_raises_error_at_failing_step(worker_count):
    stream = prefetch_batches(lambda step: 6 // step, [3, 2, 0, 1], worker_count)
    assert list(islice(stream, 2)) == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(stream)
