"""An ablation's statistics, computed from the stored evaluations. The types mirror ablation.json."""

from typing import TypedDict

import numpy as np

from acot.ablation import comparison
from acot.ablation.comparison import Interval
from acot.ablation.config import Ablation
from acot.ablation.held_out import MIN_EPISODE_COUNT, HeldOutSet
from acot.ablation.storage import AblationRun, get_record_path, read_json
from acot.envs.built_in import get_built_in_env_class

SuccessesBySeed = dict[int, list[bool]]


class Scores(TypedDict):
    """The comparisons are None for the baseline, and where they are undefined."""

    episodes: int
    successes: int
    success_rate: float
    interval: Interval
    by_seed: dict[str, float]
    difference: float | None
    difference_interval: Interval | None
    failure_ratio: float | None
    failure_ratio_interval: Interval | None


class SuiteScores(Scores):
    tasks: dict[str, Scores]


class ErrorScores(TypedDict):
    """The mean over episodes and seeds of each episode's action RMSE. The baseline's difference is None."""

    episodes: int
    actions_per_chunk: int
    action_rmse: float
    interval: Interval
    by_seed: dict[str, float]
    difference: float | None
    difference_interval: Interval | None


class VariantSummary(TypedDict):
    changes: dict[str, object]
    parameters: int
    steps: int | None  # None until the timing trial has run
    cpu_seconds: dict[str, float]  # By seed
    suites: dict[str, SuiteScores]
    datasets: dict[str, ErrorScores]  # By path. Empty if there are suites.


class AblationSummary(TypedDict):
    baseline: str
    seeds: list[int]
    scene_seed: int
    episodes: dict[str, int]  # By suite
    held_out_episodes: dict[str, int]  # By dataset
    method: str
    variants: dict[str, VariantSummary]
    failures: dict[str, str]  # Error messages by job name
    interrupted: bool
    files: dict[str, str]


def summarize_ablation(
    ablation: Ablation, failures: dict[str, str], is_interrupted: bool, report_paths: dict[str, str]
) -> AblationSummary:
    """A suite's scores exclude the seeds whose runs have not finished it."""
    ablate_config = ablation.config
    baseline = {suite: _read_successes(ablation, ablation.baseline, suite) for suite in ablate_config.suites}
    error_scores = {item.name: _compute_error_scores(ablation, item) for item in ablation.held_out_sets}
    variants = {}
    for variant in ablation.variants:
        record = read_json(get_record_path(ablate_config.out, variant.name))
        runs = {
            seed: AblationRun.from_variant(ablate_config.out, variant.name, seed)
            for seed in ablate_config.seeds
        }
        successes = {suite: _read_successes(ablation, variant.name, suite) for suite in ablate_config.suites}
        evaluated_seeds = set().union(*successes.values())
        datasets = {
            path: scores[variant.name] for path, scores in error_scores.items() if variant.name in scores
        }
        evaluated_seeds |= {int(seed) for scores in datasets.values() for seed in scores["by_seed"]}
        is_baseline = variant.name == ablation.baseline
        variants[variant.name] = VariantSummary(
            changes=variant.changes,
            parameters=record["parameters"],
            steps=record["steps"],
            cpu_seconds={
                str(seed): run.read_cpu_seconds()
                for seed, run in runs.items()
                if record["steps"] and (run.has_checkpoint(record["steps"]) or seed in evaluated_seeds)
            },
            suites={
                suite: _compute_suite_scores(suite, successes[suite], {} if is_baseline else baseline[suite])
                for suite in ablate_config.suites
                if successes[suite]
            },
            datasets=datasets,
        )
    return AblationSummary(
        baseline=ablation.baseline,
        seeds=ablate_config.seeds,
        scene_seed=ablate_config.scene_seed,
        episodes={suite: ablate_config.get_episode_count(suite) for suite in ablate_config.suites},
        held_out_episodes={item.name: len(item.fingerprints) for item in ablation.held_out_sets},
        method=comparison.METHOD,
        variants=variants,
        failures=failures,
        interrupted=is_interrupted,
        files=report_paths,
    )


