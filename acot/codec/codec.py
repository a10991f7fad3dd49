"""Conversion between physical units and the network's arrays, shared by training and inference.

Shapes: B batch, C cameras, P prompt tokens, T timesteps, S state dimensions, A action dimensions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
from PIL import Image

from acot.codec import aloha
from acot.codec.images import parse_image
from acot.codec.layout import NetworkLayout
from acot.codec.prompts import build_prompt_ids
from acot.codec.representation import Representation
from acot.codec.rotations import Rotations
from acot.codec.statistics import MAX_NORMALIZED_VALUE, Statistics
from acot.codec.tokenizer import PAD_TOKEN_ID, Tokenizer, WordTokenizer
from acot.config import ModelConfig, find_dimensions
from acot.errors import ConfigError
from acot.types import Embodiment, Observation

Target = Literal["actions", "reference"]
Quantity = Literal["state", "actions", "reference"]
# LeRobot 0.4, unlike later releases, pads the state in a prompt, and pads images before it normalizes them.
LEROBOT_04_STATE_WIDTH, LEROBOT_04_PADDING = 32, -3


def resize_image(image: np.ndarray, size: int) -> np.ndarray:
    """Resize uint8 RGB [height, width, 3] so that its longer side is `size`."""
    height, width = image.shape[:2]
    if max(height, width) == size:
        return image
    new_height, new_width = (max(1, length * size // max(height, width)) for length in (height, width))
    return np.asarray(Image.fromarray(image).resize((new_width, new_height), Image.Resampling.BILINEAR))


def copy_to_center(image: np.ndarray, canvas: np.ndarray) -> np.ndarray:
    """Write `image` into the center of the square `canvas`, and return `canvas`."""
    height, width = image.shape[:2]
    top, left = (len(canvas) - height) // 2, (len(canvas) - width) // 2
    canvas[top : top + height, left : left + width] = image
    return canvas


def resize_with_padding(image: np.ndarray, size: int, padding: int = 0) -> np.ndarray:
    """Resize and pad uint8 RGB [height, width, 3] to [size, size, 3]. A negative `padding` gives int16."""
    canvas = np.full((size, size, 3), padding, np.int16 if padding < 0 else np.uint8)
    return copy_to_center(resize_image(image, size), canvas)


def replace_black_padding(images: np.ndarray, padding: int) -> np.ndarray:
    """int16 [..., size, size, 3], from uint8 images that `resize_with_padding` centered on black."""
    padded, size = images.astype(np.int16), images.shape[-2]
    for view, source in ((padded, images), (padded.swapaxes(-2, -3), images.swapaxes(-2, -3))):
        is_content = source.max((-2, -1)) > 0
        leading, trailing = is_content.argmax(-1)[..., None], is_content[..., ::-1].argmax(-1)[..., None]
        leading = np.minimum(leading, trailing)  # Any further black line on one side belongs to the image.
        trailing = np.minimum(trailing, leading + (leading > 0))
        view[(np.arange(size) < leading) | (np.arange(size) >= size - trailing)] = padding
    return padded


def compute_target_offsets(config: ModelConfig, target: Target) -> np.ndarray:
    """The offset of each timestep of `target` from the observation, in control steps. The first is 0."""
    if target == "actions":
        return np.arange(config.action_horizon)
    return np.arange(config.reference_horizon) * config.reference_stride


def resolve_relative_dimensions(embodiment: Embodiment, relative: bool | list[int | str]) -> dict[int, int]:
    """Maps each action dimension that is learned as an offset to the state dimension that measures it."""
    if isinstance(relative, bool):
        return {
            index: action.state_index
            for index, action in enumerate(embodiment.actions)
            if relative and action.kind == "position" and action.state_index is not None
        }
    state_indices = {}
    for index in find_dimensions("data.relative", relative, embodiment.action_names):
        if (state_index := embodiment.get_state_index(index)) is None:
            raise ConfigError(
                f"data.relative: no state dimension measures '{embodiment.action_names[index]}'. Remove it "
                "from the list, or use the same name in data.state_names and data.action_names."
            )
        state_indices[index] = state_index
    return state_indices


@dataclass(frozen=True)
class Codec:
    """Converts observations to network inputs, and actions between physical and normalized units.

    A codec is stateless, and is stored in the checkpoint. Shapes: B batch, C cameras, P prompt tokens,
    T timesteps, S state dimensions, A action dimensions.

    Attributes:
        model: The model's config.
        embodiment: The robot's state dimensions, action dimensions and cameras.
        relative: Maps each action dimension that is an offset from the state to its state dimension.
        normalization: The normalization method.
        statistics: The training statistics of the state, the actions and the reference.
        tokenizer: The tokenizer for instructions.
        bounded: False normalizes as openpi does, without minimum scales or clipping.
        rotations: The dimensions that are unwrapped to be continuous.
        adapt_to_pi: Whether openpi's ALOHA conversion applies. None if the checkpoint does not record it.
        layout: The embodiment's position in a co-trained network. None if the network has no other.
    """

    model: ModelConfig
    embodiment: Embodiment
    relative: dict[int, int]
    normalization: Literal["mean_std", "quantile"]
    statistics: dict[Quantity, Statistics]
    tokenizer: Tokenizer
    bounded: bool = True
    rotations: Rotations = field(default_factory=Rotations)
    adapt_to_pi: bool | None = False
    layout: NetworkLayout | None = None

    @cached_property
    def representation(self) -> Representation:
        """The coordinate conversion that precedes normalization."""
        return Representation(self.relative, self.rotations, bool(self.adapt_to_pi))

    @cached_property
    def robot_statistics(self) -> dict[Quantity, Statistics]:
        """`statistics` in the robot's coordinates, for comparisons with its states and limits."""
        return {
            name: self.representation.decode_state_statistics(statistics)
            if name == "state"
            else self.representation.decode_action_statistics(statistics)
            for name, statistics in self.statistics.items()
        }

    def infer_conventions(self, is_onnx: bool) -> "Codec":
        """Infer `adapt_to_pi` and `model.image_padding`, which `acot import` omitted before format 4.

        Args:
            is_onnx: Whether the checkpoint is an ONNX export, whose graph accepts only uint8 images.

        Returns:
            A codec with the inferred values.
        """
        embodiment = self.embodiment
        if self.statistics["state"].has_estimated_range():  # Unlike LeRobot, openpi stores no range.
            is_unknown = aloha.has_aloha_shape(embodiment.state_dim, embodiment.action_dim)
            return replace(self, adapt_to_pi=None if is_unknown else False)
        if self.model.prompt_state_width != LEROBOT_04_STATE_WIDTH or is_onnx:
            return self
        return replace(self, model=self.model.model_copy(update={"image_padding": LEROBOT_04_PADDING}))

    def resolve_adapt_to_pi(self, checkpoint: str, adapt_to_pi: bool | None) -> "Codec":
        """Set `adapt_to_pi` for a checkpoint that does not record it.

        Args:
            checkpoint: The checkpoint's name, for the error message.
            adapt_to_pi: The requested value. None changes nothing.

        Returns:
            A codec with the requested value.

        Raises:
            ConfigError: The checkpoint stores a different value.
        """
        if adapt_to_pi is None or adapt_to_pi == self.adapt_to_pi:
            return self
        if self.adapt_to_pi is not None:
            raise ConfigError(
                f"{checkpoint}: adapt_to_pi is {adapt_to_pi}, but the checkpoint stores {self.adapt_to_pi}, "
                f"which applies automatically. Remove the option --{'' if adapt_to_pi else 'no-'}adapt-to-pi."
            )
        embodiment = aloha.annotate_aloha_actions(self.embodiment) if adapt_to_pi else self.embodiment
        return replace(self, embodiment=embodiment, adapt_to_pi=adapt_to_pi)

    @property
    def action_width(self) -> int:
        """The network's action dimension, including zero padding."""
        return self.model.action_width or (self.layout or self.embodiment).action_dim

    @property
    def action_mask(self) -> np.ndarray:
        """[action_width], False for the dimensions that only another robot has, which have no loss."""
        mask = np.ones(self.action_width, bool)
        mask[self.embodiment.action_dim : (self.layout or self.embodiment).action_dim] = False
        return mask

    @property
    def state_width(self) -> int:
        """The network's state dimension, including zero padding and group indicators."""
        return len((self.layout or self.embodiment).state_names)

    @property
    def group_index(self) -> int:
        """Identifies the robot and the control frequency in a co-trained network."""
        return self.layout.group_index if self.layout else 0

    @property
    def slot_cameras(self) -> tuple[str, ...]:
        """A camera name for each slot that any embodiment of the network uses."""
        return self.layout.slot_cameras if self.layout else self.embodiment.cameras

    @property
    def camera_indices(self) -> list[int]:
        """The slot of each of the embodiment's cameras."""
        return list(self.layout.camera_indices if self.layout else range(len(self.embodiment.cameras)))

    @property
    def camera_slots(self) -> int:
        """The network's camera count, including masked padding cameras."""
        return self.model.camera_slots or len(self.slot_cameras)

    @property
    def example_instruction(self) -> str:
        """A valid instruction, for warm-up calls."""
        return self.tokenizer.words[0] if isinstance(self.tokenizer, WordTokenizer) else "pick"

    @cached_property
    def _scaling(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {
            name: statistics.compute_scaling(self.normalization, self.bounded)
            for name, statistics in self.statistics.items()
        }

    def preprocess_images(self, observation: Observation) -> np.ndarray:
        """Resize and pad the observation's images.

        Args:
            observation: Must have a uint8 RGB image [height, width, 3] for each camera of the embodiment.

        Returns:
            The images in the embodiment's camera order, [C, image_size, image_size, 3].

        Raises:
            AcotError: An image is missing, or has the wrong dtype or shape.
        """
        images = (parse_image(observation, camera) for camera in self.embodiment.cameras)
        size, padding = self.model.image_size, self.model.padding_pixel
        return np.stack([resize_with_padding(image, size, padding) for image in images])

    def encode_inputs(
        self, images: np.ndarray, state: np.ndarray, instructions: Sequence[str]
    ) -> tuple[np.ndarray, ...]:
        """Build a batch of network inputs.

        Args:
            images: Stacked results of `preprocess_images`, [B, C, image_size, image_size, 3].
            state: The state in physical units, [B, S].
            instructions: One instruction per sample.

        Returns:
            The images [B, camera_slots, image_size, image_size, 3], the image mask [B, camera_slots], the
            token IDs [B, P], the token mask [B, P] and the normalized state [B, state_width].

        Raises:
            ConfigError: A prompt has more than `model.prompt_length` tokens.
        """
        center, scale = self._scaling["state"]
        normalized_state = (self.representation.encode_state(state) - center) / scale
        if self.bounded:
            normalized_state = normalized_state.clip(-MAX_NORMALIZED_VALUE, MAX_NORMALIZED_VALUE)
        if self.layout:
            normalized_state = self.layout.pad_state(normalized_state)
        tokens = np.full((len(state), self.model.prompt_length), PAD_TOKEN_ID, np.int64)
        token_mask = np.zeros(tokens.shape, bool)
        prompts: dict[str, list[int]] = {}
        for index, instruction in enumerate(instructions):
            if self.model.state_in_prompt or instruction not in prompts:
                prompts[instruction] = self.encode_prompt(instruction, normalized_state[index])
            length = len(prompts[instruction])
            tokens[index, :length], token_mask[index, :length] = prompts[instruction], True
        image_mask = np.tile(np.isin(range(self.camera_slots), self.camera_indices), (len(state), 1))
        if images.dtype != self.model.image_dtype:  # The training cache stores uint8.
            images = replace_black_padding(images, self.model.padding_pixel)
        if self.camera_indices != list(range(self.camera_slots)):
            slots = np.zeros((len(images), self.camera_slots, *images.shape[2:]), images.dtype)
            slots[:, self.camera_indices] = images
            images = slots
        return images, image_mask, tokens, token_mask, normalized_state.astype(np.float32)

    def encode_actions(self, target: Target, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Normalize action chunks or references.

        Args:
            target: "actions" or "reference", which selects the statistics.
            actions: Values in physical units, [B, T, A].
            state: The state at the time of the observation in physical units, [B, S].

        Returns:
            Normalized, zero-padded float32 values, [B, T, action_width].
        """
        center, scale = self._scaling[target]
        encoded = np.zeros((*actions.shape[:2], self.action_width), np.float32)
        encoded[..., : len(center)] = (self.representation.encode_actions(actions, state) - center) / scale
        return encoded

    def decode_actions(self, target: Target, encoded: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Invert `encode_actions`.

        Args:
            target: "actions" or "reference", which selects the statistics.
            encoded: The network's normalized output, [B, T, action_width].
            state: The state at the time of the observation in physical units, [B, S].

        Returns:
            float32 values in physical units, [B, T, A].
        """
        center, scale = self._scaling[target]
        decoded = self.representation.decode_actions(encoded[..., : len(center)] * scale + center, state)
        return decoded.astype(np.float32)

    def encode_prompt(self, instruction: str, normalized_state: np.ndarray) -> list[int]:
        """Tokenize an instruction in the backbone's prompt format.

        Args:
            instruction: The language instruction.
            normalized_state: The state [S], which is used only with `model.state_in_prompt`.

        Returns:
            The token IDs, without padding.

        Raises:
            ConfigError: The prompt has more than `model.prompt_length` tokens.
        """
        token_ids = build_prompt_ids(self.model, self.tokenizer, instruction, normalized_state)
        if len(token_ids) > self.model.prompt_length:
            raise ConfigError(
                f"The prompt for '{instruction:.60}' has {len(token_ids)} tokens, "
                f"but model.prompt_length is {self.model.prompt_length}."
            )
        return token_ids
