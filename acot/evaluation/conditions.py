"""The settings that determine an evaluation's outcomes. Resuming and merging require equal conditions."""

import hashlib
import json
import shlex
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypedDict

from pydantic import BaseModel, ConfigDict

from acot import __version__
from acot.envs.options import format_suite_options
from acot.envs.pool import SimulatorPool
from acot.envs.protocol import Scene, Task
from acot.envs.schedule import filter_available_tasks
from acot.errors import AcotError
from acot.serving.address import is_server_address
from acot.types import Policy

EXPERT = "expert"
# The fields that must be equal, and their labels in error messages
COMPARED_FIELDS = {
    "suite": "suite",
    "checksum": "checkpoint",
    "precision": "precision",
    "flow_steps": "flow step count",
    "seed": "seed",
    "actions_per_chunk": "--actions-per-chunk",
    "protocol": "protocol",
    "versions": "package version",
    "planned_episodes": "episode count",
    "scenes": "task selection",
    "episode_ids": "scene list",
    "monitor": "monitor config",
}


class PolicyConditions(TypedDict):
    """The fields of EvaluationConditions that identify the policy."""

    checkpoint: str
    checksum: str | None
    precision: str | None
    flow_steps: int | None


class MonitorConfig(BaseModel):
    first_plans: int  # Number of plans after which the score is used for the AUROC
    threshold: float | None
    fps: float | None


