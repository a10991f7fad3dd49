"""The paper's templates keep the published settings, and every pi0.5 template trains."""

import json
import re
from functools import partial
from importlib.resources import files

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tomli
import torch

from acot.config import load_config
from acot.data.dataset import open_dataset
from acot.data.prepare import prepare_training_data
from acot.interop.sources import open_pretrained
from acot.model.backbone import DataShape
from acot.model.network import Network
from acot.training.finetuning import configure_finetuning
from acot.training.train_state import compute_learning_rate
from tests.data import layouts
from tests.data.builders import create_image, encode_png, write_acot_dataset
from tests.pretrained import write_toy_pi05

TEMPLATE_DIRECTORY = files("acot_templates")
TEMPLATE_NAMES = sorted(
    file.name.removesuffix(".toml") for file in TEMPLATE_DIRECTORY.iterdir() if file.name.endswith(".toml")
)
UNFREEZE_OVERRIDE, BASELINE_OVERRIDE = "train.freeze=[]", "model.reasoners=false"
FRAME_COUNT, TASK, SEGMENTS = 8, "put the bowl down", ("pick up the cup", "pick up the doll")

# Every resolved setting. For a new setting, add the value that reproduces the paper, and write it into the
# templates unless it is the default.
PINNED_SETTINGS = tomli.loads("""
[data]
segments = false
exclude = []
success = {}
instruction_map = {}
camera_lag = {}
action_shift = 0
trim_idle = false
keep_failed = false
mix = []
relative = false
normalization = "mean_std"
bounded = false
repair_outliers = false
unwrap_rotations = false
sample = "frames"
held_out = 0.0

[model]
backbone = "pi05"
reasoners = true
ear = true
iar = "downsample"
iar_reads_padding = true
agp = "authors"
teacher_forcing = true
delayed_share = 0
predicts = "velocity"
iar_group = 3
action_horizon = 10
reference_horizon = 15
reference_stride = 2
flow_steps = 10
noise_bias = 1.5
reference_loss_weight = 1.0
action_loss_weight = 1.0
image_size = 224
image_padding = -1
prompt_length = 200
action_width = 32
camera_slots = 3
state_token = false
state_in_prompt = false
depth = 18
heads = 8
kv_heads = 1
head_dim = 256
rope_base = 10_000
language_width = 2048
language_mlp = 16_384
ear_width = 1024
ear_mlp = 4096
head_width = 1024
head_mlp = 4096
vision_width = 1152
vision_depth = 27
vision_heads = 16
vision_mlp = 4304
patch_size = 14
pixel_shuffle = 1
norm_epsilon = 1e-6

[augment]
shift = 0.0
crop = 0.05
rotation = 5.0
brightness = 0.3
contrast = 0.4
saturation = 0.0
hue = 0.1
color_probability = 0.5

[train]
start = "gs:/openpi-assets/checkpoints/pi05_base"  # Path collapses the double slash.
recompute_statistics = false
new_weights_std = 0.02
batch_size = 128
noise_draws = 1
seed = 42
parallel = "fsdp"
precision = "auto"
freeze = ["language"]
train_embedding = false
lora = []
optimizer = "adamw"
steady_fraction = 0
opening_steps = 0
vision_rate_factor = 1
learning_rate = 5e-5
final_rate_fraction = 1.0
warmup_steps = 10_000
betas = [0.9, 0.95]
weight_decay = 1e-10
clip_norm = 1.0
ema_decay = 0.999
""")
UNSET_KEYS = {
    "data": "instruction instructions robot fps color_order rotate state action state_dims action_dims "
    "state_names action_names action_space split color_order_scope episodes validation_episodes",
    "model": "action_seconds reference_seconds prompt_state_width vocabulary iar_heads iar_head_dim "
    "position_grid",
    "train": "tokenizer epochs warmup_fraction",
}
# These keys do not affect the weights that a paper recipe trains.
UNPINNED_KEYS = {
    "data": "path cache",
    "model": "tiny_vision keypoints camera_tokens",
    "train": "out save_every keep keep_every validation_frames log_to log_every device workers "
    "lora_rank compile cuda_graphs micro_batch_size activation_checkpointing "
    "eval_suite eval_every eval_episodes eval_tasks eval_options",
}

