"""Opens the weights of a pi0.5 or ACoT-VLA checkpoint in Orbax or PyTorch format."""

from pathlib import Path

from acot.checkpoints.lazy_weights import PretrainedModel
from acot.codec.codec import LEROBOT_04_PADDING
from acot.errors import CheckpointError
from acot.interop import lerobot, paligemma
from acot.interop.jax_layout import build_jax_layout
from acot.interop.orbax import is_orbax, open_arrays
from acot.interop.pytorch_layout import WEIGHT_FILES, build_pytorch_layout, is_pytorch, open_tensors
from acot.interop.weight_mapping import MappedWeights, map_weights, reject_pi0

# These exclude the optimizer state and other copies of the weights.
DOWNLOAD_PATTERNS = [
    "params/*",
    *WEIGHT_FILES,
    lerobot.CONFIG_FILE,
    lerobot.ADAPTER_FILE,
    *paligemma.TOKENIZER_PATHS,
]


def is_pi05(directory: Path) -> bool:
    return is_orbax(directory) or (directory / lerobot.ADAPTER_FILE).exists() or is_pytorch(directory)


def validate_pi05_directory(directory: Path) -> None:
    if not is_pi05(directory):
        raise CheckpointError(
            f"{directory}: this is not a pi0.5 or ACoT-VLA checkpoint. Pass the directory that contains "
            "openpi's params/, or the model.safetensors of a PyTorch pi0.5."
        )


def open_weights(directory: Path, lora_scale: float = 1) -> MappedWeights:
    """`lora_scale` is alpha / rank, which is 1 in every variant that openpi defines."""
    lerobot.validate_architecture(directory)
    validate_pi05_directory(directory)
    tensors = open_arrays(directory) if is_orbax(directory) else open_tensors(directory)
    reject_pi0(directory, tensors)
    layout = build_jax_layout(tensors, lora_scale) if is_orbax(directory) else build_pytorch_layout(tensors)
    return map_weights(directory, layout)


def open_pi05(directory: Path, tokenizer_file: Path | None) -> PretrainedModel:
    mapped = open_weights(directory)
    tokenizer = paligemma.find_tokenizer(directory, tokenizer_file, "train.tokenizer")
    paligemma.validate_vocabulary_size(tokenizer, mapped.settings["vocabulary"], "train.tokenizer")
    padding = {"image_padding": LEROBOT_04_PADDING} if lerobot.is_trained_by_release_04(directory) else {}
    return PretrainedModel(mapped.settings | padding, mapped.weights, tokenizer)
