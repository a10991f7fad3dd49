"""An episode of a dataset, with access to its images.

Shapes: T frames, S state dimensions, A action dimensions.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from acot.errors import DatasetError, suggest_choice
from acot.types import Episode, Observation
from acot.utils.cgroups import get_available_host_memory

MAX_MEMORY_FRACTION = 0.5  # Of the available memory, for one camera's decoded images


class UnknownCameraError(DatasetError, KeyError):
    """Also a KeyError, as the Mapping protocol requires."""

    __str__ = DatasetError.__str__  # KeyError's would quote the message.


class EpisodeImages(Mapping[str, np.ndarray]):
    """Each camera's uint8 RGB images [T, height, width, 3], which are decoded on first access."""

    def __init__(
        self, cameras: Sequence[str], frame_count: int, iter_frames: Callable[[str], Iterator[np.ndarray]]
    ) -> None:
        self._cameras, self._frame_count, self._iter_frames = cameras, frame_count, iter_frames
        self._decoded_images: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self._cameras)

    def __iter__(self) -> Iterator[str]:
        return iter(self._cameras)

    def __contains__(self, camera: object) -> bool:
        return camera in self._cameras

    def __getitem__(self, camera: str) -> np.ndarray:
        frames = self.iter_frames(camera)
        if camera not in self._decoded_images:
            images = np.empty((0, 0, 0, 3), np.uint8)
            for index, frame in zip(range(self._frame_count), frames, strict=True):
                if index == 0:
                    images = self._allocate_images(camera, frame)
                images[index] = frame
            self._decoded_images[camera] = images
        return self._decoded_images[camera]

    def iter_frames(self, camera: str) -> Iterator[np.ndarray]:
        """Decode one camera's images one at a time, in constant memory.

        Args:
            camera: The camera's name.

        Returns:
            An iterator of T images, each [height, width, 3].

        Raises:
            UnknownCameraError: If there is no such camera. It is a DatasetError and a KeyError.
        """
        if camera not in self:
            hint = suggest_choice(str(camera), self._cameras)
            raise UnknownCameraError(f"The episode has no camera {camera!r}. {hint}")
        return self._iter_frames(camera)

    def _allocate_images(self, camera: str, frame: np.ndarray) -> np.ndarray:
        byte_count, available_bytes = self._frame_count * frame.nbytes, get_available_host_memory()
        if byte_count > MAX_MEMORY_FRACTION * available_bytes:
            raise DatasetError(
                f"The images of '{camera}' take {byte_count / 1e9:.1f} GB, which is over half of the "
                f"{available_bytes / 1e9:.1f} GB of available memory. Use images.iter_frames(camera)."
            )
        return np.empty((self._frame_count, *frame.shape), np.uint8)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DatasetEpisode(Episode):
    """One episode of a `Dataset`. Its length is the frame count T, and action t follows observation t.

    Attributes:
        name (str): A name that is unique within the dataset.
        state (np.ndarray): Measured states [T, S], float32.
        action (np.ndarray): Actions [T, A], float32.
        instructions (Sequence[str]): The instruction of each frame; empty where the data has none.
        success: The success label, or None without one.
        images: Each camera's images. They are decoded on first access, and kept as long as the episode.
    """

    success: bool | None
    images: EpisodeImages

    __eq__, __hash__ = object.__eq__, object.__hash__  # The inherited ones fail on arrays.

    def __repr__(self) -> str:
        return (
            f"<DatasetEpisode {self.name!r}: {self.instruction!r}, state {self.state.shape}, "
            f"action {self.action.shape}, cameras {list(self.images)}>"
        )

    @property
    def instruction(self) -> str:
        """The first frame's instruction. In an episode with subtasks, later frames have others."""
        return self.instructions[0] if len(self) else ""

    def iter_observations(self) -> Iterator[Observation]:
        """Yield each frame as a policy's input, decoding the images one at a time."""
        streams = [self.images.iter_frames(camera) for camera in self.images]
        for state, instruction, *frames in zip(self.state, self.instructions, *streams, strict=True):
            yield Observation(dict(zip(self.images, frames, strict=True)), state, instruction)
