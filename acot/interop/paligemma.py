"""Locates and validates PaliGemma's tokenizer, which few checkpoints include."""

import warnings
from contextlib import suppress
from pathlib import Path

from acot.codec.tokenizer import SubwordTokenizer
from acot.errors import AcotError, CheckpointError
from acot.types import ProgressCallback, ignore_progress
from acot.utils.filesystem import expand_user
from acot.utils.gcs import download_file

PUBLIC_TOKENIZER_URL = "gs://big_vision/paligemma_tokenizer.model"
VOCABULARY_SIZE = 257_152
# Relative to the checkpoint directory. LeRobot uses tokenizer/.
TOKENIZER_PATHS = [
    f"{prefix}{name}"
    for name in ("tokenizer.model", "paligemma_tokenizer.model", "tokenizer.json")
    for prefix in ("", "tokenizer/", "assets/")
]


def find_tokenizer(
    directory: Path, user_file: Path | None, option: str, progress: ProgressCallback = ignore_progress
) -> SubwordTokenizer:
    """Prefer the checkpoint's tokenizer, then `user_file` (the value of `option`), then the public one."""
    if bundled_file := next(filter(Path.is_file, (directory / path for path in TOKENIZER_PATHS)), None):
        tokenizer = _read_tokenizer(bundled_file)
        if user_file and _read_tokenizer(expand_user(user_file)) != tokenizer:
            warnings.warn(
                f"{option} is not used, because the checkpoint includes {bundled_file}.", stacklevel=1
            )
        return tokenizer
    if user_file:
        return _read_tokenizer(expand_user(user_file))
    try:
        return _read_tokenizer(download_file(PUBLIC_TOKENIZER_URL, progress))
    except AcotError as error:
        raise CheckpointError(
            f"{error}\nThe checkpoint has no tokenizer. Download that file on another machine, or "
            "tokenizer.model from hf://google/paligemma-3b-pt-224, which is gated: accept its license first. "
            f"Pass the file as {option}."
        ) from None


def validate_vocabulary_size(tokenizer: SubwordTokenizer, embedding_size: int, option: str) -> None:
    token_count = tokenizer.vocabulary_size
    # transformers adds an <image> token, which no prompt contains.
    if token_count > embedding_size + (tokenizer.kind == "tokenizers"):
        raise CheckpointError(
            f"The tokenizer has {token_count:,} tokens, but the weights embed {embedding_size:,}. "
            f"Pass the tokenizer that was used in training as {option}."
        )
    if token_count < embedding_size == VOCABULARY_SIZE:
        warnings.warn(
            f"The tokenizer is not PaliGemma's: it has {token_count:,} tokens, not {VOCABULARY_SIZE:,}.",
            stacklevel=1,
        )


def _read_tokenizer(file: Path) -> SubwordTokenizer:
    content = file.read_bytes()
    tokenizer = SubwordTokenizer("tokenizers" if content.startswith(b"{") else "sentencepiece", content)
    with suppress(Exception):  # The tokenizers library raises nothing narrower.
        if tokenizer.encode("go") and tokenizer.bos_id >= 0:
            return tokenizer
    raise CheckpointError(f"{file}: this is not PaliGemma's SentencePiece model or its tokenizer.json.")
