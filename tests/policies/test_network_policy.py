import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import acot
from acot.checkpoints.manifest import Manifest, write_manifest
from acot.envs.pick import PickEnv
from acot.envs.piper import HOME
from acot.policies.network_policy import UnknownWordsWarning


@pytest.fixture(scope="module")
def policy(trained_run):
    return acot.load(trained_run)


@pytest.fixture
def checkpoint_copy(trained_run, tmp_path):
    return shutil.copytree(trained_run / "checkpoints/step-0000008", tmp_path / "copy")


def make_observation(seed=0, task="pick the blue doll"):
    env = PickEnv([seed], task)
    return acot.Observation(env.images(), env.state(), task)


def test_plan_is_deterministic_per_seed(policy):
    plan = policy.plan(make_observation(), seed=3)
    assert (plan.actions.shape, plan.reference.shape) == ((10, 7), (15, 7))
    assert (plan.action_steps.tolist(), plan.reference_steps.tolist()) == ([*range(10)], [*range(0, 30, 2)])
    assert (plan.actions == policy.plan(make_observation(), seed=3).actions).all()
    assert (plan.actions != policy.plan(make_observation(), seed=4).actions).any()


def test_plan_batch_matches_single_requests(policy):
    requests = [
        acot.Request(make_observation(0), seed=1, samples=3),
        acot.Request(make_observation(1, "red cube"), seed=2, reference=np.zeros((15, 7))),
        acot.Request(make_observation(2), seed=3),
    ]
    for request, batched in zip(requests, policy.plan_batch(requests), strict=True):
        (unbatched,) = policy.plan_batch([request])
        assert len(batched.action_samples) == request.samples
        np.testing.assert_allclose(batched.action_samples, unbatched.action_samples, atol=1e-4)
        np.testing.assert_allclose(batched.reference_samples, unbatched.reference_samples, atol=1e-4)


def test_plan_conditions_on_provided_reference(policy):
    plan = policy.plan(make_observation())
    np.testing.assert_allclose(
        policy.plan(make_observation(), reference=plan.reference).actions, plan.actions, atol=1e-4
    )
    shifted_plan = policy.plan(make_observation(), reference=plan.reference + 0.5)
    assert np.abs(shifted_plan.actions - plan.actions).max() > 1e-3


def test_plan_blends_with_previous_plan(policy):
    previous, unblended = policy.plan(make_observation(), seed=1), policy.plan(make_observation(), seed=2)
    continued = policy.plan(make_observation(), seed=2, previous=previous, executed=7).actions
    weights = np.array([[0.75], [0.5], [0.25]])
    np.testing.assert_allclose(
        continued[:3, :6],
        (weights * previous.actions[7:] + (1 - weights) * unblended.actions[:3])[:, :6],
        atol=1e-6,
    )
    assert (continued[3:] == unblended.actions[3:]).all()
    assert (continued[:, 6] == unblended.actions[:, 6]).all()


@pytest.mark.parametrize(("executed", "delay"), [(2, 1), (5, 5), (8, 4), (1, 7)])
def test_plan_starts_with_delayed_prefix(policy, executed, delay):
    previous = policy.plan(make_observation(), seed=1)
    request = acot.Request(
        make_observation(1), seed=2, samples=2, previous=previous, executed=executed, delay=delay
    )
    continued, independent = policy.plan_batch([request, acot.Request(make_observation(2))])
    prefix = previous.actions[executed:][:delay]
    assert (continued.action_samples[:, : len(prefix)] == prefix).all()
    np.testing.assert_allclose(independent.actions, policy.plan(make_observation(2)).actions, atol=1e-4)
    # Blending skips the gripper, so it changes only if the head was conditioned on the prefix.
    unconditioned = policy.plan(make_observation(1), seed=2).actions
    assert np.allclose(continued.actions[delay:, 6], unconditioned[delay:, 6], atol=1e-6) == (delay > 5)