SIMULATION_SETTINGS = {"data.cameras": {"image": "image", "wrist_image": "wrist_image"}}
REAL_ROBOT_SETTINGS = {
    "data.cameras": {name: f"observation.images.{name}" for name in ("top_head", "hand_left", "hand_right")},
    "model.action_horizon": 30,
    "model.reference_horizon": 30,
    "train.steps": 50_000,
}
AGIBOT_G1_SETTINGS = REAL_ROBOT_SETTINGS | {"data.state_dims": ["54-67"], "data.action_dims": ["16-29", 0, 1]}
STATE_PROMPT_SETTINGS = {
    "model.state_in_prompt": True,
    "model.prompt_state_width": 32,
    "train.train_embedding": True,
}
RECIPES = {
    "paper-libero": SIMULATION_SETTINGS | {"train.steps": 40_000},
    "paper-libero-plus": {
        "data.cameras": {"image": "observation.images.front", "wrist_image": "observation.images.wrist"},
        "train.steps": 100_000,
    },
    "paper-vlabench": SIMULATION_SETTINGS
    | STATE_PROMPT_SETTINGS
    | {"model.action_width": 7, "model.prompt_state_width": 7, "train.steps": 60_000},
    "paper-agibot-wipe": AGIBOT_G1_SETTINGS
    | STATE_PROMPT_SETTINGS
    | {"data.instruction": "Wipe the table stains"},
    "paper-agibot-pour": AGIBOT_G1_SETTINGS
    | STATE_PROMPT_SETTINGS
    | {"data.instruction": "Pour water", "train.steps": 240_000},
    "paper-agibot-pick": AGIBOT_G1_SETTINGS | {"data.segments": True, "data.sample": "subtasks"},
    "paper-agilex": REAL_ROBOT_SETTINGS
    | {
        "data.segments": True,
        "data.sample": "subtasks",
        "data.state_dims": ["0-13"],
        "data.action_dims": ["0-13"],
    },
}

# The state and action dimensions, and the cameras in a different order than the network's
ROBOT_CAMERAS = [f"observation.images.{name}" for name in ("hand_right", "hand_left", "top_head")]
LAYOUTS = {
    "paper-libero": ({"state": 8, "actions": 7}, ["wrist_image", "image"]),
    "paper-libero-plus": (
        {"observation.state": 8, "action": 7},
        ["observation.images.wrist", "observation.images.front"],
    ),
    "paper-vlabench": ({"state": 7, "actions": 7}, ["wrist_image", "second_image", "image"]),
    "paper-agilex": ({"observation.state": 14, "action": 14}, ROBOT_CAMERAS),
    **{
        name: ({"observation.state": 190, "action": 36}, ROBOT_CAMERAS)
        for name in RECIPES
        if "agibot" in name
    },
}


def make_column_values(episode, width):
    return np.random.default_rng([episode, width]).normal(size=(FRAME_COUNT, width)).astype(np.float32)


