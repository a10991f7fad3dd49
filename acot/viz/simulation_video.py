"""Rendering video frames of the built-in simulator, with the planned paths overlaid."""

import textwrap
from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from acot.codec.action_converter import ActionConverter
from acot.control.chunk_executor import ChunkExecutor
from acot.control.guards import Guard
from acot.control.loop import Tick, create_control_loop, run_loops
from acot.envs import raycast_camera
from acot.envs.built_in import BUILT_IN_ENVS
from acot.envs.piper import SimulatedPiper
from acot.evaluation.callbacks import Rollout
from acot.kinematics.piper import compute_tool_position
from acot.types import Plan
from acot.viz import CHUNK_COLOR, REFERENCE_COLOR
from acot.viz.camera_video import LABEL_BACKGROUND, draw_label

RENDER_SIZE, CAMERA_NAME = 480, "spectator"
TRACKING_FRACTION = 0.7  # The simulated arm covers this fraction of the distance to a command in one step.


class SimulationVideo:
    """Collects one frame per tick, with the latest plan. `converter` is that of the control loop."""

    def __init__(self, arm: SimulatedPiper, converter: ActionConverter | None) -> None:
        self.arm, self.converter = arm, converter
        self.frames: list[np.ndarray] = []

    def add_frame(self, tick: Tick) -> None:
        if tick.plan and self.converter:
            self._joint_plan = self.converter.compute_joint_plan(
                tick.plan, self.arm.state(), TRACKING_FRACTION
            )
        elif tick.plan:
            self._joint_plan = tick.plan
        self.frames.append(draw_frame(self.arm, tick, self._joint_plan))


def render_rollout(rollout: Rollout) -> list[np.ndarray]:
    """Render the scored episode by replaying its recorded plans, without running the policy."""
    env = BUILT_IN_ENVS[rollout.suite](rollout.scene.seed, rollout.scene.task)
    embodiment = rollout.policy_embodiment
    converter = ActionConverter(embodiment, env.embodiment, env.limits) if embodiment else None
    plans, video = iter(rollout.plans), SimulationVideo(env, converter)
    guard = Guard(env.embodiment, replace(env.limits, workspace=None), env.state())  # As in the evaluation
    loop = create_control_loop(
        env,
        seed=rollout.scene.seed,
        max_steps=env.max_steps,
        on_tick=video.add_frame,
        should_stop=env.has_failed,
        executor=ChunkExecutor(guard, rollout.replan_every, converter),
    )
    run_loops([loop], lambda requests: [next(plans)])
    return video.frames


def draw_frame(arm: SimulatedPiper, tick: Tick, plan: Plan) -> np.ndarray:
    """The scene with the planned end-effector paths, next to the policy's camera images. uint8 RGB."""
    inset_size = RENDER_SIZE // len(tick.observation.images)
    frame = Image.new("RGB", (RENDER_SIZE + inset_size, RENDER_SIZE))
    frame.paste(Image.fromarray(arm.render(CAMERA_NAME, RENDER_SIZE)))
    draw, font = ImageDraw.Draw(frame, "RGBA"), ImageFont.load_default(16)

    def project_path(actions: np.ndarray) -> list[tuple[float, float]]:
        points = np.array([compute_tool_position(action[:6]) for action in actions])
        pixels = raycast_camera.project_points(arm.model, arm.data, CAMERA_NAME, RENDER_SIZE, points)
        return [(x, y) for x, y in pixels.clip(-RENDER_SIZE, 2 * RENDER_SIZE)]

    draw.rounded_rectangle(
        (RENDER_SIZE - 134, 8, RENDER_SIZE - 8, 36 if plan.reference is None else 58), 6, LABEL_BACKGROUND
    )
    _draw_chunk(draw, project_path(plan.actions))
    _draw_chunk(draw, [(RENDER_SIZE - 124, 22), (RENDER_SIZE - 96, 22)])
    draw.text((RENDER_SIZE - 86, 22), "chunk", "white", font, anchor="lm")
    if plan.reference is not None:
        _draw_reference(draw, project_path(plan.reference))
        _draw_reference(draw, [(RENDER_SIZE - 124 + 11 * index, 44) for index in range(3)])
        draw.text((RENDER_SIZE - 86, 44), "reference", "white", font, anchor="lm")
    for slot, (name, image) in enumerate(tick.observation.images.items()):
        frame.paste(
            Image.fromarray(image).resize((inset_size, inset_size), Image.Resampling.NEAREST),
            (RENDER_SIZE, slot * inset_size),
        )
        draw_label(draw, RENDER_SIZE, slot * inset_size, f"{name} camera")
    # Use the full width, so that the instruction usually fits one line and hides no object.
    lines = textwrap.wrap(tick.observation.instruction, frame.width // 8, max_lines=2, placeholder="...")
    draw.rectangle((0, RENDER_SIZE - 6 - 20 * len(lines), frame.width, RENDER_SIZE), LABEL_BACKGROUND)
    draw.text((10, RENDER_SIZE - 4), "\n".join(lines), "white", font, anchor="ld")
    return np.asarray(frame)


def _draw_chunk(draw: ImageDraw.ImageDraw, points: list[tuple[float, float]]) -> None:
    draw.line(points, "white", width=6, joint="curve")  # An outline, for contrast on blue or dark objects
    draw.line(points, CHUNK_COLOR, width=4, joint="curve")


def _draw_reference(draw: ImageDraw.ImageDraw, points: list[tuple[float, float]]) -> None:
    """Draw a dot per timestep, connected in order, and a ring at the last one."""
    draw.line(points, REFERENCE_COLOR, width=2)
    for x, y in points:
        draw.ellipse((x - 3, y - 3, x + 3, y + 3), REFERENCE_COLOR, outline="#7a4700")
    draw.ellipse((x - 7, y - 7, x + 7, y + 7), outline=REFERENCE_COLOR, width=2)