def test_plan_warns_about_unknown_words(policy):
    with pytest.warns(UnknownWordsWarning, match="out-of-vocabulary words: please, up"):
        plan = policy.plan(replace(make_observation(), instruction="Please pick up the blue doll."))
    assert (plan.actions == policy.plan(make_observation()).actions).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"instruction": "fold laundry"}, "No word of the instruction 'fold laundry'"),
        ({"instruction": ""}, "No word of the instruction"),
        ({"instruction": "pick " * 65}, "65 tokens"),
        ({"state": np.zeros(6)}, r"shape \(6,\)"),
        ({"state": np.degrees(HOME)}, "'joint5' is 65.89, but in training"),
        ({"state": "home"}, "array of numbers"),
        ({"instruction": None}, "instruction must be a string"),
        ({"images": np.zeros((8, 8, 3), np.uint8)}, "images must be a mapping"),
        ({"state": np.full(7, np.nan)}, "NaN or infinity"),
        ({"images": {"front": np.zeros((8, 8, 3), np.uint8)}}, "camera 'wrist'"),
        ({"images": {"front": np.zeros((8, 8, 3))}}, "uint8 RGB"),
        ({"images": {"front": np.zeros((3, 8, 8), np.uint8)}}, "uint8 RGB"),
    ],
)
def test_plan_rejects_invalid_observation(policy, change, message):
    with pytest.raises(acot.AcotError, match=message):
        policy.plan(replace(make_observation(), **change))


def test_load_resolves_step_selectors(trained_run):
    assert [
        acot.load(f"{trained_run}{suffix}").manifest.step
        for suffix in ("", "@4", "/checkpoints/step-0000004")
    ] == [8, 4, 4]
    errors = [
        acot.load(f"{trained_run}@{name}").manifest.validation["action_rmse"] for name in ("best", 4, 8)
    ]
    assert errors[0] == min(errors[1:])
    with pytest.raises(acot.AcotError, match="Saved steps: 4, 8"):
        acot.load(f"{trained_run}@5")


def test_load_downloads_hub_checkpoint(checkpoint_copy, monkeypatch):
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **_: {"me/arm": checkpoint_copy}[name]
    )
    assert acot.load("hf://me/arm").directory == checkpoint_copy


def test_load_needs_no_training_state_or_dataset(policy, checkpoint_copy, demonstrations):
    (checkpoint_copy / "training.safetensors").unlink()
    assert (
        acot.load(checkpoint_copy).plan(make_observation()).actions == policy.plan(make_observation()).actions
    ).all()
    assert demonstrations.name not in (checkpoint_copy / "checkpoint.json").read_text()


@pytest.mark.parametrize("name", ["model.safetensors", "checkpoint.json"])
@pytest.mark.parametrize("corruption", ["delete", "empty", "truncate", "flip"])
def test_load_reports_corrupt_file(checkpoint_copy, name, corruption):
    file = checkpoint_copy / name
    content = bytearray(file.read_bytes())
    middle = content.index(b'"mean"') + 30 if name.endswith("json") else len(content) // 2
    content[middle] ^= 1  # In the JSON, one digit of a mean becomes another.
    file.write_bytes(content[: {"empty": 0, "truncate": middle}.get(corruption)])
    if corruption == "delete":
        file.unlink()
    with pytest.raises(acot.AcotError, match=f"{name}: the checkpoint is corrupt"):
        acot.load(checkpoint_copy)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"depth": 4}, "is missing"),
        ({"ear": False}, "is extra"),
        ({"ear_mlp": 8}, r"ear.layers.0.gate_up.weight is \["),
    ],
)
def test_load_lists_mismatched_tensors(checkpoint_copy, setting, message):
    stored = json.loads((checkpoint_copy / "checkpoint.json").read_text())
    stored["codec"]["model"] |= setting
    (checkpoint_copy / "checkpoint.json").write_text(json.dumps(stored))
    with pytest.raises(acot.AcotError, match="changed since it was saved"):
        acot.load(checkpoint_copy)
    write_manifest(checkpoint_copy, Manifest.model_validate(stored), stored["checksums"])
    with pytest.raises(acot.AcotError, match=message):
        acot.load(checkpoint_copy)


def test_load_rejects_newer_format(checkpoint_copy):
    (checkpoint_copy / "checkpoint.json").write_text('{"format_version": 99}')
    with pytest.raises(acot.AcotError, match="Upgrade acot"):
        acot.load(checkpoint_copy)