def write_paper_dataset(root, name):
    """Two episodes in LeRobot v2.1, each with a task and two segments."""
    widths, cameras = LAYOUTS[name]
    segments = [
        {"instruction": text, "start_frame_index": start, "end_frame_index": start + FRAME_COUNT // 2}
        for text, start in zip(SEGMENTS, (0, FRAME_COUNT // 2), strict=True)
    ]
    info = {
        "codebase_version": "v2.1",
        "fps": 30,
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "features": {column: {"dtype": "float32", "shape": [width]} for column, width in widths.items()}
        | {camera: {"dtype": "image", "shape": [32, 48, 3]} for camera in cameras},
        "instruction_segments": {"0": segments, "1": segments},
    }
    layouts.write_json(root / "meta/info.json", info)
    layouts.write_json(root / "meta/tasks.jsonl", {"task_index": 0, "task": TASK})
    episode_lines = [json.dumps({"episode_index": episode, "length": FRAME_COUNT}) for episode in (0, 1)]
    (root / "meta/episodes.jsonl").write_text("\n".join(episode_lines))
    (root / "data/chunk-000").mkdir(parents=True)
    for episode in (0, 1):
        columns = {"episode_index": [episode] * FRAME_COUNT, "task_index": [0] * FRAME_COUNT}
        columns |= {column: make_column_values(episode, width).tolist() for column, width in widths.items()}
        for camera_index, camera in enumerate(cameras):
            columns[camera] = [
                {"bytes": encode_png(create_image(camera_index, frame))} for frame in range(FRAME_COUNT)
            ]
        pq.write_table(pa.table(columns), root / f"data/chunk-000/episode_{episode:06d}.parquet")
    return root


def load_template(name, *overrides):
    return load_config(TEMPLATE_DIRECTORY / f"{name}.toml", overrides)


def flatten_sections(sections):
    return {f"{section}.{key}": value for section, table in sections.items() for key, value in table.items()}


def get_pinned_settings(config):
    unpinned = {section: set(keys.split()) for section, keys in UNPINNED_KEYS.items()}
    return flatten_sections(config.model_dump(mode="json", exclude=unpinned))


def find_trainable_modules(config):
    """At full size: the second-level modules with trainable weights, and the trainable parameter count."""
    with torch.device("meta"):
        network = Network(config.model, DataShape(3, 8, config.model.action_width, 257_152))
    weights = configure_finetuning(network, config.train, torch.bfloat16).named_parameters()
    sizes = {name: weight.numel() for name, weight in weights if weight.requires_grad}
    return {".".join(name.split(".")[:2]) for name in sizes if ".lora_" not in name}, sum(sizes.values())


@pytest.fixture(scope="module")
def pretrained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pretrained") / "pi05"
    write_toy_pi05(directory)
    return directory


@pytest.fixture
def train_one_step(cli, pretrained_directory, tmp_path):
    """Write a template, train on the directory `data`, and return the settings, the metrics and stderr."""

    def train_template(name, *overrides):
        assert cli("init", name).code == 0
        base_overrides = (
            f"train.start={pretrained_directory}",
            "train.steps=1",
            "train.batch_size=2",
            "train.device=cpu",
        )
        result = cli(
            "train",
            "config.toml",
            "--json",
            *(f"--set={override}" for override in (*base_overrides, *overrides)),
        )
        assert result.code == 0, result.err
        assert result.json()["step"] == 1
        run = tmp_path / "runs" / name
        settings, metrics = (
            json.loads((run / file).read_text()) for file in ("settings.json", "metrics.jsonl")
        )
        return flatten_sections(settings), metrics, result.err

    return train_template


def test_paper_templates_are_all_pinned():
    assert {name for name in TEMPLATE_NAMES if name.startswith("paper-")} == set(RECIPES)


@pytest.mark.parametrize("name", RECIPES)
def test_paper_template_matches_pinned_settings(name):
    unset = flatten_sections({section: dict.fromkeys(keys.split()) for section, keys in UNSET_KEYS.items()})
    config, pinned = load_template(name), unset | flatten_sections(PINNED_SETTINGS) | RECIPES[name]
    assert get_pinned_settings(config) == pinned
    assert list(config.data.cameras) == list(pinned["data.cameras"])

    unfrozen, baseline = (
        get_pinned_settings(load_template(name, change)) for change in (UNFREEZE_OVERRIDE, BASELINE_OVERRIDE)
    )
    assert unfrozen == pinned | {"train.freeze": []}
    assert baseline == pinned | {"model.reasoners": False, "model.ear": False, "model.iar": "none"}


def test_paper_learning_rate_is_constant_after_warmup():
    train_config = load_template("paper-libero").train
    learning_rates = [compute_learning_rate(train_config, step) for step in (0, 4999, 9999, 25_000, 39_999)]
    assert learning_rates == pytest.approx([5e-9, 2.5e-5, 5e-5, 5e-5, 5e-5])


def test_templates_select_trainable_modules_at_full_size():
    default_modules, count = find_trainable_modules(load_template("paper-libero"))
    assert {part for part in default_modules if part.startswith("backbone.")} == {"backbone.vision"}
    assert {"ear.layers", "head.layers", "iar.groups"} < default_modules
    assert count == 1_308_922_416  # Equal to the count in the paper's code
    assert find_trainable_modules(load_template("paper-vlabench"))[0] - default_modules == {"backbone.words"}
    unfrozen_modules, count = find_trainable_modules(load_template("paper-libero", UNFREEZE_OVERRIDE))
    assert unfrozen_modules - default_modules == {"backbone.words", "backbone.layers", "backbone.last_layer"}
    assert count == 3_708_398_128
    lora_modules = default_modules - {"ear.layers", "head.layers", "agp.readers", "agp.merges", "agp.fusion"}
    lora_modules |= {"agp.sources", "agp.clock", "agp.attention", "agp.alongside"}
    assert find_trainable_modules(load_template("pi05"))[0] == lora_modules
    frozen_vision = load_template("pi05", 'train.freeze=["vision"]')
    assert find_trainable_modules(frozen_vision)[0] == lora_modules - {"backbone.vision"}


@pytest.mark.parametrize("name", RECIPES)
def test_paper_template_trains_on_paper_dataset_layout(name, train_one_step, tmp_path):
    write_paper_dataset(tmp_path / "data", name)
    settings, metrics, _ = train_one_step(name)
    assert metrics["loss"] == pytest.approx(metrics["action_loss"] + metrics["reference_loss"])
    # train.start overrides the transformers' sizes, but none of these keys.
    preserved_keys = (
        "iar_reads_padding iar_group camera_slots prompt_length action_width flow_steps noise_bias"
    )
    preserved_keys += " action_horizon reference_horizon reference_stride state_token state_in_prompt"
    pinned = flatten_sections(PINNED_SETTINGS) | RECIPES[name]
    assert {key: settings[f"model.{key}"] for key in preserved_keys.split()} == {
        key: pinned[f"model.{key}"] for key in preserved_keys.split()
    }


def test_unfrozen_template_trains_all_parameters(train_one_step, tmp_path):
    write_paper_dataset(tmp_path / "data", "paper-libero")
    assert re.search(r"Training [\d,]+ parameters", train_one_step("paper-libero", UNFREEZE_OVERRIDE)[2])


def test_baseline_template_adds_no_parameters_to_pi05(train_one_step, tmp_path):
    write_paper_dataset(tmp_path / "data", "paper-libero")
    _, metrics, stderr = train_one_step("paper-libero", BASELINE_OVERRIDE)
    assert metrics["loss"] == metrics["action_loss"]
    assert re.search(r"Training [\d,]+ of [\d,]+ parameters", stderr)
    assert "Loaded:" in stderr
    assert "New:" not in stderr


@pytest.mark.parametrize("overrides", [(), ('train.freeze=["vision"]',)])
def test_pi05_template_derives_horizons_from_fps(overrides, train_one_step, tmp_path):
    write_acot_dataset(tmp_path / "data", frames=FRAME_COUNT)
    settings, metrics, stderr = train_one_step("pi05", *overrides)
    assert (settings["model.action_horizon"], settings["model.reference_stride"]) == (30, 4)
    assert "LoRA" in stderr
    assert metrics["validation_action_rmse"] > 0


def test_pi05_template_derives_steps_from_frame_count():
    train_config = load_template("pi05").train.resolve_schedule(64_000)
    assert (train_config.steps, train_config.warmup_steps) == (20_000, 1000)


def test_agibot_template_selects_state_and_action_dimensions(pretrained_directory, tmp_path):
    name, tokenizer = "paper-agibot-wipe", open_pretrained(pretrained_directory).tokenizer
    data = prepare_training_data(
        load_template(name, f"data.path={write_paper_dataset(tmp_path, name)}"), tokenizer=tokenizer
    )
    samples = data.load_batch(np.array([0]))
    images, _, tokens, token_mask, _ = samples.inputs
    assert images[0, :, 112, 112, 0].tolist() == pytest.approx([60, 40, 20], abs=3)  # Head, left, right

    joints = np.vstack([make_column_values(episode, 190)[:, 54:68] for episode in (0, 1)])
    normalized = (joints[0] - joints.mean(0)) / joints.std(0)
    bins = [*np.floor((normalized + 1) * 128).clip(-1, 255).astype(int), *[128] * 18]
    prompt = f"Task: Wipe the table stains, State: {' '.join(map(str, bins))};\nAction: "
    assert tokens[token_mask].tolist()[1:] == tokenizer.encode(prompt)

    actions = make_column_values(0, 36)[:, [*range(16, 30), 0, 1]]
    for target, encoded, stride in (("actions", samples.actions, 1), ("reference", samples.reference, 2)):
        expected = actions[(np.arange(30) * stride).clip(max=FRAME_COUNT - 1)]
        assert data.codec.decode_actions(target, encoded, joints[:1])[0] == pytest.approx(expected, abs=1e-5)
        assert encoded.shape == (1, 30, 32)
        assert not encoded[..., 16:].any()


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("paper-libero", {TASK}),
        ("paper-agibot-pour", {"Pour water"}),
        ("paper-agibot-pick", set(SEGMENTS)),
        ("paper-agilex", set(SEGMENTS)),
    ],
)
def test_paper_template_selects_instruction_source(name, texts, tmp_path):
    dataset_config = load_template(name, f"data.path={write_paper_dataset(tmp_path, name)}").data
    assert set(open_dataset(dataset_config.path, dataset_config).read_episode(0).instructions) == texts


def write_cobot(root):
    for file in layouts.write_cobot(root, storage="arrays").glob("*.hdf5"):
        layouts.edit_hdf5(file, {"observations/images/cam_left_wrist": layouts.create_video(0)})
    (root.parent / "instructions.csv").write_text(
        "episode,instruction\n0,pick up the cup\n1,pick up the doll\n"
    )


@pytest.mark.parametrize(
    ("name", "write", "widths"),
    [
        ("paper-libero", layouts.write_libero, (8, 7)),
        ("paper-libero-plus", layouts.write_libero, (8, 7)),
        ("paper-vlabench", layouts.write_vlabench, (7, 7)),
        ("paper-agilex", write_cobot, (14, 14)),
        *(
            (name, partial(layouts.write_agibot, cameras=("head", "hand_left", "hand_right")), (14, 16))
            for name in RECIPES
            if "agibot" in name
        ),
    ],
)
def test_commented_template_settings_read_raw_dataset(name, write, widths, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "data")
    commented_settings = re.findall(
        r"^#   (\w+ = .+)$", (TEMPLATE_DIRECTORY / f"{name}.toml").read_text("utf-8"), re.MULTILINE
    )
    dataset_config = load_template(
        name, "data.path=data", *(f"data.{line}" for line in commented_settings)
    ).data
    dataset = open_dataset(dataset_config.path, dataset_config)
    assert not [problem for problem in dataset.problems if problem.severity == "error"]
    assert dataset.embodiment.cameras == tuple(RECIPES[name]["data.cameras"])
    assert (dataset.embodiment.state_dim, dataset.embodiment.action_dim) == widths
    assert all(dataset.read_episode(0).instructions)


@pytest.mark.parametrize("argument", ["--help", "paper", "paper-libro"])
def test_init_lists_templates(argument, cli):
    result = cli("init", argument)
    assert set(TEMPLATE_NAMES) <= set(re.findall(r"[\w-]+", result.out + result.err))
    assert (result.code == 0) == (argument == "--help")
