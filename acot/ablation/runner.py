"""Runs an ablation: validates and times the variants, trains and evaluates them, and writes reports."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from acot.ablation.config import Ablation, Variant
from acot.ablation.held_out import VariantData, select_held_out_sets
from acot.ablation.jobs import override_train_config, run_timing_trial, train_and_evaluate
from acot.ablation.markdown_report import format_markdown
from acot.ablation.plot import plot_ablation
from acot.ablation.scheduler import Job, run_jobs
from acot.ablation.storage import (
    AblationRun,
    get_record_path,
    get_variant_directory,
    read_json,
    resolve_variant_record,
    write_json,
)
from acot.ablation.summary import AblationSummary, summarize_ablation
from acot.checkpoints.manifest import (
    Ancestry,
    CorruptCheckpointError,
    get_checkpoint_directory,
    read_manifest,
)
from acot.codec.codec import Codec
from acot.compatibility import find_mismatches
from acot.compatibility.signature import Signature
from acot.envs.built_in import get_built_in_env_class
from acot.envs.protocol import SceneSplit
from acot.errors import AcotError, ConfigError
from acot.evaluation.compatibility import validate_suite_compatibility
from acot.model.devices import resolve_device
from acot.training.distributed import DistributedContext
from acot.training.setup import build_training_setup
from acot.types import ProgressCallback, ignore_progress
from acot.utils.filesystem import TEMPORARY_PREFIX, lock_directory, remove_temporary_directories, write_text
from acot.utils.process_pool import count_available_cpus
from acot.utils.signals import catch_stop_signals

logger = logging.getLogger(__name__)

REPORT_FILES = {"json": "ablation.json", "table": "ablation.md", "plot": "ablation.png"}
HELD_OUT_HINT = "To score the open-loop error on held-out episodes instead, set ablate.suites = []."


def run_ablation(ablation: Ablation, progress: ProgressCallback = ignore_progress) -> AblationSummary:
    """Return the summary of the finished runs, and write it to ablate.out, even after an interrupt."""
    output_directory = ablation.config.out
    devices = select_devices(ablation.devices, ablation.config.cpu_minutes > 0)
    _reject_unrelated_reports(output_directory)
    with _deduplicate_setup_messages():
        records, variant_data = {}, {}
        for variant in ablation.variants:
            records[variant.name], variant_data[variant.name] = _validate_variant(ablation, variant, progress)
    ablation = _resolve_evaluation(ablation, variant_data)
    with lock_directory(output_directory, "running an ablation"), catch_stop_signals() as stop_event:
        for name, record in records.items():
            remove_temporary_directories(get_variant_directory(output_directory, name))
            write_json(get_record_path(output_directory, name), record)
        trials = [
            _build_trial_job(ablation, variant)
            for variant in ablation.variants
            if not records[variant.name]["steps"]
        ]
        failures = run_jobs("Timing", trials, devices, stop_event, progress)
        step_counts = {name: read_json(get_record_path(output_directory, name))["steps"] for name in records}
        for variant in ablation.variants:
            for seed in ablation.config.seeds:
                _discard_stale_outcomes(
                    AblationRun.from_variant(output_directory, variant.name, seed), step_counts[variant.name]
                )
        # Seed-major order, so that an unfinished ablation already compares all variants
        pending_jobs = [
            _build_run_job(ablation, variant, seed, step_counts[variant.name])
            for seed in ablation.config.seeds
            for variant in ablation.variants
            if step_counts[variant.name] and not _is_run_finished(ablation, variant, seed)
        ]
        if pending_jobs and not stop_event.is_set():
            logger.info(
                "Steps: %s", ", ".join(f"{name} {count:,}" for name, count in step_counts.items() if count)
            )
            job_count = len(pending_jobs)
            logger.info(
                "Runs to finish: %d, %d at a time, in %s",
                job_count,
                min(job_count, len(devices)),
                output_directory,
            )
        failures |= run_jobs("Runs", pending_jobs, devices, stop_event, progress)
        report_paths = {
            report_type: str(output_directory / name) for report_type, name in REPORT_FILES.items()
        }
        summary = summarize_ablation(ablation, failures, stop_event.is_set(), report_paths)
        write_json(output_directory / REPORT_FILES["json"], summary)
        write_text(output_directory / REPORT_FILES["table"], format_markdown(summary))
        plot_ablation(summary, output_directory / REPORT_FILES["plot"])
    return summary


def select_devices(requested: str | list[str], has_cpu_budget: bool) -> list[str]:
    """Return one device per process. A device type expands to all its GPUs or cores, and a list does not."""
    if isinstance(requested, list):
        devices = [str(resolve_device(name)) for name in requested]
    else:
        device_type = str(resolve_device("cpu" if has_cpu_budget and requested == "auto" else requested))
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        devices = {"cpu": ["cpu"] * count_available_cpus(), "cuda": gpus}.get(device_type, [device_type])
    if has_cpu_budget and set(devices) != {"cpu"}:
        raise ConfigError(
            'ablate.cpu_minutes requires CPU devices. Remove it, or set ablate.devices = "cpu".'
        )
    return devices


def _reject_unrelated_reports(output_directory: Path) -> None:
    """Raise if one of REPORT_FILES exists without `variants/`, which an ablation always creates first."""
    for path in (output_directory / name for name in REPORT_FILES.values()):
        if path.exists() and not (output_directory / "variants").is_dir():
            raise ConfigError(
                f"{path}: the ablation would overwrite this file, which it did not create. "
                "Move it elsewhere, or set ablate.out to another directory."
            )


def _validate_variant(
    ablation: Ablation, variant: Variant, progress: ProgressCallback
) -> tuple[dict[str, Any], VariantData]:
    """Validate the variant for training. Return the content of its variant.json, and its data."""
    output_directory = ablation.config.out
    config = override_train_config(
        variant.config.model_dump(exclude_unset=True), out=output_directory / f"{TEMPORARY_PREFIX}unused"
    )
    try:
        setup = build_training_setup(config, False, DistributedContext(torch.device("cpu")), progress)
        metadata = {
            "parameters": sum(weight.numel() for weight in setup.network.parameters()),
            "steps": None if variant.cpu_minutes else setup.config.train.steps,
        }
        episodes_digest = hashlib.blake2b(
            repr((setup.data.trained_on, setup.data.instructions)).encode(), digest_size=8
        )
        record = resolve_variant_record(
            output_directory, variant, metadata, episodes_digest.hexdigest(), setup.inputs
        )
    except AcotError as error:
        raise AcotError(f"Variant '{variant.name}': {error}") from None
    data, ancestry = setup.data, setup.data.ancestry
    ancestry = Ancestry(
        trained_on=data.trained_on + ancestry.trained_on, sketches=data.sketches + ancestry.sketches
    )
    return record, VariantData(variant.config.data, [item.codec for item in data.embodiments], ancestry)


def _resolve_evaluation(ablation: Ablation, variant_data: dict[str, VariantData]) -> Ablation:
    """Validate the suites, or select the held-out episodes if there is no suite for this data."""
    for name in dict.fromkeys([ablation.baseline, *variant_data]):
        try:
            for suite in ablation.config.suites:
                _validate_suite(variant_data[name].codecs, suite)
        except AcotError as error:
            if name != ablation.baseline or "suites" in ablation.config.model_fields_set:
                raise AcotError(f"Variant '{name}': {error}\n{HELD_OUT_HINT}") from None
            logger.info(
                "The default suites cannot run this data's policies, so held-out episodes score them."
            )
            ablation = replace(ablation, config=ablation.config.model_copy(update={"suites": []}))
    if ablation.config.suites:
        return ablation
    return replace(ablation, held_out_sets=select_held_out_sets(variant_data, ablation.baseline))


def _validate_suite(codecs: list[Codec], name: str) -> None:
    """Validate the embodiment that is most similar to the suite's."""
    env_class = get_built_in_env_class(name)
    target = Signature(env_class.embodiment, "client")
    codec = min(codecs, key=lambda codec: len(find_mismatches(Signature.from_codec(codec), target)))
    validate_suite_compatibility(Signature.from_codec(codec), name, env_class.embodiment)
    instruction = env_class((SceneSplit.EVALUATION, 0, 0), env_class.tasks[0]).instruction
    if not codec.tokenizer.encode(instruction):
        raise ConfigError(
            f"the data's instructions contain no word of the suite '{name}' ('{instruction}'). "
            f"Record demonstrations with `acot data record --suite {name}`."
        )


