"""A contact sheet of a dataset's images, with the corrections that training applies."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from acot.codec.codec import resize_image
from acot.data.dataset import Dataset
from acot.data.image_validation import iter_validated_images
from acot.data.validation import EpisodeSummary
from acot.errors import ConfigError
from acot.utils.filesystem import save_image, validate_replaceable

SUFFIXES = (".png", ".jpg", ".jpeg")
MAX_ROW_COUNT, MAX_EPISODE_COUNT, COLUMN_COUNT = 12, 6, 6
THUMBNAIL_SIZE, PADDING, TITLE_HEIGHT = 200, 6, 20  # Pixels


def validate_output_path(file: Path) -> None:
    if file.suffix.lower() not in SUFFIXES:
        raise ConfigError(f"{file}: the name of the contact sheet must end in .png or .jpg.")
    validate_replaceable(file)


def write_contact_sheet(dataset: Dataset, episodes: Sequence[EpisodeSummary], file: Path) -> bool:
    """Draw one row per camera of a few episodes. Without any image, write nothing and return False."""
    episode_count = min(
        len(episodes), MAX_EPISODE_COUNT, max(1, MAX_ROW_COUNT // max(1, len(dataset.cameras)))
    )
    selected = [episodes[index] for index in np.linspace(0, len(episodes) - 1, episode_count, dtype=int)]
    rows = [
        row
        for episode in selected
        for row in _iter_rows(dataset, episode, include_bgr=episode is selected[0])
    ]
    if not any(thumbnails for _, thumbnails in rows):
        return False
    heights = [
        TITLE_HEIGHT + max(map(len, thumbnails.values()), default=0) + 2 * PADDING for _, thumbnails in rows
    ]
    sheet = Image.new(
        "RGB", (COLUMN_COUNT * (THUMBNAIL_SIZE + PADDING) + PADDING, sum(heights) + PADDING), "white"
    )
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for (title, thumbnails), top in zip(rows, np.cumsum([PADDING, *heights]).tolist(), strict=False):
        draw.text((PADDING, top), title, "black", font)
        for column, (frame, image) in enumerate(thumbnails.items()):
            left = PADDING + column * (THUMBNAIL_SIZE + PADDING)
            sheet.paste(Image.fromarray(image), (left, top + TITLE_HEIGHT))
            origin = (left + 4, top + TITLE_HEIGHT + 2)
            draw.text(origin, str(frame), "white", font, stroke_width=2, stroke_fill="black")
    save_image(file, sheet)
    return True


def _iter_rows(
    dataset: Dataset, episode: EpisodeSummary, include_bgr: bool
) -> Iterator[tuple[str, dict[int, np.ndarray]]]:
    sampled_frames = set(np.linspace(0, episode.length - 1, COLUMN_COUNT, dtype=int).tolist())
    for camera in dataset.cameras:
        frames = enumerate(iter_validated_images(dataset, episode.index, camera, []))
        thumbnails = {
            frame: resize_image(image, THUMBNAIL_SIZE) for frame, image in frames if frame in sampled_frames
        }
        title = f"{episode.name}: {camera}"
        if len(thumbnails) != len(sampled_frames):
            title += " (some frames cannot be decoded)"
        if dataset.get_image_corrections(episode.index, camera)[0]:
            yield title, thumbnails
            continue
        yield f'{title}, with color_order = "rgb"', thumbnails
        if include_bgr:
            yield (
                f'{title}, with color_order = "bgr"',
                {frame: thumbnail[..., ::-1] for frame, thumbnail in thumbnails.items()},
            )
