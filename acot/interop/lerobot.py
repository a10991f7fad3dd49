"""Reads the metadata of a LeRobot pi0.5 checkpoint: its config, preprocessor and postprocessor."""

from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel

from acot.config.fields import PositiveFloat, SmallCount
from acot.data.decoding import translate_json_errors
from acot.errors import CheckpointError
from acot.interop.file_readers import open_tensor_file, read_document
from acot.interop.import_options import ImportOptions, Normalization
from acot.interop.normalization import ScalingRule, SourceStatistics, compute_range_scaling
from acot.interop.source_metadata import SourceMetadata

CONFIG_FILE, ADAPTER_FILE = "config.json", "adapter_config.json"
PREPROCESSOR_FILE, POSTPROCESSOR_FILE = "policy_preprocessor.json", "policy_postprocessor.json"
METADATA_FILES = [CONFIG_FILE, ADAPTER_FILE, "policy_*processor*"]
TIME_EMBEDDING_PERIODS = (4e-3, 4.0)  # Minimum and maximum
NORMALIZATION_MODES: dict[Normalization, str] = {"mean_std": "MEAN_STD", "quantile": "QUANTILES"}
RANGE_STATISTICS = {"MIN_MAX": ("min", "max"), "QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90")}
RELATIVE_STEPS = ("relative_actions_processor", "delta_actions_processor")
SUPPORTED_STEPS = {
    *RELATIVE_STEPS,
    "absolute_actions_processor",
    "device_processor",
    "normalizer_processor",
    "pi05_prepare_state_tokenizer_processor_step",
    "rename_observations_processor",
    "to_batch_processor",
    "tokenizer_processor",
    "unnormalizer_processor",
}

StepConfig = TypeVar("StepConfig", bound=BaseModel)


class _Feature(BaseModel):
    type: str


class _Config(BaseModel):
    type: str | None = None  # openpi's config has none.
    input_features: dict[str, _Feature] | None = None
    chunk_size: SmallCount | None = None
    num_inference_steps: SmallCount | None = None
    min_period: float = TIME_EMBEDDING_PERIODS[0]
    max_period: float = TIME_EMBEDDING_PERIODS[1]
    use_visual_memory: bool = False
    use_proprioceptive_memory: bool = False
    use_relative_actions: bool | None = None  # Absent before release 0.5.1
    action_feature_names: list[str] | None = None


class _Step(BaseModel):
    registry_name: str = "an unregistered class"
    config: dict[str, Any] = {}
    state_file: str | None = None


class _Pipeline(BaseModel):
    steps: list[_Step] = []


class _NormalizerConfig(BaseModel):
    eps: PositiveFloat = 1e-8
    norm_map: dict[str, str] = {}


class _RelativeActionsConfig(BaseModel):
    enabled: bool = False
    exclude_joints: list[str] = []
    action_names: list[str] | None = None


class _RenameConfig(BaseModel):
    rename_map: dict[str, str] = {}


class _TokenizerConfig(BaseModel):
    max_length: SmallCount | None = None


class _Processor:
    """A preprocessor or postprocessor pipeline. It is empty if `file` does not exist."""

    def __init__(self, file: Path) -> None:
        self.file = file
        pipeline = read_document(file, _Pipeline) if file.exists() else _Pipeline()
        self.steps = {step.registry_name: step for step in pipeline.steps}
        if unsupported_steps := sorted(self.steps.keys() - SUPPORTED_STEPS):
            raise CheckpointError(f"{file}: unsupported processor steps: {', '.join(unsupported_steps)}.")

    def get_step(self, *names: str) -> _Step:
        return next((self.steps[name] for name in names if name in self.steps), _Step())

    def parse_step_config(self, schema: type[StepConfig], *names: str) -> StepConfig:
        with translate_json_errors(self.file):
            return schema.model_validate(self.get_step(*names).config)

    def read_normalization(
        self, step_name: str, feature: str, feature_type: str, method: Normalization | None
    ) -> tuple[SourceStatistics | None, str, ScalingRule]:
        """Return a feature's statistics, its normalization mode, and that mode's scaling rule."""
        normalizer = self.parse_step_config(_NormalizerConfig, step_name)
        state_file = self.get_step(step_name).state_file
        mode = NORMALIZATION_MODES[method] if method else normalizer.norm_map.get(feature_type, "IDENTITY")
        if (
            mode not in ("IDENTITY", "MEAN_STD", *RANGE_STATISTICS)
            or normalizer.norm_map.get("VISUAL", "IDENTITY") != "IDENTITY"
        ):
            raise CheckpointError(f"{self.file}: unsupported normalization {normalizer.norm_map}.")
        file = self.file.parent / Path(state_file or "").name
        columns = {
            key.rpartition(".")[2]: np.atleast_1d(tensor.read().double().numpy())
            for key, tensor in (open_tensor_file(file) if state_file else {}).items()
            if key.rpartition(".")[0] == feature and not key.endswith(".count")
        }
        return (
            SourceStatistics(file, feature, columns) if columns else None,
            mode,
            partial(_compute_scaling, mode, normalizer.eps),
        )


