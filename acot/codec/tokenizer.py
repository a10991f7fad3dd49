"""Text to token IDs, with a word vocabulary from the dataset or a pretrained subword tokenizer."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Annotated, Any, Literal

from pydantic import Field

from acot.errors import AcotError, CheckpointError

PAD_TOKEN_ID = 0
MAX_INSTRUCTION_CHARACTERS = 10_000
MAX_LISTED_WORDS = 40
# Chinese and Japanese have no spaces between words, so each of their characters is a token.
CJK_RANGES = "\u3040-\u30ff\u3400-\u9fff"
WORD_PATTERN = re.compile(rf"[{CJK_RANGES}]|[^\s{CJK_RANGES}]+")

# Matches character classes: `a` is a letter, and `0` a digit. A hyphen between two words is dropped.
TOKEN_PATTERN = re.compile(r"(?:(?<![a0])[+-]?\.?(?=0))?(?:[a0]|(?<=0)[-+.,:/](?=0))+|(?!(?<=[a0])-a)\S")
SYMBOLS = set("-%#&*/@\\\N{PRIME}‰")  # Unicode classifies them as punctuation.


def _validate_length(text: str) -> None:
    if len(text) > MAX_INSTRUCTION_CHARACTERS:
        raise AcotError(
            f"An instruction must have at most {MAX_INSTRUCTION_CHARACTERS} characters, got {len(text)}."
        )


def split_words(text: str) -> list[str]:
    """Words without case, punctuation or symbols."""
    _validate_length(text)
    folded = unicodedata.normalize("NFKC", text).casefold()
    return WORD_PATTERN.findall(
        "".join(char if unicodedata.category(char)[0] in "LMN" else " " for char in folded)
    )


def split_tokens(text: str) -> list[str]:
    """Words, signed or decimal numbers, symbols and punctuation marks, in their original case."""
    _validate_length(text)
    text = unicodedata.normalize("NFC", "".join(map(_normalize_character, text)))
    classes = "".join(map(_classify_character, text))
    return [text[match.start() : match.end()] for match in TOKEN_PATTERN.finditer(classes)]


def normalize_instruction(text: str) -> tuple[str, ...]:
    """The tokens of `text` without case and punctuation. Distinct results need distinct token IDs."""
    return tuple(token.lower() for token in split_tokens(text) if not _is_punctuation(token))


def _normalize_character(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Pd" or character == "\N{MINUS SIGN}":
        return "-"
    # NFKC would turn the superscript in 10² into another digit.
    return character if category == "No" else unicodedata.normalize("NFKC", character)


def _classify_character(character: str) -> str:
    """The class of `character` in `TOKEN_PATTERN`."""
    if character.isspace() or character in "+-.,:/":
        return character
    if character.isdecimal():
        return "0"
    is_letter = unicodedata.category(character)[0] in "LMN"
    return "a" if is_letter and not re.match(f"[{CJK_RANGES}]", character) else "?"


def _is_punctuation(token: str) -> bool:
    return token in ("|", "`") or (
        len(token) == 1 and token not in SYMBOLS and unicodedata.category(token)[0] in "PC"
    )


def _find_distinguishing_tokens(instructions: Iterable[str]) -> set[str]:
    """The punctuation marks and the spellings without which some of `instructions` would be equal."""
    groups = defaultdict(set)
    for text in instructions:
        tokens = split_tokens(re.sub(r"(?<=\w)[.!。]+\s*$", "", text))
        if tokens and len(tokens[0]) > 1 and tokens[0].istitle():
            tokens[0] = tokens[0].lower()
        groups[normalize_instruction(text)].add(tuple(tokens))
    distinguishing: set[str] = set()
    for group in (group for group in groups.values() if len(group) > 1):
        distinguishing.update(filter(_is_punctuation, chain(*group)))
        words = ([token for token in tokens if not _is_punctuation(token)] for tokens in group)
        for spellings in map(set, zip(*words, strict=True)):
            # One spelling, preferably the lowercase one, maps to the lowercase token.
            distinguishing |= spellings - {max(sorted(spellings), key=lambda word: word == word.lower())}
    return distinguishing


@dataclass(frozen=True)
class WordTokenizer:
    """A vocabulary of the words in the training instructions."""

    words: tuple[str, ...] = ()
    kind: Literal["words"] = "words"
    keeps_symbols: bool = False  # False in checkpoints before format 4, which use `split_words`

    def extend_vocabulary(self, instructions: Iterable[str]) -> "WordTokenizer":
        """A copy with the new tokens appended, so that distinct `instructions` get distinct token IDs."""
        texts = set(instructions)
        exact_tokens = _find_distinguishing_tokens(texts)
        if self.words and not self.keeps_symbols and not exact_tokens:
            sequences = {tuple(split_words(text)) for text in texts}
            if len(sequences) >= len(set(map(normalize_instruction, texts))):
                return replace(self, words=self._append_words(chain(*sequences)))
        folded_tokens = (
            token.lower()
            for text in texts
            for token in split_tokens(text)
            if token not in exact_tokens and token not in self.token_ids and not _is_punctuation(token)
        )
        return WordTokenizer(self._append_words(chain(exact_tokens, folded_tokens)), keeps_symbols=True)

    def _append_words(self, words: Iterable[str]) -> tuple[str, ...]:
        return (*self.words, *sorted(set(words) - set(self.words)))

    @cached_property
    def token_ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words, PAD_TOKEN_ID + 1)}

    @property
    def vocabulary_size(self) -> int:
        return len(self.words) + 1

    def encode(self, text: str) -> list[int]:
        """Out-of-vocabulary tokens are dropped, since they have no trained embedding."""
        return [self.token_ids[token] for token in self._split_text(text) if token in self.token_ids]

    def find_unknown_words(self, text: str) -> list[str]:
        tokens = self._split_text(text)
        if not self.keeps_symbols:  # `split_words` drops signs, decimal points and symbols.
            tokens += [token for token in normalize_instruction(text) if split_words(token) != [token]]
        unknown = (token for token in tokens if token not in self.token_ids and not _is_punctuation(token))
        return list(dict.fromkeys(unknown))

    def _split_text(self, text: str) -> list[str]:
        if not self.keeps_symbols:
            return split_words(text)
        return list(map(self._resolve_spelling, split_tokens(text)))

    def _resolve_spelling(self, token: str) -> str:
        """The first spelling that the vocabulary has: exact, lowercase, or without a plus sign."""
        folded = token.lower()
        spellings = (token, folded, folded.removeprefix("+"))
        return next((spelling for spelling in spellings if spelling in self.token_ids), folded)

    def describe_vocabulary(self) -> str:
        omitted_count = len(self.words) - MAX_LISTED_WORDS
        suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
        return ", ".join(self.words[:MAX_LISTED_WORDS]) + suffix


@dataclass(frozen=True)
class SubwordTokenizer:
    """A SentencePiece model, or a tokenizer.json. `content` is the file, which checkpoints store."""

    kind: Literal["sentencepiece", "tokenizers"]
    content: Annotated[bytes, Field(exclude=True)] = field(repr=False)

    @cached_property
    def backend(self) -> Any:
        if self.kind == "sentencepiece":
            from sentencepiece import SentencePieceProcessor

            return SentencePieceProcessor(model_proto=self.content)
        from tokenizers import Tokenizer

        # Without the added tokens, text such as "<image>" cannot become a special token.
        overrides: dict[str, Any] = {
            "added_tokens": [],
            "post_processor": None,
            "padding": None,
            "truncation": None,
        }
        tokenizer = Tokenizer.from_str(json.dumps(json.loads(self.content) | overrides))
        # tokenizers 1.0 and later require `compile`.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    @cached_property
    def _token_ids(self) -> dict[str, int]:
        definition = json.loads(self.content)
        return definition["model"]["vocab"] | {
            token["content"]: token["id"] for token in definition["added_tokens"]
        }

    @property
    def vocabulary_size(self) -> int:
        if self.kind == "sentencepiece":
            return self.backend.vocab_size()
        return max(self._token_ids.values()) + 1

    @property
    def bos_id(self) -> int:
        """The beginning-of-sequence token of a Gemma prompt."""
        return self.backend.bos_id() if self.kind == "sentencepiece" else self.get_token_id("<bos>")

    def get_token_id(self, token: str) -> int:
        """Look up a regular or special token. Requires a tokenizer.json."""
        if token not in self._token_ids:
            raise CheckpointError(f"The tokenizer has no token '{token}'.")
        return self._token_ids[token]

    def encode(self, text: str) -> list[int]:
        """The token IDs, without beginning-of-sequence or end-of-sequence tokens."""
        _validate_length(text)
        text = text.encode(errors="replace").decode()  # A terminal in another encoding leaves surrogates.
        if self.kind == "sentencepiece":
            return self.backend.encode(text)
        return self.backend.encode(text).ids if text.strip() else []

    def find_unknown_words(self, text: str) -> list[str]:
        """Always empty for a vocabulary with byte fallback."""
        if self._unknown_id is None or self._unknown_id not in self.encode(text):
            return []
        return [word for word in dict.fromkeys(text.split()) if self._unknown_id in self.encode(word)]

    @cached_property
    def _unknown_id(self) -> int | None:
        if self.kind == "sentencepiece":
            return self.backend.unk_id()
        model = json.loads(self.content)["model"]
        return model["vocab"].get(model.get("unk_token"))

    def describe_vocabulary(self) -> str:
        return "any text that is not blank"


Tokenizer = Annotated[WordTokenizer | SubwordTokenizer, Field(discriminator="kind")]
TOKENIZER_FILES = {"sentencepiece": "tokenizer.model", "tokenizers": "tokenizer.json"}
