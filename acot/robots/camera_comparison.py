"""A contact sheet that compares the live camera images with those of the training data."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from acot.codec.codec import resize_with_padding
from acot.utils.filesystem import save_image

IMAGE_SIZE, MARGIN, CAPTION_HEIGHT = 280, 6, 20  # Pixels


def write_camera_comparison(
    file: Path, live_images: Mapping[str, np.ndarray], training_images: Mapping[str, Sequence[np.ndarray]]
) -> None:
    """One row per camera. Images are padded to a square, like the policy's input."""
    rows = [
        _build_row(name, live_images.get(name), training_images.get(name, ()))
        for name in {**live_images, **training_images}
    ]
    size = (
        max(map(len, rows)) * (IMAGE_SIZE + MARGIN) + MARGIN,
        len(rows) * (IMAGE_SIZE + CAPTION_HEIGHT + MARGIN) + MARGIN,
    )
    sheet = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for row, cells in enumerate(rows):
        for column, (caption, image) in enumerate(cells):
            left = MARGIN + column * (IMAGE_SIZE + MARGIN)
            top = MARGIN + row * (IMAGE_SIZE + CAPTION_HEIGHT + MARGIN)
            draw.text((left, top), caption, "black", font)
            if image is not None:
                sheet.paste(Image.fromarray(image), (left, top + CAPTION_HEIGHT))
    save_image(file, sheet)


def _build_row(
    name: str, live_image: np.ndarray | None, training_images: Sequence[np.ndarray]
) -> list[tuple[str, np.ndarray | None]]:
    resized_live = None if live_image is None else resize_with_padding(live_image, IMAGE_SIZE)
    resized_training = [resize_with_padding(image, IMAGE_SIZE) for image in training_images]
    cells = [(f"{name}: {'not connected' if resized_live is None else 'live'}", resized_live)]
    if resized_training:
        cells.append(
            ("", None) if resized_live is None else ("Overlay", resized_live // 2 + resized_training[0] // 2)
        )
    return cells + [("Training data, first frame", image) for image in resized_training]