def _discard_stale_outcomes(run: AblationRun, step_count: int | None) -> None:
    """Outcomes remain valid after their checkpoint is deleted, but not after it is replaced."""
    if step_count and run.has_checkpoint(step_count):
        with suppress(CorruptCheckpointError):
            manifest = read_manifest(get_checkpoint_directory(run.directory, step_count))
            run.discard_stale_evaluations({"weights_id": manifest.compute_weights_id()})


def _is_run_finished(ablation: Ablation, variant: Variant, seed: int) -> bool:
    ablate_config = ablation.config
    run = AblationRun.from_variant(ablate_config.out, variant.name, seed)
    return all(
        len(run.read_outcomes(suite, ablate_config.scene_seed)) >= ablate_config.get_episode_count(suite)
        for suite in ablate_config.suites
    ) and all(
        run.get_evaluation_path(item.key, ablate_config.scene_seed).exists()
        for item in ablation.held_out_sets
    )


def _build_job_arguments(
    variant: Variant, train_overrides: dict[str, Any], extra_arguments: dict[str, Any], device: str
) -> dict[str, Any]:
    config = override_train_config(
        variant.config.model_dump(exclude_unset=True), device=device, **train_overrides
    )
    return {"config": config.model_dump(mode="json", exclude_unset=True)} | extra_arguments


