import re
from importlib.resources import files

import pytest
import tomli

from acot import AcotError
from acot.config import CONFIG_KEYS, Config, load_config
from acot.config.synonyms import KEYS_BY_SYNONYM


def load_config_text(tmp_path, text, *overrides):
    (tmp_path / "c.toml").write_bytes(text.encode() if isinstance(text, str) else text)
    return load_config(tmp_path / "c.toml", overrides)


def test_tiny_template_matches_defaults():
    template = tomli.loads(files("acot_templates").joinpath("tiny.toml").read_text(encoding="utf-8"))
    del template["data"]["path"]
    assert Config.model_validate(template) == Config()


def test_load_config_resolves_paths_against_file_or_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    config = load_config_text(
        tmp_path, '[data]\npath = "my data"', "train.out=2027", "train.steps=1e3", "model.iar=false"
    )
    assert config.data.path == tmp_path / "my data"
    assert (config.train.out, config.train.steps, config.model.iar) == (
        tmp_path.parent / "2027",
        1000,
        "none",
    )


def test_override_removes_shadowing_key(tmp_path):
    text = "[model]\naction_horizon = 10\n[train]\nsteps = 5\nwarmup_steps = 1\nbatch_size = 10"
    config = load_config_text(
        tmp_path, text, "train.epochs=3", "train.warmup_fraction=0.1", "model.action_seconds=2"
    )
    schedule = config.train.resolve_schedule(10_000)
    assert (schedule.steps, schedule.warmup_steps, config.model.resolve_horizons(30).action_horizon) == (
        3000,
        300,
        60,
    )
    assert (
        load_config_text(tmp_path, "[train]\nepochs = 3", "train.steps=5")
        .train.resolve_schedule(10_000)
        .steps
        == 5
    )


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["train.epochs=3", "train.steps=5"], "train.steps is set too"),
        (["train.lora_rank=4"], "train.lora is empty"),
        (["train.new_weights_std=0.1"], "train.start is unset"),
        (["model.ear=true"], "model.reasoners is false"),
        (["model.iar=query"], "model.reasoners is false"),
    ],
)
def test_load_config_rejects_override_without_effect(tmp_path, overrides, cause):
    with pytest.raises(AcotError, match=f"has no effect, since {cause}"):
        load_config_text(tmp_path, "[model]\nreasoners = false", *overrides)


def test_load_config_accepts_bom_and_crlf(tmp_path):
    assert (
        load_config_text(tmp_path, '\ufeff[data]\r\ninstruction = "拿起球"\r\n').data.instruction == "拿起球"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[train]\nstep = 5", "unknown key 'train.step'. Did you mean 'train.steps'?"),
        ("[model]\nsteps = 5", "Did you mean 'train.steps'?"),
        ("steps = 5", "Did you mean 'train.steps'?"),
        ("[trian]", "Did you mean 'train'?"),
        ("train = 5", "train must be a table"),
        ('[train]\nsteps = "many"', "train.steps = 'many': Input should be a valid integer"),
        ("[train]\nsteps = true", "train.steps = True: Input should be a number"),
        ("[train]\nsteps = 0", "greater than or equal to 1"),
        ("[train]\nlearning_rate = nan", "finite"),
        (
            '[model]\nbackbone = "pi0"',
            "model.backbone = 'pi0': Input should be one of 'tiny', 'pi05', 'smolvlm'",
        ),
        ("[model]\nbackbone = []", "model.backbone = []: Input should be a valid string"),
        ("[policy]", "Did you mean 'model'?"),
        ("[train]\nlr = 0.1", "unknown key 'train.lr'. Did you mean 'train.learning_rate'?"),
        ("[train]\nxyz = 1", "Choose from: train.out, train.start, "),
        ('[[data.mix]]\nrepo_id = "a"', "unknown key repo_id in [[data.mix]] table 1. Did you mean 'path'?"),
        ("[model]\nheads = 3", "heads (3) must be a multiple of kv_heads (2)"),
        ('[model]\niar = "mean"', "'downsample', 'query', 'pooling' or 'none'"),
        ("[data]\nrelative = 3", "true, false or a list of action names, "),
        ('[data]\npath = ""', "should name a file or directory"),
        ('[data]\npath = "C:\\Users\\me"', "single quotes"),
        ('[data]\npath = "data\\train"', "single quotes"),
        ("[data]\npath = data", "line 2"),
        ("[data]".encode("utf-16"), "Save it as UTF-8"),
        ("a = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_load_config_error_names_file_and_cause(tmp_path, text, message):
    with pytest.raises(AcotError, match=f"(?s)c.toml: .*{re.escape(message)}"):
        load_config_text(tmp_path, text)


@pytest.mark.parametrize(
    ("override", "message"),
    [("steps", "KEY=VALUE"), ("train.sed=1", "'train.seed'"), ("train.seed=x", "--set: train.seed")],
)
def test_load_config_rejects_invalid_override(tmp_path, override, message):
    with pytest.raises(AcotError, match=message):
        load_config_text(tmp_path, "", override)


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("train.lr", "train.learning_rate"),
        ("optimizer.lr", "train.learning_rate"),
        ("bs", "train.batch_size"),
        ("batch-size", "train.batch_size"),
        ("train.max_steps", "train.steps"),
        ("train.num_steps", "train.steps"),
        ("model.num_steps", "model.flow_steps"),
        ("train.num_epochs", "train.epochs"),
        ("output_dir", "train.out"),
        ("model.pretrained_path", "train.start"),
        ("policy.path", "train.start"),
        ("dataset.path", "data.path"),
        ("policy.chunk_size", "model.action_horizon"),
        ("data.num_workers", "train.workers"),
        ("train.gradient_checkpointing", "train.activation_checkpointing"),
        ("train.wd", "train.weight_decay"),
    ],
)
def test_unknown_key_error_suggests_synonym(tmp_path, key, expected):
    with pytest.raises(AcotError, match=re.escape(f"unknown key '{key}'. Did you mean '{expected}'?")):
        load_config_text(tmp_path, "", f"{key}=1")


def test_synonyms_map_unknown_keys_to_existing_keys():
    assert set(KEYS_BY_SYNONYM.values()) <= {*CONFIG_KEYS, *Config.model_fields}
    assert not KEYS_BY_SYNONYM.keys() & {*CONFIG_KEYS, *(key.partition(".")[2] for key in CONFIG_KEYS)}
