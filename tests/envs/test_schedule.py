from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from acot import AcotError
from acot.compatibility.signature import Signature
from acot.control.guards import ArmGuard, Guard, UnsafeMotionError
from acot.data.columns import infer_action_dimensions
from acot.envs import messages
from acot.envs.libero import env as libero
from acot.envs.piper import EMBODIMENT, HOME, LIMITS
from acot.envs.protocol import SceneSplit, Task
from acot.envs.schedule import schedule_episodes, select_tasks
from acot.envs.vlabench import FRANKA
from acot.evaluation.compatibility import validate_suite_compatibility
from acot.types import Embodiment, make_default_names

CATEGORY_SIZES = {"Camera Viewpoints": 1599, "Robot Initial States": 1550, "Light Conditions": 1142}
LIBERO_PLUS_TASKS = [
    Task(
        f"Open_{category[0]}_{index}",
        1,
        True,
        {"category": category, "suite": f"libero_{('goal', 10)[index % 2]}"},
    )
    for category, size in CATEGORY_SIZES.items()
    for index in range(size)
]


def create_scenes(tasks, episode_count=None, seed=0):
    return schedule_episodes(tasks, tasks, episode_count, seed, SceneSplit.EVALUATION)


@pytest.mark.parametrize(
    ("selectors", "count"),
    [
        (["camera viewpoints"], 1599),
        (["CAMERA,light"], 1599 + 1142),
        (["light", "libero_10"], 571),
        (["goal", "robot"], 775),
        (["10", "open c 10", "Open_L_0"], 2),
        (["0", "camera"], 1599),
    ],
)
def test_select_tasks_accepts_names_indices_and_groups(selectors, count):
    assert len(select_tasks(LIBERO_PLUS_TASKS, selectors)) == count


@pytest.mark.parametrize(
    ("selectors", "message"),
    [("libero", "no task 'libero'"), ("lihgt conditions", "'Light Conditions'"), ("9999", "from 0 to 4290")],
)
def test_select_tasks_gives_short_hint_for_unknown_task(selectors, message):
    with pytest.raises(AcotError, match=message) as error:
        select_tasks(LIBERO_PLUS_TASKS, [selectors])
    assert len(str(error.value)) < 200


def test_unavailable_task_is_rejected_by_name_and_skipped_in_group():
    tasks = [
        replace(LIBERO_PLUS_TASKS[0], unavailable_reason="no scene file"),
        replace(LIBERO_PLUS_TASKS[1], name="lift it, then drop it"),
    ]
    with pytest.raises(AcotError, match="is unavailable: no scene file"):
        select_tasks(tasks, ["0"])
    assert [scene.task for scene in create_scenes(select_tasks(tasks, ["camera"]))] == [
        "lift it, then drop it"
    ]
    assert select_tasks(tasks, ["Lift it, then drop it"]) == tasks[1:]


def test_schedule_episodes_is_round_robin():
    rng = np.random.default_rng(0)
    for counts in rng.integers(1, 6, (30, 4)).tolist():
        tasks = [Task(str(index), count, True) for index, count in enumerate(counts)]
        all_scenes, prefix_length = create_scenes(tasks), int(rng.integers(1, sum(counts) + 1))
        initial_states = [
            (repeat_index, task.name) for task in tasks for repeat_index in range(task.episode_count)
        ]
        assert [(scene.repeat_index, scene.task) for scene in all_scenes] == sorted(initial_states)
        assert [scene.episode_id for scene in all_scenes] == [
            4 * repeat_index + int(name) for repeat_index, name in sorted(initial_states)
        ]
        assert create_scenes(tasks, prefix_length) == all_scenes[:prefix_length]
    assert [scene.task for scene in create_scenes([Task("a", 1), Task("b", 2)], 5)] == list("abbab")
    assert len(create_scenes([Task("a")])) == 200


