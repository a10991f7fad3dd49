"""Image augmentation. Hue jitter is off by default, because instructions name colors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from acot.codec.layout import is_wrist_camera
from acot.config import AugmentConfig

DRAWS_PER_IMAGE = 8
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
# Hue jitter is a rotation about the gray axis, built from these matrices by Rodrigues' formula.
GRAY_AXIS_PROJECTION = np.full((3, 3), 1 / 3)
GRAY_AXIS_CROSS_PRODUCT = np.cross(np.ones(3) / 3**0.5, np.eye(3))


class Augmentation(NamedTuple):
    """Computed on the host, so that `transform_images` launches the same kernels for every batch."""

    # [B, cameras, 18]: a 2 x 3 affine transform, a 3 x 3 color matrix, and 3 color offsets
    coefficients: Tensor
    warped_slots: tuple[int, ...]
    has_color_jitter: bool

    @classmethod
    def from_draws(cls, cameras: Sequence[str], config: AugmentConfig, draws: np.ndarray) -> "Augmentation":
        """`draws` [B, cameras, DRAWS_PER_IMAGE] are uniform in [-1, 1]."""
        draws_by_parameter = draws.reshape(-1, DRAWS_PER_IMAGE).T
        parts = (
            _compute_warp(config, draws_by_parameter[:3]),
            *_compute_color_transform(config, draws_by_parameter[3:]),
        )
        coefficients = np.concatenate([part.reshape(*draws.shape[:2], -1) for part in parts], -1)
        has_warp = config.shift or config.crop or config.rotation
        return cls(
            torch.from_numpy(coefficients.astype(np.float32)),
            # A wrist camera shows the gripper at fixed pixel positions, so its images are never warped.
            tuple(slot for slot, camera in enumerate(cameras) if has_warp and not is_wrist_camera(camera)),
            bool(config.brightness or config.contrast or config.saturation or config.hue),
        )

    def transform_images(self, images: Tensor) -> Tensor:
        """Map integer images [B, slots, size, size, 3] to floats of the same range. Padding slots stay 0."""
        # The operations below are several times faster in a channels-first layout.
        planes = list(images.permute(1, 0, 4, 2, 3).to(torch.float32, memory_format=torch.contiguous_format))
        for slot, coefficients in enumerate(self.coefficients.unbind(1)):
            transforms, matrices, offsets = coefficients.split([6, 9, 3], 1)
            if slot in self.warped_slots:
                planes[slot] = _apply_warp(planes[slot], transforms.unflatten(1, (2, 3)))
            if self.has_color_jitter:
                matrices = matrices.unflatten(1, (3, 3)).contiguous()
                recolored = torch.baddbmm(offsets[:, :, None], matrices.mT, planes[slot].flatten(2))
                recolored = recolored.clamp_(0, 255).view_as(planes[slot])
                if images.dtype.is_signed:  # Negative padding pixels keep their value.
                    recolored = torch.where(planes[slot] < 0, planes[slot], recolored)
                planes[slot] = recolored
        return torch.stack(planes, 1).permute(0, 1, 3, 4, 2)


def _compute_warp(config: AugmentConfig, draws: np.ndarray) -> np.ndarray:
    """Shift, rotation and crop as transforms [N, 2, 3]. A crop may lie anywhere within the image."""
    angle = np.radians(config.rotation * draws[0])
    shift_x, shift_y = (2 * config.shift + config.crop) * draws[1:]
    cos, sin = (1 - config.crop) * np.cos(angle), (1 - config.crop) * np.sin(angle)
    return np.array([[cos, -sin, shift_x], [sin, cos, shift_y]]).transpose(2, 0, 1)


def _apply_warp(images: Tensor, transforms: Tensor) -> Tensor:
    """Resample [B, 3, size, size] by `transforms` [B, 2, 3]."""
    size = images.shape[-1]
    edge = 1 - 1 / size
    centers = torch.linspace(-edge, edge, size, device=images.device)
    x_axis, y_axis, offset = transforms[:, :, :, None, None].unbind(2)
    grid = (x_axis * centers + offset) + y_axis * centers[:, None]
    # Clamping repeats the edge, like the "border" padding that MPS lacks.
    return functional.grid_sample(images, grid.clamp_(-edge, edge).permute(0, 2, 3, 1), align_corners=False)


def _compute_color_transform(config: AugmentConfig, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Brightness, contrast, saturation and hue as matrices [N, 3, 3] and offsets [N, 3, 1]."""
    amplitudes = np.array([config.brightness, config.contrast, config.saturation, config.hue])[:, None]
    jitter = (amplitudes * draws[:4] * (draws[4] < 2 * config.color_probability - 1))[..., None, None]
    (brightness, contrast, saturation), hue_angle = 1 + jitter[:3], 2 * np.pi * jitter[3]
    matrix = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * LUMA_WEIGHTS[:, None])
    matrix = matrix @ (
        GRAY_AXIS_PROJECTION
        + np.cos(hue_angle) * (np.eye(3) - GRAY_AXIS_PROJECTION)
        + np.sin(hue_angle) * GRAY_AXIS_CROSS_PRODUCT
    )
    return matrix, (brightness * (1 - contrast) * 127.5).repeat(3, 1)
