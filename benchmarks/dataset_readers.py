"""Compare the ROS 2 bag and Zarr readers with a minimal loop over rosbags or zarr, at two dataset sizes.

Usage: python benchmarks/dataset_readers.py [--scales 1 10]

Each measurement runs in a new process, and reads every state, action and image once. The baseline neither
resamples nor validates. Scale 1 is one 30 s bag with 200 Hz joints and two 640 x 480 JPEG cameras at 30 Hz,
and a zipped Zarr store with 20 episodes of 200 images at 96 x 96.
"""

import argparse
import io
import resource
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path

import numcodecs
import numpy as np
import zarr
from PIL import Image
from rosbags.highlevel import AnyReader
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from acot.data.dataset import open_dataset

JOINT_NAMES = [f"joint{index}" for index in range(7)]
BAG_RATES = {"/joint_states": 200, "/joint_commands": 200, "/top/compressed": 30, "/wrist/compressed": 30}


def create_image(height: int, width: int) -> np.ndarray:
    noise = np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(noise).resize((width, height)))


def write_bag(path: Path, scale: int) -> Path:
    typestore, jpeg = get_typestore(Stores.ROS2_JAZZY), io.BytesIO()
    Image.fromarray(create_image(480, 640)).save(jpeg, "JPEG")
    fields = {
        "sensor_msgs/msg/JointState": (JOINT_NAMES, *np.ones((3, 7))),
        "sensor_msgs/msg/CompressedImage": ("jpeg", np.frombuffer(jpeg.getvalue(), np.uint8)),
    }
    message_types = {topic: list(fields)["compressed" in topic] for topic in BAG_RATES}
    schedule = [
        (10**18 + index * 10**9 // rate, topic)
        for topic, rate in BAG_RATES.items()
        for index in range(30 * scale * rate)
    ]
    with Writer(path, version=9, storage_plugin=StoragePlugin.MCAP) as writer:
        connections = {
            topic: writer.add_connection(topic, name, typestore=typestore)
            for topic, name in message_types.items()
        }
        for nanoseconds, topic in sorted(schedule):
            stamp = typestore.types["builtin_interfaces/msg/Time"](*divmod(nanoseconds, 10**9))
            name, header = message_types[topic], typestore.types["std_msgs/msg/Header"](stamp, "")
            data = typestore.serialize_cdr(typestore.types[name](header, *fields[name]), name)
            writer.write(connections[topic], nanoseconds, data)
    return path


def write_replay_buffer(path: Path, scale: int) -> Path:
    root, row_count = zarr.open_group(path, mode="w", zarr_format=2), 4000 * scale
    for name, row, chunk_length in (
        ("img", create_image(96, 96), 73),  # Diffusion Policy's chunks have about 2 MB.
        ("state", np.ones(7, np.float32), row_count),
        ("action", np.ones(7, np.float32), row_count),
    ):
        root.create_array(
            f"data/{name}",
            shape=(row_count, *row.shape),
            dtype=row.dtype,
            chunks=(chunk_length, *row.shape),
            compressors=numcodecs.Blosc("lz4"),
        )[:] = np.broadcast_to(row, (row_count, *row.shape))
    root.create_array("meta/episode_ends", data=np.arange(200, row_count + 1, 200))
    return Path(shutil.make_archive(str(path), "zip", path))


def read_with_rosbags(path: Path) -> int:
    image_count, positions = 0, []
    with AnyReader([path]) as reader:
        for connection, _, data in reader.messages():
            message = reader.deserialize(data, connection.msgtype)
            if "compressed" in connection.topic:
                np.asarray(Image.open(io.BytesIO(message.data)))
                image_count += 1
            else:
                positions.append(message.position)
    return image_count


def read_with_zarr(path: Path) -> int:
    root = zarr.open_group(zarr.storage.ZipStore(path), mode="r")
    images, state, action = (root[f"data/{name}"] for name in ("img", "state", "action"))
    state, action, bounds = state[:], action[:], pairwise([0, *root["meta/episode_ends"][:]])
    return sum(len(images[start:stop]) for start, stop in bounds)


def read_with_acot(path: Path) -> int:
    dataset, image_count = open_dataset(path), 0
    for index in range(len(dataset)):
        dataset.read_episode(index)
        image_count += sum(1 for camera in dataset.cameras for _ in dataset.iter_frames(index, camera))
    return image_count


def measure_reader(read: Callable[[Path], int], path: Path) -> tuple[int, float, float]:
    """Return the image count, the CPU seconds and the peak resident memory in MiB."""
    start_time = time.process_time()
    image_count = read(path)
    return (
        image_count,
        time.process_time() - start_time,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    )


def run_in_new_process(function: Callable, *arguments: object):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    for scale in parser.parse_args().scales:
        for write, baseline in ((write_bag, read_with_rosbags), (write_replay_buffer, read_with_zarr)):
            with tempfile.TemporaryDirectory() as directory:
                path = run_in_new_process(write, Path(directory, "data"), scale)
                results = [
                    run_in_new_process(measure_reader, read, path) for read in (baseline, read_with_acot)
                ]
            for read, (image_count, seconds, mebibytes) in zip(
                (baseline, read_with_acot), results, strict=True
            ):
                print(
                    f"scale {scale:2}  {read.__name__:17} {image_count:6} images  {seconds:6.2f} CPU s "
                    f"({seconds / results[0][1]:.2f}x)  {mebibytes:4.0f} MiB"
                )


if __name__ == "__main__":
    main()
