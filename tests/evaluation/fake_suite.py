"""A fake suite with fault injection, configured by `fake.json` in the working directory."""

import ctypes
import json
import os
import sys
import time
from pathlib import Path

import numpy as np

from acot.envs.protocol import Suite, Task, TaskEnv
from acot.errors import AcotError, import_extra
from acot.types import Dimension, Embodiment, Limits, Plan, Policy

SLIDER = Embodiment("slider", ("x", "start"), (Dimension("dx", kind="delta"),), ("image", "wrist_image"), 20)
GOAL = 6
IN_WORKER = "pytest" not in sys.modules


def read_settings():
    return json.loads(Path("fake.json").read_text())


def inject_fault(event):
    """The setting `faults` maps an event to (fault, number of occurrences). Logs the pid of each call."""
    fault, max_count = read_settings().get("faults", {}).get(event, (None, 0))
    pid_log = Path(f"{event}.pids")
    with pid_log.open("a") as file:
        file.write(f"{os.getpid()}\n")
    if len(pid_log.read_text().split()) > max_count:
        return
    if IN_WORKER:
        print("final output")
    if fault == "raise":
        raise RuntimeError("the solver diverged")
    if fault == "setup":
        raise AcotError("MuJoCo 3.4.0 changes the initial states. Install 3.3.7.")
    if fault == "extra":
        import_extra("absent_simulator", "fake", "Sliding")
    if fault == "module":
        __import__("absent_simulator")
    if fault == "library":
        raise ImportError("libGL.so.1: cannot open shared object file: No such file or directory")
    if fault == "hang":
        Path(f"{os.getpid()}.hangs").touch()
        ctypes.PyDLL(None).sleep(600)  # Holds the GIL
    if fault == "exit":
        sys.exit(3)
    if fault == "crash":
        os.kill(os.getpid(), 9)
    return fault


class SliderEnv(TaskEnv, Policy):
    embodiment = SLIDER
    limits = Limits(np.full(1, -1.0), np.full(1, 1.0), np.full(1, np.inf))

    def __init__(self, scene, max_steps):
        self.scene, self.max_steps, self.instruction = scene, max_steps, f"slide {scene.task}"
        self.x, self.step_count = 0.0, 0
        inject_fault(f"reset-{scene.episode_id}")

    def state(self):
        return np.array([self.x, 100 * int(self.scene.task[-1]) + self.scene.repeat_index], np.float32)

    def images(self):
        return {
            name: np.full((8, 8, 3), brightness, np.uint8)
            for name, brightness in (("image", 9), ("wrist_image", 200))
        }

    def step(self, command):
        os.write(1, b"noise on stdout\n" * IN_WORKER)
        time.sleep(read_settings().get("step_seconds", 0))
        self.x, self.step_count = self.x + command[0], self.step_count + 1
        if self.step_count == 4 and inject_fault(f"step-{self.scene.episode_id}") == "nan":
            self.x = np.nan

    def hold(self):
        pass

    def has_succeeded(self):
        return np.bool_(self.x >= GOAL)

    def has_failed(self):
        return False

    def describe_outcome(self):
        return f"Reached {self.x:.6f}"

    def compute_scores(self):
        return {"progress": np.float32(np.clip(self.x / GOAL, 0, 1))}

    def create_expert(self):
        return self

    def plan_batch(self, requests):
        should_fail = read_settings().get("failing_expert") and len(self.scene.seed) == 3  # Not in recording
        should_fail = should_fail or self.scene.seed[2:] == (1, 0)  # The first attempt to record episode 1
        return [Plan(np.full((1, 1, 1), 0.0 if should_fail else 1.0), np.arange(1))]


class FakeSuite(Suite):
    embodiment, replan_every = SLIDER, 3

    def __init__(self, name, step_limits):
        if IN_WORKER:
            print("noise during startup", sys.stdin.read())
        inject_fault("start")
        self.max_steps = {"usual": 12, "authors": 36}[step_limits]
        self.max_concurrent_episodes = read_settings().get("env_count", 4)
        self.protocol = {"max_steps": self.max_steps, "cameras": ("image", "wrist_image")}
        self.versions = {"mujoco": read_settings().get("mujoco", "3.3.7")}
        self.tasks = [
            Task(
                f"Task_{index}",
                episode_count,
                True,
                {"category": group},
                reason * read_settings().get("unavailable", False),
            )
            for index, (episode_count, group, reason) in enumerate(
                [(4, "Camera Viewpoints", ""), (2, "Camera Viewpoints", "no lens"), (4, "Light", "no lamp")]
            )
        ]
        Path("path.json").write_text(json.dumps([sys.path, sys.modules["acot"].__file__]))

    def start_episode(self, scene):
        return SliderEnv(scene, self.max_steps)
