"""The prompt format of each backbone.

Shapes: S state dimensions.
"""

from collections.abc import Callable, Iterable
from itertools import chain

import numpy as np

from acot.codec.tokenizer import SubwordTokenizer, Tokenizer, WordTokenizer, normalize_instruction
from acot.config import ModelConfig
from acot.errors import ConfigError, DatasetError
from acot.registry import import_target

PI05_BIN_EDGES = np.linspace(-1, 1, 257)[:-1]

# From an instruction and the normalized state [S] (None without `state_in_prompt`) to the text's token IDs
PromptBuilder = Callable[[SubwordTokenizer, str, np.ndarray | None], list[int]]


def build_prompt_ids(
    config: ModelConfig, tokenizer: Tokenizer, instruction: str, state: np.ndarray
) -> list[int]:
    """The token IDs of the image template and the text. `state` [S] is normalized."""
    spec = config.backbone_spec
    if isinstance(tokenizer, WordTokenizer):
        if any(spec.image_template):
            raise ConfigError(
                f"model.backbone '{config.backbone}' requires its pretrained tokenizer. Set train.start."
            )
        if config.state_in_prompt:
            raise ConfigError("model.state_in_prompt requires a pretrained tokenizer. Set train.start.")
        return tokenizer.encode(instruction)
    if spec.prompt_builder is None:
        raise ConfigError(
            f"model.backbone '{config.backbone}' builds its vocabulary from the dataset, and does not "
            "support a pretrained tokenizer. Remove train.tokenizer."
        )
    build_prompt: PromptBuilder = import_target(spec.prompt_builder)
    padded_state = np.pad(state, (0, max(0, (config.prompt_state_width or 0) - len(state))))
    text_ids = build_prompt(tokenizer, instruction, padded_state if config.state_in_prompt else None)
    return [*encode_image_template(config, tokenizer), *text_ids]


def validate_distinct_prompts(config: ModelConfig, tokenizer: Tokenizer, instructions: Iterable[str]) -> None:
    """Raise if two instructions that differ in more than case and punctuation get the same tokens."""
    instructions_by_ids: dict[tuple[int, ...], str] = {}
    for instruction in sorted(instructions):
        token_ids = tuple(build_prompt_ids(config, tokenizer, instruction, np.zeros(0)))
        previous = instructions_by_ids.setdefault(token_ids, instruction)
        if previous != instruction and normalize_instruction(previous) != normalize_instruction(instruction):
            raise DatasetError(
                f"The instructions '{previous:.80}' and '{instruction:.80}' get the same tokens, so the "
                "policy cannot distinguish them. Reword one with data.instructions."
            )


def encode_image_template(config: ModelConfig, tokenizer: SubwordTokenizer) -> list[int]:
    return [tokenizer.get_token_id(token) for token in chain(*config.backbone_spec.image_template)]


def build_pi05_prompt(tokenizer: SubwordTokenizer, instruction: str, state: np.ndarray | None) -> list[int]:
    """Each state dimension is discretized into 256 bins over [-1, 1], with bin -1 for lower values."""
    text = instruction.strip().replace("_", " ").replace("\n", " ")
    if state is None:
        # With a tokenizer.json, `encode` returns no tokens for whitespace.
        is_sentencepiece = tokenizer.kind == "sentencepiece"
        newline_ids = tokenizer.encode("\n") if is_sentencepiece else [tokenizer.get_token_id("\n")]
        return [tokenizer.bos_id, *tokenizer.encode(text), *newline_ids]
    bins = " ".join(map(str, np.digitize(state, PI05_BIN_EDGES) - 1))
    return [tokenizer.bos_id, *tokenizer.encode(f"Task: {text}, State: {bins};\nAction: ")]


def build_smolvlm_prompt(
    tokenizer: SubwordTokenizer, instruction: str, state: np.ndarray | None
) -> list[int]:
    """The user turn after the images, and the start of the assistant turn.

    Each digit is a token, so three digits keep each state dimension at a fixed offset from the action tokens.
    Unlike clipping, tanh distinguishes values outside [-1, 1], so any normalization works.
    """
    text = instruction.strip()
    if state is not None:
        bins = (500 * (1 + np.tanh(state))).astype(int).clip(0, 999)
        text += "\nState: " + " ".join(f"{value:03d}" for value in bins)
    end_of_turn_id = tokenizer.get_token_id("<end_of_utterance>")
    return [*tokenizer.encode(text), end_of_turn_id, *tokenizer.encode("\nAssistant:")]
