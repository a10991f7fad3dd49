"""Renders an export's Hugging Face model card from its manifest and its verification result."""

import json

from acot import __version__
from acot.checkpoints.manifest import Manifest
from acot.checkpoints.selection import SEPARATOR, select_embodiment
from acot.codec.tokenizer import WordTokenizer
from acot.monitoring.calibration import Calibration

MODEL_CARD_FILE = "README.md"
MAX_LISTED_ITEMS = 50  # Instructions or words


def render_model_card(
    manifest: Manifest,
    calibration: Calibration | None,
    parameter_count: int,
    float32_error: float,
    location: str,
) -> str:
    """`location` is the argument for `acot.load`. Text from the dataset appears only inside a code block."""
    assert manifest.export
    export, model_config, embodiment = manifest.export, manifest.codec.model, manifest.codec.embodiment
    reference = f"{model_config.reference_horizon} waypoints, {model_config.reference_stride} steps apart"
    properties = {
        "Backbone": f"`{model_config.backbone}`",
        "Parameters": f"{parameter_count:,}",
        "Format": f"{export.format}, {export.precision}",
        "Chunk": f"{model_config.action_horizon} actions"
        + (f" at {embodiment.fps:g} Hz" if embodiment.fps else ""),
        "Reference (EAR)": reference if model_config.ear else "none",
        "IAR": model_config.iar,
        "Flow steps per expert": model_config.flow_steps,
        "Images": f"RGB of any size, resized to {model_config.image_size} px",
    }
    if manifest.datasets:
        properties["Last training run"] = f"{manifest.step:,} steps on {len(manifest.trained_on):,} episodes"
    if calibration:
        properties["Monitor"] = (
            f"threshold {calibration.threshold:.3g}, calibrated on {calibration.episodes} successful "
            f"episodes for a false alarm rate of {calibration.false_alarm_rate:.1%}"
        )
    table = "\n".join(f"| {name} | {value} |" for name, value in properties.items())
    manifests = [select_embodiment(manifest, entry.name, location) for entry in manifest.embodiments]
    interface = "\n---\n".join(map(_format_interface, manifests or [manifest]))
    location = SEPARATOR.join(filter(None, (location, manifest.embodiment_name)))
    return f"""---
library_name: acot
pipeline_tag: robotics
tags: [acot, robotics, {export.format}]
---

# A robot-arm policy

This policy maps camera images, the robot's state and an instruction to a chunk of actions.
It was exported by `acot` {__version__}.

```python
import acot

policy = acot.load("{location}")
plan = policy.plan(acot.Observation(images, state, instruction), seed=0)  # images: uint8 RGB by camera
plan.actions  # [{model_config.action_horizon}, {embodiment.action_dim}], in the robot's units
```

| Property | Value |
|---|---|
{table}

## Inputs and outputs

```yaml
{interface}
```

## Verification

On synthetic observations with identical noise, the RMS difference from the source checkpoint in float32 is
{float32_error:.2g} in normalized action units. To measure the success rate, run `acot eval`.
"""


def _format_interface(manifest: Manifest) -> str:
    embodiment, tokenizer = manifest.codec.embodiment, manifest.codec.tokenizer
    instructions = {dataset.settings.instruction for dataset in manifest.datasets}
    for dataset in manifest.datasets:
        if isinstance(dataset.settings.instructions, dict):
            instructions.update(dataset.settings.instructions.values())
    fields = {
        "cameras": embodiment.cameras,
        "state": embodiment.state_names,
        "actions": [
            f"{action.name} ({action.unit})" if action.unit else action.name for action in embodiment.actions
        ],
    }
    for name, values in (
        ("instructions", sorted(filter(None, instructions))),
        ("words", tokenizer.words if isinstance(tokenizer, WordTokenizer) else ()),
    ):
        key = name if len(values) <= MAX_LISTED_ITEMS else f"{name} ({MAX_LISTED_ITEMS} of {len(values)})"
        fields[key] = values[:MAX_LISTED_ITEMS]
    labels = {"embodiment": manifest.embodiment_name, "robot": embodiment.robot}
    lines = [f"{key}: {_quote_yaml(label)}" for key, label in labels.items() if label]
    lines += [f"{key}: [{', '.join(map(_quote_yaml, values))}]" for key, values in fields.items() if values]
    return "\n".join(lines)


def _quote_yaml(text: str) -> str:
    """Quote and escape `text`, so that it can neither end the code block nor be parsed as YAML syntax."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)
