"""Compare acot's token ids, pixels, keys and values with those of `transformers` on the SmolVLM2 weights.

Usage, from the repository's root: python -m benchmarks.smolvlm_parity --python ENV/bin/python

ENV has transformers 5, torchvision and num2words. It is a separate environment because transformers needs an
older `tokenizers` than acot is tested with. --record writes the random model and recordings in tests/smolvlm.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from acot.interop.sources import HUB_FILES
from acot.utils.hub import download_snapshot, is_hub_uri
from tests.smolvlm.case import (
    TINY_IMAGE_SIZES,
    TINY_MODEL_DIRECTORY,
    USER_TURNS,
    compute_parity_errors,
    make_images,
)

MODEL = "hf://HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
PIXEL_TOLERANCE, CACHE_TOLERANCE = 1e-6, 1e-3


def call_in_transformers(python: str, function: str, **arguments: Any) -> None:
    script = Path(__file__).with_name("transformers_worker.py")
    if subprocess.run([python, script, function, json.dumps(arguments, default=str)], check=False).returncode:
        sys.exit(f"transformers failed in {function}.")


def record_reference(python: str, directory: Path, processor_directory: Path, size: int, file: Path) -> None:
    save_file({"pictures": torch.from_numpy(make_images(size))}, file)  # The stored key of the images
    call_in_transformers(
        python,
        "record_reference",
        directory=directory,
        processor_directory=processor_directory,
        turns=USER_TURNS,
        file=file,
    )


def compare_with_transformers(python: str, directory: Path, size: int) -> bool:
    with tempfile.TemporaryDirectory() as temporary_directory:
        file = Path(temporary_directory, "recording.safetensors")
        record_reference(python, directory, directory, size, file)
        errors = compute_parity_errors(directory, load_file(file))
    key_error, value_error = (torch.tensor(errors[name]).max().item() for name in ("keys", "values"))
    print(
        f"{size} px: {errors['ids']} token ids differ. Pixels differ by {errors['pixels']:.1e}. "
        f"Maximum relative error over {len(errors['keys'])} layers: keys {key_error:.1e}, "
        f"values {value_error:.1e}."
    )
    is_cache_close = key_error < CACHE_TOLERANCE and value_error < CACHE_TOLERANCE
    return is_cache_close and not errors["ids"] and errors["pixels"] < PIXEL_TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--model", default=MODEL, help="hf://owner/name or a directory")
    parser.add_argument("--sizes", type=int, nargs="+", default=[512, 384])
    parser.add_argument("--record", action="store_true")
    options = parser.parse_args()
    directory = (
        download_snapshot(options.model, "model", HUB_FILES)
        if is_hub_uri(options.model)
        else Path(options.model)
    )
    if options.record:
        TINY_MODEL_DIRECTORY.mkdir(exist_ok=True)
        call_in_transformers(options.python, "write_tiny_model", directory=TINY_MODEL_DIRECTORY)
        for size in TINY_IMAGE_SIZES:  # With the chat template and image processor of the full model
            file = TINY_MODEL_DIRECTORY / f"recording-{size}.safetensors"
            record_reference(options.python, TINY_MODEL_DIRECTORY, directory, size, file)
    elif failed_sizes := [
        size for size in options.sizes if not compare_with_transformers(options.python, directory, size)
    ]:
        sys.exit(f"acot and transformers differ at {failed_sizes} px.")


if __name__ == "__main__":
    main()
