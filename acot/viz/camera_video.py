"""Rendering video frames for any simulator from the policy's camera images."""

import io
import textwrap
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

CAMERA_SIZE = 320
LABEL_BACKGROUND = (16, 18, 24, 190)  # RGBA. Keeps text readable on any scene.


def draw_cameras(step: int, encoded_images: Mapping[str, bytes], instruction: str) -> np.ndarray:
    """Tile the images horizontally above the instruction. Returns uint8 RGB [height, width, 3]."""
    width = CAMERA_SIZE * len(encoded_images)
    lines = textwrap.wrap(instruction, width // 8, max_lines=3, placeholder="...")
    frame = Image.new("RGB", (width, CAMERA_SIZE + 8 + 20 * len(lines)), LABEL_BACKGROUND[:3])
    draw = ImageDraw.Draw(frame, "RGBA")
    for slot, (name, encoded) in enumerate(encoded_images.items()):
        image = ImageOps.pad(Image.open(io.BytesIO(encoded)), (CAMERA_SIZE, CAMERA_SIZE))
        frame.paste(image, (slot * CAMERA_SIZE, 0))
        draw_label(draw, slot * CAMERA_SIZE, 0, name if slot else f"{name}, step {step}")
    draw.text((10, CAMERA_SIZE + 4), "\n".join(lines), "white", ImageFont.load_default(16))
    return np.asarray(frame)


def draw_label(draw: ImageDraw.ImageDraw, left: int, top: int, label: str) -> None:
    origin, font = (left + 12, top + 11), ImageFont.load_default(16)
    _, _, right, bottom = draw.textbbox(origin, label, font)
    draw.rounded_rectangle((left + 6, top + 8, right + 6, bottom + 6), 6, LABEL_BACKGROUND)
    draw.text(origin, label, "white", font)
