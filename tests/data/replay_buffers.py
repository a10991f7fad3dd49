"""Builders of Zarr replay buffers, with the convention of tests/data/layouts.py."""

import imagecodecs
import numcodecs
import numpy as np
import zarr

from tests.data.layouts import FRAME_COUNT, create_values, create_video

IS_ZARR_3 = zarr.__version__ >= "3"  # Python 3.10 has only zarr 2.


class JpegXl(numcodecs.abc.Codec):
    """Encodes like UMI's codec: one image per chunk, without the time axis."""

    codec_id = "imagecodecs_jpegxl"

    def __init__(self, level, shape):
        self.level, self.shape = level, shape

    def encode(self, buffer):
        return imagecodecs.jpegxl_encode(np.reshape(buffer, self.shape), level=self.level, effort=1)

    def decode(self, buffer, out=None):
        raise AssertionError("The reader must not use a registered codec.")


numcodecs.register_codec(JpegXl)


def write_array(root, name, values, zarr_format=2, **options):
    options |= {"zarr_format": zarr_format} if IS_ZARR_3 else {}
    group = zarr.open_group(str(root), mode="a", **({"zarr_format": zarr_format} if IS_ZARR_3 else {}))
    options = {"chunks": (4, *values.shape[1:])} | options
    array = zarr.create(
        values.shape, dtype=values.dtype, store=group.store, path=name, overwrite=True, **options
    )
    array[...] = values


def concatenate_episodes(create_episode, *arguments):
    return np.concatenate([create_episode(episode, *arguments) for episode in range(2)])


def write_push_t(root, zarr_format=2):
    """Diffusion Policy's layout, with float images in [0, 255]."""
    arrays = {
        "data/img": concatenate_episodes(create_video).astype(np.float32),
        "data/state": concatenate_episodes(create_values, 5),
        "data/action": concatenate_episodes(create_values, 2),
        "meta/episode_ends": np.array([1, 2]) * FRAME_COUNT,
    }
    options = {"compressor": numcodecs.Blosc("zstd", shuffle=2)} if zarr_format == 2 else {}
    for name, values in arrays.items():
        write_array(root, name, values, zarr_format, **options)
    return root


def write_umi(root):
    row_count = FRAME_COUNT + 1
    for name, width in {
        "eef_pos": 3,
        "eef_rot_axis_angle": 3,
        "gripper_width": 1,
        "demo_start_pose": 6,
    }.items():
        write_array(root, f"data/robot0_{name}", concatenate_episodes(create_values, width, row_count))
    images = concatenate_episodes(create_video, row_count)
    shape = images.shape[1:]
    write_array(root, "data/camera0_rgb", images, chunks=(1, *shape), compressor=JpegXl(99, shape))
    write_array(root, "meta/episode_ends", np.array([1, 2]) * row_count)
    return root
