import json
from dataclasses import astuple, replace

import numpy as np
import pytest

from acot.codec.statistics import MAX_NORMALIZED_VALUE, Statistics
from acot.data import dataset_statistics, video
from acot.data.dataset import open_dataset
from acot.errors import ConfigError
from tests.data.builders import (
    ARM,
    edit_rows,
    list_data_files,
    prepare_test_data,
    write_acot_dataset,
    write_acot_episode,
    write_lerobot,
)

DISTRIBUTIONS = [
    lambda rng, count: rng.normal(rng.normal() * 100, 10 ** rng.uniform(-4, 2), count),
    lambda rng, count: rng.normal(size=count) * 10 ** rng.uniform(-45, 37, count),
    lambda rng, count: rng.choice([-1, -0.0, 0.0, 1], count),
    lambda rng, count: np.full(count, rng.normal()),
    lambda rng, count: -rng.exponential(size=count),
    lambda rng, count: rng.standard_cauchy(count),
]


def assert_statistics_match(statistics, values):
    """`values` are [N, D]."""
    expected = np.array(values, np.float64)
    mean, std, *quantiles = astuple(statistics)
    np.testing.assert_allclose(quantiles, np.quantile(expected, [0, 0.01, 0.99, 1], axis=0), rtol=1e-12)
    magnitude = np.abs(expected).max(0)
    assert (np.abs([mean - expected.mean(0), std - expected.std(0)]) <= 1e-12 * magnitude).all()


@pytest.mark.parametrize("seed", range(20))
def test_streaming_statistics_match_numpy_for_any_partition(seed):
    rng = np.random.default_rng(seed)
    count = [1, 2, 101][seed] if seed < 3 else int(10 ** rng.uniform(0.5, 4.5))
    columns = np.array([sample_values(rng, count) for sample_values in DISTRIBUTIONS], np.float32)
    blocks = [
        (dimension, block)
        for dimension, column in enumerate(columns)
        for block in np.split(column, np.sort(rng.integers(count, size=rng.integers(6))))
        if len(block)
    ]
    statistics = Statistics.from_stream(
        lambda: (blocks[index] for index in rng.permutation(len(blocks))), len(columns)
    )
    assert_statistics_match(statistics, columns.T)


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_target_statistics_match_reference_loop(tmp_path, monkeypatch, seed, relative):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(dataset_statistics, "BLOCK_FRAME_COUNT", 25)
    monkeypatch.setattr(dataset_statistics, "BLOCK_VALUE_COUNT", 60)
    for episode_index, frames in enumerate([1, *rng.integers(2, 30, 5)]):
        write_acot_episode(tmp_path / f"{episode_index}.h5", frames=frames, seed=10 * seed + episode_index)
    action_horizon, reference_horizon, stride = rng.integers(1, 9, 3).tolist()
    model = {
        "action_horizon": action_horizon,
        "reference_horizon": reference_horizon,
        "reference_stride": stride,
    }
    data = prepare_test_data(tmp_path, model, relative=relative, held_out=0.3)

    episodes = [
        episode
        for episode in map(open_dataset(tmp_path).read_episode, range(6))
        if episode.fingerprint in data.trained_on
    ]
    assert len(episodes) == 4
    assert_statistics_match(
        data.codec.statistics["state"], [row for episode in episodes for row in episode.state]
    )
    batch = data.load_batch(data.training[np.arange(len(data.training))])
    for target, steps in (
        ("actions", range(action_horizon)),
        ("reference", range(0, reference_horizon * stride, stride)),
    ):
        values = [
            episode.action[min(frame + step, len(episode) - 1)]
            - np.float32([relative * episode.state[frame, 1], 0])
            for episode in episodes
            for frame in range(len(episode))
            for step in steps
        ]
        assert_statistics_match(data.codec.statistics[target], values)
        center, scale = data.codec.statistics[target].compute_scaling("mean_std")
        np.testing.assert_allclose(getattr(batch, target).reshape(-1, 2) * scale + center, values, atol=1e-5)


@pytest.mark.parametrize("normalization", ["mean_std", "quantile"])
def test_constant_dimensions_are_reported_and_have_bounded_targets(tmp_path, normalization):
    def make_actions_constant(episode_index, episode, images):
        episode.action[:] = episode.action * (0.0005, 0) + (1.569, 0.04)

    data = prepare_test_data(
        write_acot_dataset(tmp_path, change=make_actions_constant),
        relative=False,
        normalization=normalization,
    )
    assert data.warnings == ["constant in the action: gripper.", "nearly constant in the action: elbow."]
    batch = data.load_batch(np.arange(160))
    assert max(np.abs(batch.actions).max(), np.abs(batch.reference).max()) < MAX_NORMALIZED_VALUE / 100