def _compute_error_scores(ablation: Ablation, held_out: HeldOutSet) -> dict[str, ErrorScores]:
    """By variant, on the episodes that every finished run scored. A run skips an unknown instruction."""
    config = ablation.config
    errors = {
        (variant.name, seed): episode_errors
        for variant in ablation.variants
        for seed in config.seeds
        if (
            episode_errors := AblationRun.from_variant(config.out, variant.name, seed).read_episode_errors(
                held_out.key, config.scene_seed
            )
        )
    }
    fingerprints = [key for key in held_out.fingerprints if all(key in values for values in errors.values())]
    if len(fingerprints) < MIN_EPISODE_COUNT:
        return {}

    def build_matrix(name: str, seeds: list[int]) -> np.ndarray:
        return np.array([[errors[name, seed][key] for key in fingerprints] for seed in seeds])

    scores = {}
    for name in dict.fromkeys(name for name, _ in errors):
        seeds = [seed for seed in config.seeds if (name, seed) in errors]
        matrix = build_matrix(name, seeds)
        mean, margin = float(matrix.mean()), comparison.compute_margin(matrix)
        difference, difference_interval = None, None
        common_seeds = [seed for seed in seeds if (ablation.baseline, seed) in errors]
        if common_seeds and name != ablation.baseline:
            difference, difference_interval = comparison.compute_paired_error_difference(
                build_matrix(name, common_seeds), build_matrix(ablation.baseline, common_seeds)
            )
        scores[name] = ErrorScores(
            episodes=len(fingerprints),
            actions_per_chunk=held_out.actions_per_chunk,
            action_rmse=mean,
            interval=(max(0.0, mean - margin), mean + margin),
            by_seed=dict(zip(map(str, seeds), matrix.mean(1).tolist(), strict=True)),
            difference=difference,
            difference_interval=difference_interval,
        )
    return scores


def _read_successes(ablation: Ablation, variant: str, suite: str) -> SuccessesBySeed:
    ablate_config, episode_count = ablation.config, ablation.config.get_episode_count(suite)
    outcomes_by_seed = {
        seed: AblationRun.from_variant(ablate_config.out, variant, seed).read_outcomes(
            suite, ablate_config.scene_seed
        )
        for seed in ablate_config.seeds
    }
    return {
        seed: [bool(outcome["success"]) for outcome in outcomes[:episode_count]]
        for seed, outcomes in outcomes_by_seed.items()
        if len(outcomes) >= episode_count
    }


def _compute_suite_scores(suite: str, successes: SuccessesBySeed, baseline: SuccessesBySeed) -> SuiteScores:
    tasks = get_built_in_env_class(suite).tasks
    scene_count = len(next(iter(successes.values())))
    task_scores = {  # Scenes are assigned to tasks round-robin.
        task: _compute_scores(successes, baseline, slice(index, None, len(tasks)))
        for index, task in enumerate(tasks[:scene_count])
    }
    return {**_compute_scores(successes, baseline, slice(None)), "tasks": task_scores}


def _compute_scores(successes: SuccessesBySeed, baseline: SuccessesBySeed, scenes: slice) -> Scores:
    def build_matrix(by_seed: SuccessesBySeed, seeds: list[int]) -> np.ndarray:
        return np.array([by_seed[seed][scenes] for seed in seeds], float)

    matrix = build_matrix(successes, list(successes))
    scores = Scores(
        episodes=matrix.size,
        successes=int(matrix.sum()),
        success_rate=float(matrix.mean()),
        interval=comparison.compute_success_interval(matrix),
        by_seed=dict(zip(map(str, successes), matrix.mean(1).tolist(), strict=True)),
        difference=None,
        difference_interval=None,
        failure_ratio=None,
        failure_ratio_interval=None,
    )
    if common_seeds := [seed for seed in successes if seed in baseline]:
        paired_matrices = build_matrix(successes, common_seeds), build_matrix(baseline, common_seeds)
        scores["difference"], scores["difference_interval"] = comparison.compute_paired_difference(
            *paired_matrices
        )
        scores["failure_ratio"], scores["failure_ratio_interval"] = comparison.compute_failure_ratio(
            *paired_matrices
        )
    return scores
