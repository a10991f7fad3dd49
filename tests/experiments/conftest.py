import json
from pathlib import Path

import pytest

from acot.checkpoints.manifest import find_checkpoint, read_manifest, write_manifest


@pytest.fixture
def create_run(trained_run, tmp_path, monkeypatch):
    """Write a run without weights, whose checksums depend on its name."""
    monkeypatch.chdir(tmp_path)

    def write_run(name, start=None, validation=None, **train):
        settings = json.loads((trained_run / "settings.json").read_text())
        settings["train"] |= train | {"start": start and str(tmp_path / start)}
        for source in sorted(trained_run.glob("checkpoints/step-*")):
            manifest = read_manifest(source)
            inputs = manifest.inputs.model_copy(update={"start_weights_id": start and get_checksum(start)})
            changes = {
                "inputs": inputs,
                "validation": manifest.validation | (validation or {}).get(manifest.step, {}),
            }
            (directory := Path(name, "checkpoints", source.name)).mkdir(parents=True)
            checksums = {"model.safetensors": int.from_bytes(name.encode(), "big") + manifest.step}
            write_manifest(directory, manifest.model_copy(update=changes), checksums)
        Path(name, "settings.json").write_text(json.dumps(settings))
        Path(name, "metrics.jsonl").write_bytes((trained_run / "metrics.jsonl").read_bytes())

    return write_run


def get_checksum(name):
    return read_manifest(find_checkpoint(name)).compute_weights_id()


def write_report(directory, checkpoint, **content):
    identity = {"checksum": get_checksum(checkpoint), "checkpoint": str(find_checkpoint(checkpoint))}
    Path(directory).mkdir(parents=True)
    Path(directory, "eval.json").write_text(
        json.dumps(identity | {"precision": "float32", "flow_steps": 2} | content)
    )


def write_suite_report(directory, checkpoint, successes, **conditions):
    """`successes` maps episode ids to outcomes."""
    outcomes = [{"episode": key, "task": "pick", "success": value} for key, value in successes.items()]
    defaults = {"suite": "pick", "seed": 0, "protocol": {"step_limits": "usual"}, "versions": {"mujoco": "3"}}
    write_report(directory, checkpoint, outcomes=outcomes, **defaults | conditions)


def write_dataset_report(directory, checkpoint, errors, **conditions):
    """`errors` maps fingerprints to RMSEs."""
    episodes = [{"fingerprint": key, "action_rmse": value} for key, value in errors.items()]
    defaults = {
        "data": "data",
        "held_out": True,
        "actions_per_chunk": 10,
        "action_rmse": 1,
        "episodes": len(errors),
    }
    write_report(directory, checkpoint, by_episode=episodes, **defaults | conditions)
