"""Records demonstrations by teleoperation with a leader arm."""

import logging
from collections.abc import Callable
from pathlib import Path

from acot.control.async_executor import STALL_SECONDS
from acot.control.clock import Clock
from acot.control.loop import Tick
from acot.control.recorder import Recorder
from acot.robots.composite_arm import CompositeArm
from acot.robots.leader_tracker import LeaderTracker

logger = logging.getLogger(__name__)

MAX_EPISODE_SECONDS = 600  # Bounds a recording that was left unattended.
MIN_EPISODE_SECONDS = 1  # Before this, Space is treated as key repeat.
MAX_LATE_TICK_FRACTION = 0.05  # Fraction of an episode's ticks
START_OR_SAVE_KEY, REDO_KEY, QUIT_KEY = " ", "r", "q"


class TeleoperationSession:
    """`read_key` returns the next key press, or "".

    The session logs from the control loop, so the caller must use a log handler that does not block.
    """

    def __init__(
        self, arm: CompositeArm, clock: Clock, read_key: Callable[[], str], should_stop: Callable[[], bool]
    ) -> None:
        self.arm, self.read_key, self.should_stop = arm, read_key, should_stop
        self.discarded_count = 0
        self._is_recording = False
        self._end_key: str | None = None
        self._initial_late_tick_count = 0
        self._tracker = LeaderTracker(arm, clock)
        self.env = self._tracker.env

    def record_episode(self, path: Path, task: str) -> bool:
        """Follow the leader until an episode is saved as `path`. Return False if the operator quits first.

        An interrupted episode is saved as a failure, so that training excludes it.
        """
        self.env.instruction = task
        while True:
            self._recorder = Recorder(path, self.arm.embodiment, default_success=False)
            self._is_recording, self._end_key = False, None
            while self.read_key():  # Discard keys pressed while the previous episode was saved.
                pass
            logger.info('%s, "%s": Space starts, q quits.', path.name, task)
            try:
                self._tracker.follow_leader(
                    lambda: self._end_key is not None or self.should_stop(), self._handle_tick
                )
            finally:
                self._finish_episode()
            if self._end_key != REDO_KEY:
                return self._end_key == START_OR_SAVE_KEY

    def _handle_tick(self, tick: Tick) -> None:
        key = self.read_key().lower()
        if self._is_recording and self._tracker.has_stalled():
            logger.warning(
                "The process stalled for over %s s and lost frames. Recording ends.", STALL_SECONDS
            )
            self._end_key = QUIT_KEY
        elif self._is_recording:
            self._recorder.add(Tick(tick.observation, tick.command))
            if self._recorder.frame_count >= MAX_EPISODE_SECONDS * self.arm.profile.fps:
                logger.warning("The episode reached the limit of %d s. Recording ends.", MAX_EPISODE_SECONDS)
                key = QUIT_KEY
            has_min_length = self._recorder.frame_count >= MIN_EPISODE_SECONDS * self.arm.profile.fps
            if key in (REDO_KEY, QUIT_KEY) or (key == START_OR_SAVE_KEY and has_min_length):
                self._end_key = key
        elif key == QUIT_KEY:
            self._end_key = key
        elif key == START_OR_SAVE_KEY and self._tracker.is_synchronized:
            self._is_recording, self._initial_late_tick_count = True, self.env.late_tick_count
            self._report_clipping()  # Also resets the counts for this episode.
            logger.info("Recording. Space saves, r discards and retries, q quits.")
        elif key == START_OR_SAVE_KEY and self._tracker.is_leader_detected:
            logger.info("The follower has not reached the leader's pose yet. Wait, then press Space again.")
        elif key == START_OR_SAVE_KEY:
            logger.info("No leader is detected. Move it, then press Space again.")

    def _finish_episode(self) -> None:
        recorder, is_success = self._recorder, self._end_key == START_OR_SAVE_KEY
        if self._end_key == REDO_KEY:
            recorder.discard_episode()
            self.discarded_count += 1
        elif recorder.save(is_success):
            duration_seconds = recorder.frame_count / self.arm.profile.fps
            late_count = self.env.late_tick_count - self._initial_late_tick_count
            suffix = "" if is_success else " as a failure, because it was interrupted"
            logger.info("Saved %s (%.1f s)%s.", recorder.path, duration_seconds, suffix)
            if late_count > MAX_LATE_TICK_FRACTION * recorder.frame_count:
                logger.warning(
                    "%d of its %d frames were late, so it replays faster than real time. "
                    "Lower fps or the cameras' resolution.",
                    late_count,
                    recorder.frame_count,
                )
        self._report_clipping()

    def _report_clipping(self) -> None:
        if (guard := self._tracker.guard) and (clipping := guard.pop_clipping_warning()):
            logger.warning("%s", clipping)
