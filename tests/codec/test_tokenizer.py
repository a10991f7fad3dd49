"""Instructions with different meanings get different tokens."""

from itertools import chain
from types import SimpleNamespace

import pytest

import acot
from acot.codec.prompts import validate_distinct_prompts
from acot.codec.tokenizer import SubwordTokenizer, WordTokenizer, split_tokens
from acot.config import ModelConfig
from tests.pretrained import train_toy_tokenizer

DISTINCT_INSTRUCTIONS = [
    ("turn by -90 degrees", "turn by +90 degrees", "turn by 90 degrees"),
    ("rotate-90", "rotate 90", "rotate+90"),
    ("move -x", "move +x", "move x", "move x-"),
    ("move 1.5 cm", "move 15 cm", "move 1 5 cm", "move 1,5 cm", "move 1/5 cm", "move .5 cm", "move 5 cm"),
    ("x -1 y +1", "x +1 y -1"),
    ("push <", "push >", "push ←", "push →", "push 🔴", "push 🔵", "push #", "push *", "push"),
    ("press ?", "press !", "press (", "press )", "press .", "press"),
    ("move 5'", 'move 5"', "move 5%", "move 5°"),
    ("press A", "press a"),
    ("take the US plug", "take the Us plug", "take the us plug"),
    ("10² times", "102 times"),
    ("die Maße", "die Masse"),
    ("旋转-90度", "旋转+90度", "旋转90度"),
    ("поверни на \N{MINUS SIGN}90", "поверни на 90"),
    ("หยิบลูกบอล", "หยิบแก้ว", "공을 집어", "컵을 집어"),
]


@pytest.mark.parametrize("instructions", [*DISTINCT_INSTRUCTIONS, tuple(chain(*DISTINCT_INSTRUCTIONS))])
@pytest.mark.parametrize("parent", [WordTokenizer(), WordTokenizer(("pick", "90"))], ids=["new", "format 3"])
def test_word_tokenizer_separates_distinct_instructions(instructions, parent):
    tokenizer = parent.extend_vocabulary(instructions)
    assert len({tuple(tokenizer.encode(text)) for text in instructions}) == len(instructions)
    assert tokenizer.words[: len(parent.words)] == parent.words
    assert tokenizer.extend_vocabulary(instructions) == tokenizer


def test_split_tokens_preserves_signs_and_decimals():
    expected = ["Move", "-0.5cm", ",", "pick", "up", "+3", "拿", "-90", "."]
    assert split_tokens("Move -0.5cm, pick-up \N{FULLWIDTH PLUS SIGN}3 拿-90.") == expected


def test_word_tokenizer_ignores_redundant_case_and_punctuation():
    tokenizer = WordTokenizer().extend_vocabulary(["Pick the cube.", "pick the cube", "turn_left, 90"])
    assert tokenizer.words == ("90", "cube", "left", "pick", "the", "turn")
    assert tokenizer.encode("PICK the 'cube'!") == tokenizer.encode("pick the cube")
    assert tokenizer.encode("turn +90") == tokenizer.encode("turn 90")
    assert tokenizer.find_unknown_words("Turn, -90!") == ["-90"]


def test_legacy_tokenizer_preserves_ids_and_reports_dropped_sign():
    stored = WordTokenizer(("5", "90", "turn"))
    assert stored.encode("Turn -90.5") == [3, 2, 1]
    assert (stored.find_unknown_words("Turn -90."), stored.find_unknown_words("Turn 90.")) == (["-90"], [])
    assert stored.extend_vocabulary(["turn -90", "Turn -90."]) == stored


def test_validate_distinct_prompts_rejects_collision():
    model_config, tokenizer = (
        ModelConfig(backbone="pi05"),
        SubwordTokenizer("sentencepiece", train_toy_tokenizer()),
    )
    validate_distinct_prompts(model_config, tokenizer, ["pick_up", "pick up", "turn -90", "turn +90"])
    # Without byte fallback, every character outside the vocabulary is the unknown token.
    tokenizer.__dict__["backend"] = SimpleNamespace(
        encode=lambda text: list(text.encode("ascii", "replace")), bos_id=lambda: 1, unk_id=lambda: ord("?")
    )
    assert tokenizer.find_unknown_words("pick 球") == ["球"]
    with pytest.raises(acot.AcotError, match="'pick 杯' and 'pick 球' get the same tokens"):
        validate_distinct_prompts(model_config, tokenizer, ["pick 球", "pick 杯"])
