"""The training settings that an import needs besides the weights, and their presets (`--recipe`)."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from acot.codec.aloha import ACTION_DIM, has_aloha_shape
from acot.config.fields import ConfigSection, Name, Number, PositiveFloat, Size, SmallCount
from acot.errors import ConfigError, suggest_choice

Normalization = Literal["mean_std", "quantile"]
ActionType = Literal["position", "delta", "velocity"]


class ImportOptions(ConfigSection):
    """The options of `acot import`, whose help describes them. None means not specified."""

    assets: Name | None = None
    normalization: Normalization | None = None
    state_in_prompt: bool | None = None
    prompt_state_width: SmallCount | None = None
    action_horizon: SmallCount | None = None
    reference_horizon: SmallCount | None = None
    reference_stride: SmallCount | None = None
    cameras: Annotated[list[Name], Field(min_length=1, max_length=16)] | None = None
    state_dim: Size | None = None
    action_dim: Size | None = None
    action_names: list[Name] | None = None
    relative: list[int | str] | None = None
    action_type: ActionType | None = None  # Applies to all actions except grippers
    grippers: list[int | str] | None = None  # Actions with "gripper" in their name are always included.
    adapt_to_pi: bool | None = None
    image_padding: Literal[-1, -3] | None = None
    fps: Annotated[Number, Field(ge=0)] | None = None  # 0 accepts any control frequency.
    prompt_length: SmallCount | None = None
    flow_steps: SmallCount | None = None
    lora_scale: PositiveFloat | None = None

    def apply_defaults(self, defaults: "ImportOptions") -> "ImportOptions":
        """Return a copy whose unspecified options are taken from `defaults`."""
        return defaults.model_copy(update=self.model_dump(exclude_none=True))


REQUIRED_OPTION_HELP = {
    "assets": "--assets NAME|FILE",
    "normalization": "--normalization mean_std|quantile: openpi's pi0.5 uses quantile, ACoT-VLA mean_std",
    "state_in_prompt": "--state-in-prompt or --no-state-in-prompt: openpi's discrete_state_input",
    "prompt_state_width": "--prompt-state-width N: number of state values in the prompt, including padding",
    "action_horizon": "--action-horizon N: number of actions per chunk",
    "reference_horizon": "--reference-horizon N: ACoT-VLA's coarse_action_horizon",
    "reference_stride": "--reference-stride N: the first value of ACoT-VLA's joint_action_shifts",
    "cameras": "--cameras A,B: camera names in training order, without empty camera slots",
    "state_dim": "--state-dim N: state dimension, without padding",
    "action_dim": "--action-dim N: action dimension, without padding",
    "relative": "--relative none|0-5,7: indices of the actions from which training subtracted the state",
    "adapt_to_pi": "--adapt-to-pi or --no-adapt-to-pi: for 14 actions, as in openpi's ALOHA configs",
    "fps": "--fps HZ: control frequency, or 0 to accept any",
}

# Copies of LIBERO label the same episodes as 10 Hz or 20 Hz, so any frequency is accepted.
_LIBERO = ImportOptions(
    state_in_prompt=False,
    action_horizon=10,
    cameras=["image", "wrist_image"],
    state_dim=8,
    action_dim=7,
    relative=[],
    action_type="delta",
    grippers=[6],
    fps=0,
)
# The pi05 recipes are openpi's training configs of the same names. The last is ACoT-VLA's LIBERO config.
RECIPES = {
    "pi05_libero": ImportOptions(normalization="quantile").apply_defaults(_LIBERO),
    "pi05_droid": ImportOptions(
        normalization="quantile",
        state_in_prompt=True,
        prompt_state_width=8,
        action_horizon=15,
        cameras=["exterior_image_1_left", "wrist_image_left"],
        state_dim=8,
        action_dim=8,
        relative=[],
        action_type="velocity",
        grippers=[7],
        fps=15,
    ),
    "acot_libero": ImportOptions(
        normalization="mean_std", reference_horizon=15, reference_stride=2
    ).apply_defaults(_LIBERO),
}


def parse_import_options(values: Mapping[str, Any], recipe: str | None = None) -> ImportOptions:
    """Validate the command's option `values`, and fill in the unspecified ones from `recipe`."""
    if recipe is not None and recipe not in RECIPES:
        raise ConfigError(f"--recipe: unknown recipe '{recipe}'. {suggest_choice(recipe, RECIPES)}")
    try:
        options = ImportOptions(**values)
    except ValidationError as error:
        lines = (
            f"--{str(detail['loc'][0]).replace('_', '-')}: {detail['msg']}." for detail in error.errors()
        )
        raise ConfigError("\n".join(lines)) from None
    if options.cameras and len(set(options.cameras)) < len(options.cameras):
        raise ConfigError(f"--cameras: a camera is listed twice in {','.join(options.cameras)}.")
    if recipe is None:
        return options
    defaults = RECIPES[recipe]
    merged = options.apply_defaults(defaults)
    if (merged.state_dim, merged.action_dim) != (defaults.state_dim, defaults.action_dim):  # Another robot
        defaults = defaults.model_copy(update={"action_type": None, "grippers": None})
    return options.apply_defaults(defaults)


def validate_required_options(
    source: str, options: ImportOptions, has_ear: bool, hints: Mapping[str, str]
) -> None:
    """Raise one error that lists every missing option. `hints` are appended to the options' help."""
    optional_keys = set() if has_ear else {"reference_horizon", "reference_stride"}
    optional_keys |= {"prompt_state_width"} if options.state_in_prompt is False else set()
    may_be_aloha = has_aloha_shape(options.state_dim or ACTION_DIM, options.action_dim or ACTION_DIM)
    optional_keys |= set() if may_be_aloha else {"adapt_to_pi"}
    optional_keys |= set() if "assets" in hints else {"assets"}
    if lines := [
        help_text + hints.get(key, "")
        for key, help_text in REQUIRED_OPTION_HELP.items()
        if getattr(options, key) is None and key not in optional_keys
    ]:
        raise ConfigError(
            "\n  ".join([f"{source} does not record these training settings. Add:", *lines])
            + f"\n--recipe {'|'.join(RECIPES)} provides defaults for a published checkpoint. "
            "Fine-tuning needs no import: set train.start to the checkpoint."
        )
