"""The functions of smolvlm_parity.py that run in an environment with `transformers`, without acot."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoProcessor,
    PreTrainedTokenizerFast,
    SmolVLMConfig,
    SmolVLMForConditionalGeneration,
)

SPECIAL_TOKENS = [
    "<pad>",
    "<|im_start|>",
    "<global-img>",
    "<fake_token_around_image>",
    "<image>",
    "<end_of_utterance>",
]


def write_tiny_model(directory: str) -> None:
    """Write a SmolVLM with random weights, and a byte-level tokenizer with a few merges."""
    merges = [("U", "s"), ("e", "r"), ("Us", "er"), ("Ġ", "t"), ("h", "e"), ("Ġt", "he")]
    subwords = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({subword: index for index, subword in enumerate(subwords)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(f"{directory}/tokenizer.json", pretty=False)

    text = {"model_type": "llama", "vocab_size": 272, "hidden_size": 20, "intermediate_size": 28}
    text |= {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6}
    text |= {"rope_theta": 500, "rms_norm_eps": 1e-2}
    vision = {"hidden_size": 12, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"image_size": 32, "patch_size": 4}
    token_ids = {
        "image_token_id": tokenizer.token_to_id("<image>"),
        "pad_token_id": tokenizer.token_to_id("<pad>"),
    }
    model = SmolVLMForConditionalGeneration(
        SmolVLMConfig(text_config=text, vision_config=vision, scale_factor=2, **token_ids)
    )
    torch.manual_seed(0)
    with torch.no_grad():  # Biases of 0 and norms of 1 would hide a wrong key mapping.
        for name, weight in model.named_parameters():
            weight.normal_(float("norm" in name and name.endswith("weight")), 0.25)
    model.save_pretrained(directory)
    Path(directory, "generation_config.json").unlink()


@torch.no_grad()
def record_reference(
    directory: str, processor_directory: str, turns: list[tuple[str, int]], file: str
) -> None:
    """Add the model's inputs, keys and values [layers, tokens, kv_heads, head_dim] to `file`'s images."""
    images = load_file(file)["pictures"]  # The stored key of the images
    model = SmolVLMForConditionalGeneration.from_pretrained(directory, dtype=torch.float32).model
    processor = AutoProcessor.from_pretrained(processor_directory)
    if directory != processor_directory:
        processor.tokenizer = PreTrainedTokenizerFast(
            tokenizer_file=f"{directory}/tokenizer.json", pad_token="<pad>"
        )
        processor.image_token_id = model.config.image_token_id
    size, image_processor = images.shape[2], processor.image_processor
    image_processor.do_image_splitting = False
    image_processor.size.longest_edge = image_processor.max_image_size["longest_edge"] = size
    processor.image_seq_len = (
        size // model.config.vision_config.patch_size // model.config.scale_factor
    ) ** 2

    def format_prompt(text: str, image_count: int) -> str:
        content: list[Any] = [{"type": "image"}] * image_count + [{"type": "text", "text": text}]
        return processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )

    inputs = processor(
        text=[format_prompt(*turn) for turn in turns],
        images=[
            list(sample[:image_count].numpy()) for sample, (_, image_count) in zip(images, turns, strict=True)
        ],
        padding=True,
        padding_side="right",
        return_tensors="pt",
    )
    layers = model(**inputs, use_cache=True).past_key_values.layers
    attention_mask = inputs["attention_mask"].bool()
    recorded = {name: inputs[name].contiguous() for name in ("input_ids", "attention_mask", "pixel_values")}
    for name in ("keys", "values"):
        recorded[name] = torch.stack(
            [getattr(layer, name).transpose(1, 2)[attention_mask] for layer in layers]
        )
    save_file(recorded | {"pictures": images.clone()}, file)


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