def _read_config(directory: Path) -> _Config:
    return (
        read_document(directory / CONFIG_FILE, _Config) if (directory / CONFIG_FILE).exists() else _Config()
    )


def is_lerobot(directory: Path) -> bool:
    return _read_config(directory).type is not None


def is_trained_by_release_04(directory: Path) -> bool:
    """Whether LeRobot 0.4 or 0.5.0 trained it. LeRobot's copies of openpi checkpoints have no statistics."""
    config, file = _read_config(directory), directory / PREPROCESSOR_FILE
    if config.type is None or config.use_relative_actions is not None or not file.exists():
        return False
    return any(step.state_file for step in read_document(file, _Pipeline).steps)


def validate_architecture(directory: Path) -> None:
    """Reject variants that have pi0.5's tensor names but compute something else."""
    if (directory / ADAPTER_FILE).exists():
        raise CheckpointError(
            f"{directory}: this is a PEFT adapter. In LeRobot's environment, load it with "
            "PeftModel.from_pretrained, save merge_and_unload() and the processors, and use that directory."
        )
    config, file = _read_config(directory), directory / CONFIG_FILE
    if config.type not in (None, "pi05"):
        raise CheckpointError(
            f"{file}: the policy type is '{config.type}'. acot supports pi0.5 and ACoT-VLA."
        )
    for key in ("use_visual_memory", "use_proprioceptive_memory"):
        if getattr(config, key):
            raise CheckpointError(f"{file}: {key} is true, but acot's policies have no observation history.")
    if (periods := (config.min_period, config.max_period)) != TIME_EMBEDDING_PERIODS:
        raise CheckpointError(
            f"{file}: min_period and max_period must be {TIME_EMBEDDING_PERIODS}, got {periods}."
        )


def read_source_metadata(directory: Path, method: Normalization | None) -> SourceMetadata:
    """`method` overrides the recorded normalization."""
    config = _read_config(directory)
    preprocessor = _Processor(directory / PREPROCESSOR_FILE)
    postprocessor = _Processor(directory / POSTPROCESSOR_FILE)
    options = ImportOptions(
        state_in_prompt=True,
        action_horizon=config.chunk_size,
        flow_steps=config.num_inference_steps,
        prompt_length=preprocessor.parse_step_config(_TokenizerConfig, "tokenizer_processor").max_length,
        cameras=_get_camera_names(
            config, preprocessor.parse_step_config(_RenameConfig, "rename_observations_processor").rename_map
        ),
    )
    state, mode, state_rule = preprocessor.read_normalization(
        "normalizer_processor", "observation.state", "STATE", method
    )
    actions, _, action_rule = postprocessor.read_normalization(
        "unnormalizer_processor", "action", "ACTION", method
    )
    if not (state and actions):
        return SourceMetadata(options)
    names = config.action_feature_names or []
    relative_config = preprocessor.parse_step_config(_RelativeActionsConfig, *RELATIVE_STEPS)
    inferred_options = ImportOptions(
        normalization="quantile" if mode in RANGE_STATISTICS else "mean_std",
        state_dim=state.width,
        action_dim=actions.width,
        prompt_state_width=None if config.use_relative_actions is None else state.width,
        action_names=names if len(names) == len(set(filter(None, names))) == actions.width else None,
        relative=_get_relative_indices(relative_config, actions.width),
        adapt_to_pi=False,
    )
    return SourceMetadata(
        inferred_options.apply_defaults(options),
        statistics={"state": state, "actions": actions},
        scaling_rules={"state": state_rule, "actions": action_rule},
        hints={"prompt_state_width": f" (32 for LeRobot 0.4, and {state.width} for 0.5 or later)"},
    )


def _get_camera_names(config: _Config, rename_map: dict[str, str]) -> list[str] | None:
    """Return the dataset's camera names. None if only some were renamed: the others may be empty slots."""
    slots = [
        name
        for name, feature in (config.input_features or {}).items()
        if feature.type == "VISUAL" and ".empty_camera_" not in name
    ]
    dataset_names = {slot: name for name, slot in rename_map.items() if slot in slots}
    if not slots or len(dataset_names) not in (0, len(slots)):
        return None
    return [dataset_names.get(slot, slot) for slot in slots]


def _get_relative_indices(config: _RelativeActionsConfig, width: int) -> list[int | str]:
    """An action stays absolute if its name contains an entry of `exclude_joints`."""
    substrings = [substring.lower() for substring in config.exclude_joints if substring]
    absolute_indices = {
        index
        for index, name in enumerate(config.action_names or ())
        if any(substring in name.lower() for substring in substrings)
    }
    return [index for index in range(width) if config.enabled and index not in absolute_indices]


def _compute_scaling(
    mode: str, epsilon: float, statistics: SourceStatistics
) -> tuple[np.ndarray, np.ndarray]:
    """LeRobot adds `epsilon` to every standard deviation, but replaces a range with it only if that is 0."""
    if mode == "IDENTITY":
        return np.zeros(statistics.width), np.ones(statistics.width)
    if mode == "MEAN_STD":
        return statistics["mean"], statistics["std"] + epsilon
    low, high = (statistics[name] for name in RANGE_STATISTICS[mode])
    return compute_range_scaling(low, np.where(high == low, epsilon, high - low))
