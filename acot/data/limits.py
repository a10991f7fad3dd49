"""Size limits that every reader checks before it allocates memory."""

from pathlib import Path

from acot.errors import DatasetError

MAX_IMAGE_SIZE = 8192
MAX_DIMENSIONS = 1024
MAX_FRAMES = 1_000_000  # Per episode
MAX_VALUES = 100_000_000  # Per episode, for the state and for the action
MAX_TEXT_BYTES = 2**28  # Per metadata file


def validate_file(file: Path) -> None:
    """Reject a missing file, or a Git LFS pointer."""
    if not file.is_file():
        raise DatasetError(f"{file}: the file is missing. Copy or download it again.")
    with file.open("rb") as handle:
        if handle.read(32).startswith(b"version https://git-lfs"):
            raise DatasetError(f"{file}: the file is a Git LFS pointer. Run `git lfs pull`.")


def validate_table_size(file: Path, name: str, row_count: int, width: int) -> None:
    if row_count > MAX_FRAMES or not 1 <= width <= MAX_DIMENSIONS or row_count * width > MAX_VALUES:
        raise DatasetError(
            f"{file}: {name} has {row_count:,} rows of {width:,} values. The limit for an episode is "
            f"{MAX_FRAMES:,} rows of 1 to {MAX_DIMENSIONS:,} values, and {MAX_VALUES:,} values in total."
        )


def validate_image_size(file: Path, height: int, width: int) -> None:
    if min(height, width) < 1 or max(height, width) > MAX_IMAGE_SIZE:
        raise DatasetError(
            f"{file}: the images are {width} x {height}. Width and height must be in [1, {MAX_IMAGE_SIZE}]."
        )
