"""The static shapes that CUDA graphs are captured for, and padding a call to one of them.

A call is the ten arrays of `Sampler.sample`. In a bucket every request has the same number of samples, so its
nine arrays omit `request_indices`.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from acot.model.network import Network

MAX_BUCKET_REQUESTS, MAX_BUCKET_SAMPLES = 32, 256  # These saturate a GPU, so a larger call is split.
PADDED_PROMPT_LENGTHS = (32, 64, 128, 256)  # Besides `model.prompt_length`
REQUEST_ARRAY_COUNT = 5  # The fields of `InputArrays`. The other arrays have an entry for each sample.


class Bucket(NamedTuple):
    request_count: int
    sample_count: int  # Per request
    prompt_length: int  # After padding

    def can_serve(self, required: "Bucket") -> bool:
        """Whether this bucket is at least as large as `required`, with at most twice the requests."""
        is_large_enough = bool(np.greater_equal(self, required).all())
        return is_large_enough and self.request_count <= 2 * required.request_count


def list_prompt_lengths(network: Network) -> list[int]:
    max_length = network.config.prompt_length
    bucket_lengths = () if network.backbone.keeps_padding else PADDED_PROMPT_LENGTHS
    return [*(padded_length for padded_length in bucket_lengths if padded_length < max_length), max_length]


def round_up_bucket(network: Network, required: Bucket) -> Bucket:
    request_count, sample_count, padded_length = required
    return Bucket(
        request_count if request_count <= 4 else -(-request_count // 4) * 4,
        sample_count if sample_count <= 8 else 1 << (sample_count - 1).bit_length(),
        next(count for count in list_prompt_lengths(network) if count >= padded_length),
    )


def list_buckets(network: Network, requests: int, samples: int) -> list[Bucket]:
    """The buckets that cover every call up to these sizes, largest first so that the others reuse its memory.

    Every prompt length is covered: a prompt that holds the state changes its length as the arm moves.
    """
    buckets = set()
    for exponent, padded_length in product(
        range(MAX_BUCKET_REQUESTS.bit_length()), list_prompt_lengths(network)
    ):
        count = min(2**exponent, requests)
        # `split_requests` gives this bucket at least count // 2 + 1 requests, which limits their samples.
        max_samples = samples if count == 1 else min(samples, MAX_BUCKET_SAMPLES // (count // 2 + 1))
        buckets |= {
            round_up_bucket(network, Bucket(count, sample_count, padded_length))
            for sample_count in (1, max_samples)
        }
    return sorted(buckets, reverse=True)


def split_requests(sample_counts: Sequence[int]) -> Iterator[slice]:
    """Yield ranges of consecutive requests that each fit in one bucket."""
    start = 0
    for index in range(1, len(sample_counts)):
        count = index + 1 - start
        if count > MAX_BUCKET_REQUESTS or count * max(sample_counts[start : index + 1]) > MAX_BUCKET_SAMPLES:
            yield slice(start, index)
            start = index
    yield slice(start, len(sample_counts))


def create_probe(network: Network, camera_count: int, prompt: Sequence[int]) -> list[np.ndarray]:
    """A call of two requests with two samples each, which uses every kind of input.

    The prompt is real and the images are low-frequency. On random tokens and pixels, a pretrained backbone
    amplifies bfloat16 rounding to a third of the output's norm, which would hide an incorrect kernel.
    """
    config, shape, rng = network.config, network.shape, np.random.default_rng(0)
    padded_length, size = list_prompt_lengths(network)[0], config.image_size
    slot_count = shape.camera_count if network.backbone.keeps_padding else camera_count
    length, cells = min(padded_length, len(prompt)), np.arange(size) * 4 // size
    colors = rng.integers(256, size=(2, slot_count, 4, 4, 3), dtype=np.uint8)
    return [
        colors.take(cells, 2).take(cells, 3).astype(config.image_dtype),
        np.tile(np.arange(slot_count) < camera_count, (2, 1)),
        np.tile(np.pad(np.array(prompt[:length], np.int64), (0, padded_length - length)), (2, 1)),
        np.arange(padded_length) < [[length], [max(1, length - 1)]],
        rng.standard_normal((2, shape.state_dim), np.float32),
        rng.standard_normal((4, config.action_horizon, shape.action_dim), np.float32),
        rng.standard_normal((4, config.reference_horizon, shape.action_dim), np.float32),
        np.array([False, True, False, False]),
        np.arange(config.action_horizon) < [[config.max_delay], [0], [0], [0]],
    ]


def select_entries(
    arrays: Sequence[np.ndarray], requests: np.ndarray | slice, samples: np.ndarray | slice
) -> list[np.ndarray]:
    """Index each of a bucket's arrays by request or by sample, according to its first axis."""
    return [array[requests if index < REQUEST_ARRAY_COUNT else samples] for index, array in enumerate(arrays)]


def repeat_probe(probe: Sequence[np.ndarray], bucket: Bucket) -> tuple[list[np.ndarray], np.ndarray]:
    """The probe tiled to fill `bucket`, and for each resulting sample its index in the probe."""
    requests = np.arange(bucket.request_count) % 2
    samples = (2 * requests[:, None] + np.arange(bucket.sample_count) % 2).ravel()
    arrays = select_entries(probe, requests, samples)
    arrays[2:4] = (
        np.pad(array, [(0, 0), (0, bucket.prompt_length - array.shape[1])]) for array in arrays[2:4]
    )
    return arrays, samples


def fill_bucket(
    buffers: Sequence[np.ndarray], arrays: Sequence[np.ndarray], request_indices: np.ndarray, bucket: Bucket
) -> np.ndarray:
    """Write a call into a bucket's arrays, and return the bucket index of each of its samples.

    Unused requests and samples retain valid values from a previous call. Unused prompt positions are masked.
    """
    indices = (
        request_indices * bucket.sample_count
        + np.arange(len(request_indices))
        - np.searchsorted(request_indices, request_indices)
    )
    for index, (buffer, array) in enumerate(zip(buffers, arrays, strict=True)):
        if index >= REQUEST_ARRAY_COUNT:
            buffer[indices] = array
        else:
            buffer[: len(array), : array.shape[1]] = array
            buffer[: len(array), array.shape[1] :] = 0
    return indices
