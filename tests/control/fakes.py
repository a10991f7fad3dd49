"""A fake arm, policy and operator, which need no hardware, torch or terminal."""

import time
from dataclasses import replace

import numpy as np

from acot.control.blending import blend_with_previous
from acot.control.clock import SimulatedClock
from acot.control.planner import SimulatedPlanner
from acot.deployment.operator import SessionStatus
from acot.deployment.preflight import run_preflight
from acot.deployment.session import Session
from acot.deployment.trials import DeploymentConfig
from acot.envs.piper import EMBODIMENT, HOME, LIMITS
from acot.monitoring.monitor import Monitor
from acot.types import Plan, Policy

FPS = 50
ROBOT = replace(EMBODIMENT, fps=FPS)
RADIUS, RADIANS_PER_STEP = 0.004, 0.05  # Joints 1 and 4 trace a circle with these parameters.
START_POSE = HOME + np.eye(7)[0] * RADIUS


class FakeArm:
    """Tracks its commands perfectly, and records every call."""

    embodiment, limits, home = ROBOT, LIMITS, START_POSE

    def __init__(self, clock=None, pose=START_POSE):
        self.clock, self.pose = clock or SimulatedClock(), np.array(pose)
        self.commands, self.command_times, self.calls = [], [], []
        self.camera_images = dict.fromkeys(ROBOT.cameras, np.full((4, 4, 3), (0, 0, 255), np.uint8))

    def state(self):
        return self.pose.astype(np.float32)

    def images(self):
        return self.camera_images

    def enable(self):
        self.calls.append("enable")

    def send(self, command):
        assert self.calls[0] == "enable"
        self.calls.append("send")
        self.commands.append(command)
        self.command_times.append(self.clock.get_time())
        self.apply_command(command)

    def apply_command(self, command):
        self.pose = command

    def hold(self):
        self.calls.append("hold")

    def release(self):
        self.calls.append("release")


class CirclePolicy(Policy):
    """Continues along a circle from the arm's pose, so a skipped or repeated action is detectable.

    Each plan also sets joint 6 to a random value within `noise_amplitude`, which needs blending.
    """

    embodiment, threshold = ROBOT, None

    def __init__(self, horizon=50, noise_amplitude=0.0, blends_chunks=True, latency_range=(0, 0)):
        self.horizon, self.noise_amplitude = horizon, noise_amplitude
        self.blends_chunks, self.latency_range = blends_chunks, latency_range
        self.requests = []

    def monitor(self, replan_every=None):
        return Monitor(np.ones(7), self.threshold)

    def plan_batch(self, requests):
        (request,) = requests
        self.requests.append(replace(request, observation=replace(request.observation, images={})))
        time.sleep(np.random.default_rng(request.seed).uniform(*self.latency_range))
        chunks = np.tile(self.compute_chunk(request), (request.samples, 1, 1))
        if self.blends_chunks:
            chunks = blend_with_previous(chunks, request, ROBOT)
        return [Plan(chunks, np.arange(chunks.shape[1]))]

    def compute_chunk(self, request):
        chunk = np.tile(HOME, (self.horizon, 1))
        angles = compute_angle(request.observation.state) + RADIANS_PER_STEP * np.arange(1, self.horizon + 1)
        chunk[:, 0], chunk[:, 3] = RADIUS * np.cos(angles), RADIUS * np.sin(angles)
        if request.previous:
            chunk[:, 5] = np.random.default_rng(request.seed).uniform(
                -self.noise_amplitude, self.noise_amplitude
            )
        return chunk


def compute_angle(poses):
    return np.arctan2(np.asarray(poses)[..., 3], np.asarray(poses)[..., 0])


def compute_step_increments(commands):
    """The progress along the circle between consecutive commands, in steps."""
    return np.diff(np.unwrap(compute_angle(commands))) / RADIANS_PER_STEP


class ScriptedOperator:
    """`commands` are pairs of a time and either a command or a function to call."""

    def __init__(self, clock, commands=(), instruction=""):
        self.clock, self.commands, self.instruction = clock, list(commands), instruction
        self.is_attended, self.status = bool(commands), SessionStatus()

    def poll_command(self):
        if not self.commands or self.commands[0][0] > self.clock.get_time():
            return None
        command = self.commands[0][1] if self.commands[0][1] == "interrupted" else self.commands.pop(0)[1]
        return command() if callable(command) else command

    def read_instruction(self):
        return self.instruction


def run_session(
    directory, arm, policy, sample_latency=lambda: 0.1, operator=None, *, warm_up_latency=0.1, **options
):
    """Return the --json object. The arm's clock restarts from 0 after the warm-up."""
    config = DeploymentConfig("circle", directory, **{"max_seconds": 3} | options)
    planner = SimulatedPlanner(
        policy, arm.clock, warm_up_latency if callable(warm_up_latency) else lambda: warm_up_latency
    )
    preflight = run_preflight(arm, planner, config, arm.clock)
    planner.sample_latency, arm.clock.seconds = sample_latency, 0.0
    policy.requests.clear()
    session = Session(preflight, config, operator or ScriptedOperator(arm.clock), prompt_for_label=True)
    return session.run(0).build_json()