def test_statistics_cache_is_invalidated_by_data_and_settings(tmp_path):
    data = write_acot_dataset(tmp_path / "data")

    def compute_if_uncached(**settings):
        stages = set()
        training_data = prepare_test_data(
            data, progress=lambda stage, *_: stages.add(stage), cache=tmp_path / "c", **settings
        )
        return training_data.codec.statistics if "Statistics" in stages else None

    absolute = compute_if_uncached(relative=False)
    assert (
        compute_if_uncached(relative=False, normalization="quantile", instruction="wave", rotate=90) is None
    )
    relative = compute_if_uncached()
    assert relative["actions"].mean[0] != absolute["actions"].mean[0]
    assert prepare_test_data(data, cache=tmp_path / "c").codec.statistics == relative
    assert compute_if_uncached(model={"action_horizon": 3})["actions"] != relative["actions"]
    assert compute_if_uncached(model={"reference_stride": 3})["reference"] != relative["reference"]
    assert compute_if_uncached(held_out=0)["state"] != relative["state"]
    assert compute_if_uncached(state_dims=[1, 0, 2])["state"] != relative["state"]
    for file in tmp_path.glob("c/statistics/*.json"):
        file.write_text("{")
    assert compute_if_uncached() == relative
    write_acot_dataset(data, 2, first_seed=9)
    assert compute_if_uncached()["state"] != relative["state"]


def test_statistics_ignore_lerobot_stats_file(tmp_path):
    values = np.float32(np.repeat([10, 50], [900, 100]) + np.random.default_rng(0).normal(0, 0.1, 1000))
    write_lerobot(tmp_path, "v3.0", [900, 100])
    edit_rows(
        list_data_files(tmp_path)[0],
        lambda rows: [row.update(action=[float(x), 0.0]) for row, x in zip(rows, values, strict=True)],
    )
    incorrect_stats = {name: [14, 0] for name in ("mean", "std", "min", "max", "q01", "q99")}
    (tmp_path / "meta/stats.json").write_text(json.dumps({"action": incorrect_stats}))
    statistics = prepare_test_data(tmp_path, {"action_horizon": 1}, held_out=0).codec.statistics["actions"]
    assert_statistics_match(statistics, np.c_[values, np.zeros(1000)])


def test_statistics_do_not_decode_video(tmp_path, monkeypatch):
    events, decode = [], video._decode_clip
    monkeypatch.setattr(video, "_decode_clip", lambda clip: events.append("decoded") or decode(clip))
    root = write_lerobot(tmp_path / "data", "v3.0")
    prepare_test_data(root, progress=lambda stage, *_: events.append(stage), cache=tmp_path / "cache")
    assert "Statistics" in events
    events = events[events.index("Reading episodes") :]  # The compatibility check decodes a few first frames.
    assert "Statistics" not in events[events.index("decoded") :]


@pytest.mark.parametrize(
    ("count", "fraction", "held_out_count"),
    [(1, 0.5, 0), (2, 0.99, 1), (4, 0, 0), (4, 0.01, 1), (10, 0.3, 3)],
)
def test_split_leaves_at_least_one_training_episode(tmp_path, count, fraction, held_out_count):
    data = prepare_test_data(write_acot_dataset(tmp_path, count, frames=3), held_out=fraction)
    assert (len(data.held_out.segments), len(data.trained_on)) == (held_out_count, count - held_out_count)
    assert sorted([*data.training.sample_evenly(99), *data.held_out.sample_evenly(99)]) == list(
        range(3 * count)
    )


def test_split_never_holds_out_recurring_behavior(tmp_path):
    root = write_acot_dataset(tmp_path / "data", 2, frames=3)
    for index in range(2, 8):
        (root / f"copy {index}.h5").write_bytes((root / f"episode_0000{index % 2}.h5").read_bytes())
    data = prepare_test_data(root)
    assert len(data.trained_on) == 8 and "only 2 distinct sequences" in " ".join(data.warnings)
    with pytest.raises(ConfigError, match="actions of 3 training episodes"):
        prepare_test_data(root, validation_episodes=["episode_00000.h5"])


def test_split_keeps_duplicate_episodes_together(tmp_path):
    for name, first_seed in (("a", 0), ("b", 3)):
        write_acot_dataset(tmp_path / name, 6, replace(ARM, cameras=("top",)), first_seed, frames=3)
    for episode_index in range(6):
        (tmp_path / f"a/copy {episode_index}.h5").write_bytes(
            (tmp_path / f"a/episode_0000{episode_index}.h5").read_bytes()
        )
    data = prepare_test_data(mix=[{"path": tmp_path / name} for name in "ab"], held_out=0.5)
    fingerprints = [episode for dataset in data.fingerprints for episode in dataset]
    held_out = {
        fingerprints[episode]
        for episode in data.frames.get_episode_indices(data.held_out.sample_evenly(1000))
    }
    assert held_out and not held_out & set(data.trained_on)
    sampled_frames = data.mixture.sample_frames(0, range(200))
    assert set(sampled_frames) == set(data.training.sample_evenly(99))
