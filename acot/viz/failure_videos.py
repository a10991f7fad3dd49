"""An evaluation callback that writes videos of failed episodes."""

from bisect import bisect, insort
from pathlib import Path

from acot.data.video import write_video
from acot.envs.registry import is_built_in_suite
from acot.errors import ConfigError
from acot.evaluation.callbacks import EvaluationCallback, Rollout
from acot.types import ProgressCallback, ignore_progress
from acot.viz.camera_video import draw_cameras

KEYFRAME_FPS = 6  # External suites render only one frame per plan.


class FailureVideoRecorder(EvaluationCallback):
    """Writes episode_N.mp4 for the `max_videos` failed episodes with the lowest ids.

    Keyframes of external suites are written immediately, so they survive an interruption and use no memory.
    Episodes of built-in suites must be re-rendered, which is slow, so they are deferred to the end.
    """

    def __init__(self, max_videos: int, progress: ProgressCallback = ignore_progress) -> None:
        self.max_videos, self.progress = max_videos, progress

    def start_evaluation(self, output_directory: Path | None) -> None:
        if output_directory is None:
            raise ConfigError(
                "FailureVideoRecorder requires SuiteEvaluationConfig.output_directory, got None."
            )
        self.directory = output_directory
        self.capacity = max(0, self.max_videos - len(self.list_videos()))  # Some exist after a resume.
        self.selected_ids: list[int] = []
        self.deferred_rollouts: dict[int, Rollout] = {}

    def needs_keyframes(self, episode_id: int) -> bool:
        return bisect(self.selected_ids, episode_id) < self.capacity

    def process_rollout(self, rollout: Rollout) -> None:
        episode_id, outcome = rollout.scene.episode_id, rollout.outcome
        is_task_failure = outcome["success"] is False and "policy_fault" not in outcome
        if not (is_task_failure and rollout.plans and self.needs_keyframes(episode_id)):
            return
        if is_built_in_suite(rollout.suite):
            self.deferred_rollouts[episode_id] = rollout
        elif keyframes := [(step, images) for step, images in rollout.keyframes if images]:
            frames = (draw_cameras(step, images, outcome["instruction"]) for step, images in keyframes)
            write_video(self._get_video_path(episode_id), frames, KEYFRAME_FPS)
        insort(self.selected_ids, episode_id)
        if len(self.selected_ids) > self.capacity:
            evicted_id = self.selected_ids.pop()
            self.deferred_rollouts.pop(evicted_id, None)
            self._get_video_path(evicted_id).unlink(missing_ok=True)

    def finish_evaluation(self) -> None:
        for index, (episode_id, rollout) in enumerate(self.deferred_rollouts.items()):
            # Deferred: importing MuJoCo loads the library that MUJOCO_GL selects for an external simulator.
            from acot.envs.piper import FPS
            from acot.viz.simulation_video import render_rollout

            self.progress("Rendering failures", index, len(self.deferred_rollouts), "")
            write_video(self._get_video_path(episode_id), render_rollout(rollout), FPS)

    def list_videos(self) -> list[Path]:
        return sorted(self.directory.glob("episode_*.mp4"))

    def _get_video_path(self, episode_id: int) -> Path:
        return self.directory / f"episode_{episode_id:05d}.mp4"