def _build_trial_job(ablation: Ablation, variant: Variant) -> Job:
    path = get_record_path(ablation.config.out, variant.name)
    get_arguments = partial(
        _build_job_arguments, variant, {}, {"record_path": path, "cpu_minutes": variant.cpu_minutes}
    )
    return Job(variant.name, run_timing_trial, get_arguments, path.with_name("trial.log"))


def _build_run_job(ablation: Ablation, variant: Variant, seed: int, step_count: int) -> Job:
    ablate_config = ablation.config
    directory = AblationRun.from_variant(ablate_config.out, variant.name, seed).directory
    evaluation_arguments = {
        "suites": {suite: ablate_config.get_episode_count(suite) for suite in ablate_config.suites},
        "datasets": {
            held_out.key: {
                "data_config": held_out.data_configs[variant.name].model_dump(
                    mode="json", exclude_unset=True
                ),
                "actions_per_chunk": held_out.actions_per_chunk,
            }
            for held_out in ablation.held_out_sets
        },
        "scene_seed": ablate_config.scene_seed,
    }
    get_arguments = partial(
        _build_job_arguments,
        variant,
        {"out": directory, "seed": seed, "steps": step_count},
        evaluation_arguments,
    )
    return Job(f"{variant.name}/{directory.name}", train_and_evaluate, get_arguments, directory / "run.log")


@contextmanager
def _deduplicate_setup_messages() -> Iterator[None]:
    """The variants use the same data, so their setups would log the same messages."""
    setup_logger = logging.getLogger(build_training_setup.__module__)
    logged_messages: set[str] = set()

    def is_new_message(record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in logged_messages
        logged_messages.add(record.getMessage())
        return is_new

    setup_logger.addFilter(is_new_message)
    try:
        yield
    finally:
        setup_logger.removeFilter(is_new_message)