@pytest.mark.parametrize("episode_count", [7, 100, 4290])
def test_schedule_episodes_samples_groups_proportionally(episode_count):
    groups = {task.name: tuple(task.groups.values()) for task in LIBERO_PLUS_TASKS}
    samples = [
        [scene.task for scene in create_scenes(LIBERO_PLUS_TASKS, episode_count, seed)] for seed in (0, 0, 1)
    ]
    assert samples[0] == samples[1] != samples[2] and len(set(samples[0])) == episode_count
    for depth in (1, 2):
        sample_counts = Counter(groups[name][:depth] for name in samples[0])
        for group, size in Counter(task_groups[:depth] for task_groups in groups.values()).items():
            assert abs(sample_counts[group] - episode_count * size / len(LIBERO_PLUS_TASKS)) < 1


def test_messages_round_trip_large_suite_metadata():
    metadata = messages.SuiteMetadata(
        EMBODIMENT, tuple(LIBERO_PLUS_TASKS * 3), 1, None, {"limit": np.int64(3)}, {}
    )
    assert messages.unpack_message(messages.pack_message(metadata)) == metadata


def test_guard_requires_measured_state_for_speed_limit_or_real_arm():
    unmeasured_embodiment = replace(
        EMBODIMENT, actions=tuple(replace(action, state_index=None) for action in EMBODIMENT.actions)
    )
    no_speed_limits = replace(LIMITS, speed=np.full(7, np.inf), workspace=None)
    guard = Guard(replace(unmeasured_embodiment, fps=None), no_speed_limits, HOME)
    for action in (LIMITS.low, LIMITS.high, LIMITS.high + 1):
        np.testing.assert_array_equal(guard.limit_action(action), np.minimum(action, LIMITS.high))
    assert guard.events == {"range": 1, "speed": 0}
    gripper_speed_limits = replace(no_speed_limits, speed=np.append(np.full(6, np.inf), 1))
    for guard_class, robot, limits in [
        (Guard, unmeasured_embodiment, gripper_speed_limits),
        (Guard, replace(EMBODIMENT, fps=None), LIMITS),
        (ArmGuard, unmeasured_embodiment, no_speed_limits),
    ]:
        with pytest.raises(UnsafeMotionError, match="a state_index for each action"):
            guard_class(robot, limits, HOME)


@pytest.mark.parametrize(
    ("robot", "actions", "cameras", "fps"),
    [
        ("panda", make_default_names("action", 7), ("image", "wrist_image"), 10),
        (
            "",
            make_default_names("action", 7),
            ("observation.images.image", "observation.images.image2"),
            None,
        ),
        ("Franka", ("x", "y", "z", "roll", "pitch", "yaw", "gripper"), ("front", "wrist"), 30),
    ],
)
def test_suite_compatibility_accepts_public_dataset_metadata(robot, actions, cameras, fps):
    for suite, embodiment in (("libero_10", libero.EMBODIMENT), ("vlabench", FRANKA)):
        state = make_default_names("motor", embodiment.state_dim)
        policy = Embodiment(robot, state, infer_action_dimensions(actions, state), cameras, fps)
        assert validate_suite_compatibility(Signature(policy), suite, embodiment) == dict(
            zip(cameras, ("image", "wrist_image"), strict=True)
        )


@pytest.mark.parametrize(
    ("policy", "suite", "embodiment", "message"),
    [
        (EMBODIMENT, "vlabench", FRANKA, "not 'piper'"),
        (replace(libero.EMBODIMENT, robot="ur5"), "libero", libero.EMBODIMENT, "not 'ur5'"),
        (libero.EMBODIMENT, "vlabench", FRANKA, "the state has 7 values, not 8"),
        (replace(libero.EMBODIMENT, actions=FRANKA.actions), "libero", libero.EMBODIMENT, "is a delta"),
        (replace(FRANKA, actions=FRANKA.actions[::-1]), "vlabench", FRANKA, "the action is"),
        (replace(EMBODIMENT, cameras=FRANKA.cameras), "pick", EMBODIMENT, "no camera 'image'"),
    ],
)
def test_suite_compatibility_rejects_other_robots(policy, suite, embodiment, message):
    with pytest.raises(AcotError, match=message):
        validate_suite_compatibility(Signature(policy), suite, embodiment)
