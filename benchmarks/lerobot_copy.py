"""Verify that lerobot loads the output of `acot data convert --to lerobot` with the same values.

Usage: python benchmarks/lerobot_copy.py --python LEROBOT_ENV/bin/python [DATASET...]

Without a DATASET, it uses synthetic edge cases. Values and instructions are compared in every row, and images
in the first and last frame of every episode and in a few hundred frames between them. Each DATASET is
also converted with the curation settings, and merged.
"""

import argparse
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from lerobot_subprocess import call_in_lerobot
from synthetic import decode_frame_index, write_dataset

from acot.config import DatasetConfig
from acot.data.convert import convert_dataset
from acot.data.dataset import open_dataset
from acot.data.merging import merge_datasets

COMPARED_IMAGE_COUNT = 200
SYNTHETIC_DATASETS: dict[str, dict[str, Any]] = {
    "two cameras": {
        "lengths": [1, 40, 7, 31],
        "image_size": (240, 320),
        "cameras": ("front", "左 wrist/rgb"),
    },
    "odd size, 29.97 Hz": {"lengths": [30, 1, 45], "image_size": (225, 301), "fps": 29.97},
    "one joint, 14.9873 Hz": {"lengths": [20, 25], "image_size": (25, 35), "fps": 14.9873, "joint_count": 1},
    "no camera": {"lengths": [20, 25], "image_size": (0, 0), "cameras": ()},
    "50 minutes": {"lengths": [4501] * 20, "image_size": (20, 20)},
    "one episode of 80 minutes": {"lengths": [7, 14_400], "image_size": (20, 20), "fps": 3},
}


def verify_conversion(
    python: str, name: str, sources: list[tuple[Path, DatasetConfig]], target: Path, is_synthetic: bool
) -> None:
    conversion = convert_dataset(*sources[0], target, "lerobot", other_sources=sources[1:])
    tolerance_match = re.search(r"tolerance_s=([\d.]+\d)", str(conversion.problems))
    dataset = merge_datasets([open_dataset(*source) for source in sources])
    episodes = [dataset.read_episode(index) for index in range(len(dataset))]
    offsets = np.cumsum([0, *map(len, episodes)])
    sampled_rows = np.linspace(0, offsets[-1] - 1, COMPARED_IMAGE_COUNT, dtype=int)
    rows = np.unique([*offsets[:-1], *offsets[1:] - 1, *sampled_rows]).tolist()
    file, tolerance = target.with_suffix(".npz"), float(tolerance_match[1]) if tolerance_match else 1e-4
    metadata = call_in_lerobot(
        python, "dump_dataset", root=target, rows=rows, tolerance=tolerance, output_file=file
    )
    arrays = np.load(file)

    instructions = [text for episode in episodes for text in episode.instructions]
    assert (metadata["episodes"], metadata["tasks"]) == (len(episodes), instructions)
    assert metadata["item_tasks"] == [instructions[row] for row in rows]
    for part, key in (("state", "observation.state"), ("action", "action")):
        values = np.concatenate([getattr(episode, part) for episode in episodes])
        np.testing.assert_array_equal(arrays[part].reshape(values.shape), values, strict=True)
        values = values.astype(np.float64)
        expected = {name: getattr(values, name)(0) for name in ("min", "max", "mean", "std")}
        expected |= {"q01": np.quantile(values, 0.01, 0), "q99": np.quantile(values, 0.99, 0)}
        for statistic, value in expected.items():
            np.testing.assert_allclose(metadata["stats"][key][statistic], value, atol=1e-9)

    errors, row_set = [], set(rows)
    for camera_index, camera in enumerate(dataset.cameras):
        stream = (image for index in range(len(dataset)) for image in dataset.iter_frames(index, camera))
        originals = [image for row, image in enumerate(stream) if row in row_set]
        assert metadata["shapes"][camera_index] == [3, *originals[0].shape[:2]]
        for backend in ("torchcodec", "pyav"):
            images = arrays[f"{backend}{camera_index}"]
            assert not is_synthetic or list(map(decode_frame_index, images)) == rows
            for image, original in zip(images, originals, strict=True):
                errors.append(np.abs(image.astype(int) - original).mean())
    summary = [f"{conversion.frames:,} rows equal", f"{conversion.bytes / 1e6:.1f} MB"]
    if errors:
        summary.append(f"pixel error {np.mean(errors):.2f} of 255, worst image {max(errors):.2f}")
    if tolerance_match:
        summary.append(f"with the suggested tolerance_s={tolerance}")
    print(f"{name}: {', '.join(summary)}", flush=True)


def build_curation(path: Path) -> list[DatasetConfig]:
    """Two configs of the dataset at `path`, which together use every curation setting."""
    dataset = open_dataset(path)
    first, last = dataset.episode_metadata[0].name, dataset.episode_metadata[-1].name
    return [
        DatasetConfig(episodes=[first], trim_idle=True, camera_lag=dict.fromkeys(dataset.cameras, 3)),
        DatasetConfig(
            validation_episodes=[last],
            success={last: True},
            instruction_map={dataset[0].instruction: "a reworded instruction"},
            action_shift=1,
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="The interpreter of an environment with lerobot")
    parser.add_argument("datasets", nargs="*", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        for index, source in enumerate(options.datasets):
            for name, configs in (("", [DatasetConfig()]), (", curated and merged", build_curation(source))):
                sources, target = [(source, config) for config in configs], root / f"copy{index}{name}"
                verify_conversion(options.python, source.name + name, sources, target, is_synthetic=False)
        if options.datasets:
            return
        for index, (name, parameters) in enumerate(SYNTHETIC_DATASETS.items()):
            source = write_dataset(root / f"source{index}", **parameters)
            verify_conversion(
                options.python, name, [(source, DatasetConfig())], root / f"copy{index}", is_synthetic=True
            )
        copy = root / "copy0"
        episode_counts = call_in_lerobot(
            options.python, "edit_dataset", root=copy, output_directory=root / "reduced"
        )
        assert episode_counts == [3, 5]
        assert len(open_dataset(copy).read_episode(4)) == 3
        print("lerobot can delete an episode from a converted dataset, and append one to it.")


if __name__ == "__main__":
    main()