class EvaluationConditions(BaseModel):
    """Stored in the header of outcomes.jsonl."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    suite: str
    seed: int
    planned_episodes: int  # Over all shards
    scenes: str  # Digest of each episode's task and repeat index
    episode_ids: list[int] | None = None  # Over all shards. None in format 1, where the id is the position.
    checkpoint: str  # The step's directory, the server's URL or "expert". Empty for a custom policy.
    checksum: str | None  # Of the weights and the codec, or of the URL of a server that does not report them
    precision: str | None
    flow_steps: int | None
    actions_per_chunk: int | None = None  # None unless it differs from the suite's default
    protocol: dict[str, Any]
    versions: dict[str, str]
    monitor: MonitorConfig | None
    shortfalls: list[str] | None  # Stored key for protocol deviations; None without benchmark episode counts
    missing: dict[str, int]  # Count of selected but unavailable tasks, by reason
    missing_by_group: dict[str, dict[str, int]]  # The same by group type and name, in the suite's order

    @property
    def planned_ids(self) -> Sequence[int]:
        return range(self.planned_episodes) if self.episode_ids is None else self.episode_ids

    def validate_equal(self, other: "EvaluationConditions", other_label: str, hint: str) -> None:
        """Raise if `other` differs. `other_label` names it in the error message."""
        expected, actual = self.model_dump(mode="json"), other.model_dump(mode="json")
        expected["episode_ids"], actual["episode_ids"] = list(self.planned_ids), list(other.planned_ids)
        if None in (self.episode_ids, other.episode_ids):  # Equal ids give the same scenes as in format 1.
            expected["versions"]["acot"] = actual["versions"]["acot"] = None
        for key, label in COMPARED_FIELDS.items():
            if expected[key] != actual[key]:
                difference = _describe_difference(expected, actual, key)
                raise AcotError(f"{other_label} has a different {label} ({difference}). {hint}")
        if self.precision is None and self.checkpoint != EXPERT:
            warnings.warn(
                f"{self.checkpoint or 'The policy'} does not report its weights, so they cannot be compared.",
                stacklevel=1,
            )


def build_conditions(
    pool: SimulatorPool,
    policy: Policy | None,
    selected_tasks: Sequence[Task],
    scenes: Sequence[Scene],
    monitor: MonitorConfig | None,
) -> EvaluationConditions:
    """`scenes` covers all shards."""
    metadata = pool.metadata
    unavailable_counts: dict[str, Counter[str]] = {}
    for task in selected_tasks:
        for group_type, group_name in task.groups.items():
            unavailable_counts.setdefault(group_type, Counter())[group_name] += bool(task.unavailable_reason)
    protocol: dict[str, Any] = {"step_limits": pool.config.step_limits, "replan_every": pool.replan_every}
    if pool.config.suite_options:
        protocol["suite_options"] = dict(pool.config.suite_options)
    actions_per_chunk = None if pool.replan_every == metadata.replan_every else pool.replan_every
    deviations = _list_protocol_deviations(metadata.tasks, selected_tasks, len(scenes))
    if deviations is not None and actions_per_chunk and metadata.replan_every:
        deviations.append(
            f"--actions-per-chunk is {actions_per_chunk} instead of the benchmark's {metadata.replan_every}"
        )
    return EvaluationConditions(
        suite=pool.suite_name,
        seed=scenes[0].seed[1],
        planned_episodes=len(scenes),
        scenes=_compute_digest([(scene.task, scene.repeat_index) for scene in scenes]),
        episode_ids=[scene.episode_id for scene in scenes],
        **describe_policy(policy),
        actions_per_chunk=actions_per_chunk,
        protocol=protocol | metadata.protocol,
        versions={"acot": __version__} | metadata.versions,
        monitor=monitor,
        shortfalls=deviations,
        missing=Counter(task.unavailable_reason for task in selected_tasks if task.unavailable_reason),
        missing_by_group={group_type: dict(counts) for group_type, counts in unavailable_counts.items()},
    )


def describe_policy(policy: Policy | None) -> PolicyConditions:
    """None is the scripted expert."""
    if policy is None:
        return PolicyConditions(
            checkpoint=EXPERT, checksum=_compute_digest(None), precision=None, flow_steps=None
        )
    metadata = policy.metadata
    return PolicyConditions(
        checkpoint=metadata.location,
        checksum=metadata.checksum,
        precision=metadata.precision,
        flow_steps=metadata.flow_steps,
    )


def format_replay_command(conditions: EvaluationConditions, episode_ids: Sequence[int]) -> str | None:
    """The command that replays `episode_ids[0]`. None without ids, for a custom policy and for format 1."""
    if not episode_ids or not conditions.checkpoint or conditions.episode_ids is None:
        return None
    command = ["acot", "eval", conditions.checkpoint, "--suite", conditions.suite, "--seed", conditions.seed]
    if conditions.precision and not is_server_address(conditions.checkpoint):
        command += ["--precision", conditions.precision, "--flow-steps", conditions.flow_steps]
    if (step_limits := conditions.protocol["step_limits"]) != "usual":
        command += ["--step-limits", step_limits]
    if conditions.actions_per_chunk:
        command += ["--actions-per-chunk", conditions.actions_per_chunk]
    command += format_suite_options(conditions.protocol.get("suite_options", {}))
    return shlex.join(map(str, [*command, "--replay", episode_ids[0]]))


def _list_protocol_deviations(
    suite_tasks: Sequence[Task], selected_tasks: Sequence[Task], episode_count: int
) -> list[str] | None:
    available_tasks = filter_available_tasks(selected_tasks)
    if not (benchmark_count := sum(task.episode_count or 0 for task in available_tasks)):
        return None
    deviations = []
    if len(selected_tasks) < len(suite_tasks):
        deviations.append(f"{len(selected_tasks):,} of {len(suite_tasks):,} tasks were selected")
    if unavailable_count := len(selected_tasks) - len(available_tasks):
        deviations.append(f"{unavailable_count:,} of {len(selected_tasks):,} tasks are unavailable")
    if episode_count != benchmark_count:
        deviations.append(f"--episodes is {episode_count} instead of the benchmark's {benchmark_count}")
    return deviations


def _compute_digest(content: Any) -> str:
    return hashlib.blake2b(json.dumps(content, sort_keys=True).encode(), digest_size=8).hexdigest()


def _describe_difference(expected: dict[str, Any], actual: dict[str, Any], key: str) -> str:
    if key == "episode_ids":
        return "the episode ids differ: the suite's task list changed, or acot 0.3.0 numbered a subset of it"
    if key == "actions_per_chunk":
        return f"{actual[key] or 'the default'}, not {expected[key] or 'the default'}"
    if key == "scenes":
        return "--tasks, --replay or the available tasks differ"
    if key == "checksum":
        return ", not ".join(map("{checkpoint} with checksum {checksum}".format_map, (actual, expected)))
    expected_value, actual_value = expected[key], actual[key]
    if isinstance(expected_value, dict) and isinstance(actual_value, dict):
        names = expected_value | actual_value
        name = next((name for name in names if expected_value.get(name) != actual_value.get(name)), "")
        return f"{name}: {actual_value.get(name)}, not {expected_value.get(name)}"
    return f"{actual_value}, not {expected_value}"
