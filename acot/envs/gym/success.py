"""Decides from a step's results whether a Gymnasium episode has succeeded."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from acot.errors import ConfigError, format_truncated_list
from acot.registry import is_target, load_plugin

DEFAULT_KEYS = ("is_success", "success")


class Transition(NamedTuple):
    """The result of `gymnasium.Env.step`."""

    observation: Any
    reward: Any
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]


class SuccessCriterion:
    """`rule` is a key of `info`, "terminated", "truncated" or MODULE:FUNCTION. None tries DEFAULT_KEYS."""

    def __init__(self, rule: str | None) -> None:
        self.rule = rule
        self.function = None
        if rule and is_target(rule):
            self.function = load_plugin(rule, f"The success function '{rule}'")

    def evaluate_transition(self, transition: Transition) -> bool | None:
        """None if `info` lacks the key, which many environments set only in an episode's last step."""
        if self.function:
            return bool(self.function(*transition))
        if self.rule == "terminated":
            return bool(transition.terminated)
        if self.rule == "truncated":
            return bool(transition.truncated and not transition.terminated)
        if self.rule in DEFAULT_KEYS:  # It cannot be mistyped, so the key may be absent after a failure.
            return bool(transition.info.get(self.rule))
        keys = [key for key in ([self.rule] if self.rule else DEFAULT_KEYS) if key in transition.info]
        return any(transition.info[key] for key in keys) if keys else None

    def create_missing_key_error(self, info: Mapping[str, Any]) -> ConfigError:
        expected = f"'{self.rule}'" if self.rule else "'is_success' or 'success'"
        actual = format_truncated_list(list(map(str, info))) or "none"
        return ConfigError(
            f"An episode ended, but its info never had the key {expected} (its keys: {actual}), so success "
            "is undefined. Pass --suite-option success=RULE, where RULE is a key of info, terminated, "
            "truncated or MODULE:FUNCTION."
        )
