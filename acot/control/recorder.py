"""Records the control loop's observations and commands as an episode."""

import queue
import subprocess
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from acot.control.loop import Tick
from acot.control.write_ahead_log import (
    WriteAheadLog,
    convert_log_to_episode,
    delete_log,
    label_episode,
    recover_after_crash,
)
from acot.data.episode_file import write_episode
from acot.errors import AcotError
from acot.types import Embodiment, Episode
from acot.utils.subprocesses import kill_child, start_child

MAX_BACKLOG_BYTES = 2**28  # Unwritten images: three seconds of three 640 x 480 cameras at 30 Hz


class Recorder:
    """Writes an episode incrementally. `add` never blocks on the disk.

    Ticks go to a write-ahead log beside `path`, which `save` converts to the episode. If this process is
    killed, a recovery process converts it, and after a power failure `recover_episodes` does. The caller
    holds the directory lock. `default_success` labels an episode that is not written completely.
    """

    def __init__(
        self,
        path: Path,
        embodiment: Embodiment,
        *,
        default_success: bool | None = None,
        provenance: Mapping[str, Any] | None = None,
    ) -> None:
        self.path, self.frame_count = path, 0
        self._log = WriteAheadLog(path, embodiment, default_success, provenance)
        self._pending_ticks: queue.SimpleQueue[Tick | None] = queue.SimpleQueue()
        self._write_error: Exception | None = None
        self._recovery_process = start_child(
            recover_after_crash,
            str(path.absolute().parent),
            inherit_import_path=False,
            preamble="sys.stdin.read()",  # Blocks, without importing acot, until this process exits.
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            cwd="/",
        )
        self._writer_thread = threading.Thread(target=self._write_ticks, daemon=True)
        self._writer_thread.start()

    def add(self, tick: Tick) -> None:
        """The tick's arrays must not change afterwards."""
        self._raise_write_error()
        tick_bytes = sum(image.nbytes for image in tick.observation.images.values())
        if self._pending_ticks.qsize() * tick_bytes > MAX_BACKLOG_BYTES:
            raise AcotError(
                f"{self.path}: images arrive faster than they can be written. "
                "Record to a faster disk, or lower the cameras' resolution."
            )
        self._pending_ticks.put(tick)
        self.frame_count += 1

    def save(self, success: bool | None) -> Path | None:
        """Write the episode and return its path, or None if it has no frames."""
        try:
            with self._close_log():
                if not self._write_error:
                    label_episode(self.path, success)
                written_count = convert_log_to_episode(self.path)
        except (OSError, RuntimeError) as error:  # h5py raises either for a full disk.
            raise AcotError(
                f"{self.path}: cannot be written ({str(error)[:120]}). "
                "Free disk space. The next recording in this directory recovers the episode."
            ) from None
        self._raise_write_error()
        return self.path if written_count else None

    def discard_episode(self) -> None:
        with self._close_log():
            delete_log(self.path)

    @contextmanager
    def _close_log(self) -> Iterator[None]:
        """Flush and close the log. The recovery process stays alive until the block ends."""
        with self._recovery_process:
            try:
                self._pending_ticks.put(None)
                self._writer_thread.join()
                yield
            finally:
                kill_child(self._recovery_process)

    def _write_ticks(self) -> None:
        try:
            with self._log:
                for tick in iter(self._pending_ticks.get, None):
                    self._log.append(tick)
        except Exception as error:
            self._write_error = error

    def _raise_write_error(self) -> None:
        if isinstance(self._write_error, OSError):
            raise AcotError(f"{self.path}: cannot be written ({self._write_error.strerror}).")
        if self._write_error:
            raise self._write_error


def save_ticks(
    path: Path,
    embodiment: Embodiment,
    ticks: list[Tick],
    *,
    success: bool | None,
    with_plans: bool,
    provenance: Mapping[str, Any] | None = None,
) -> None:
    """Write `ticks` as an episode. Its actions are the commands after the guards."""
    observations = [tick.observation for tick in ticks]
    episode = Episode(
        path.name,
        np.array([observation.state for observation in observations], np.float32),
        np.array([tick.command for tick in ticks], np.float32),
        [observation.instruction for observation in observations],
    )
    images = {
        camera: [observation.images[camera] for observation in observations] for camera in embodiment.cameras
    }
    plans = {frame - tick.plan_age: tick.plan for frame, tick in enumerate(ticks) if tick.plan}
    write_episode(
        path,
        embodiment,
        episode,
        images,
        success=success,
        plans=plans if with_plans else None,
        provenance=provenance,
    )
