"""One Piper's CAN bus. AgileX's SDK is used only to encode and decode frames.

The SDK keeps one timestamp for three joint frames, returns stale values after the link fails, only logs a
failed send, and leaks its threads. So its threads are not started, and frames are timestamped here.
"""

import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock, Timeout

from acot.control.clock import Clock
from acot.control.guards import UnsafeMotionError
from acot.errors import RobotError, import_extra
from acot.utils.filesystem import get_cache_directory

STATUS_ID, JOINT_IDS, GRIPPER_ID, MOTOR_IDS = 0x2A1, (0x2A5, 0x2A6, 0x2A7), 0x2A8, tuple(range(0x261, 0x267))
FEEDBACK_IDS = (STATUS_ID, *JOINT_IDS, GRIPPER_ID, *MOTOR_IDS)
JOINT_TARGET_IDS, GRIPPER_TARGET_ID = (0x155, 0x156, 0x157), 0x159
COMMAND_IDS = (0x151, *JOINT_TARGET_IDS, GRIPPER_TARGET_ID)
JOINT_LIMITS_ID, GRIPPER_PARAMETERS_ID = REPLY_IDS = (0x473, 0x47E)
POLL_SECONDS, QUERY_ATTEMPTS = 0.01, 30


class PiperBus:
    def __init__(self, port: str, interface: str, clock: Clock, *, listen_only: bool) -> None:
        self._port_name, self._clock, self._listen_only = port, clock, listen_only
        self._can = import_extra("can", "piper", "The Piper")
        sdk = import_extra("piper_sdk", "piper", "The Piper")
        self._link_up_command = f"sudo ip link set {port} up type can bitrate 1000000"
        self.sdk = sdk.C_PiperInterface_V2(port, judge_flag=False, can_auto_init=False)
        self.sdk.logger.logger.disabled = True  # Its errors are raised here instead.
        self.sdk.DisableFilterAbnormalData()  # The filter would return a stale value as current.
        with suppress(ConnectionError), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            self.sdk.CreateCanBus(port, bustype=interface)
        self._can_port = self.sdk.GetCanBus()
        if self._can_port is None or self._can_port.recv_bus is None:
            raise RobotError(
                f"{port}: there is no such CAN link. Plug the adapter in, and run: {self._link_up_command}\n"
                "If the link has another name, set port in the profile."
            )
        if self._can_port.send_bus is not self._can_port.recv_bus:
            # A socket does not receive its own frames, so every received command has another sender.
            self._can_port.send_bus.shutdown()
            self._can_port.send_bus = self._can_port.recv_bus
        self._can_port.SendCanMessage = self._wrap_send(self._can_port.SendCanMessage)
        cache_path = get_cache_directory() / "ports" / quote(port, safe="")
        self._port_lock = FileLock(f"{cache_path}.lock")
        self.leader_marker = Path(f"{cache_path}.leader")  # Exists while the arm may be in high-follow mode.
        self._replies: dict[int, bytes] = {}
        self._frames: dict[int, Any] = {}
        self._frame_times: dict[int, float] = {}
        self._last_drain_time, self._is_link_down = clock.get_time(), False
        self._lock, self._stop_event = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._poll_frames, daemon=True)
        self._thread.start()

    def refresh_feedback(self, max_age_seconds: float, timeout_seconds: float) -> None:
        """Pass the latest frames to the SDK, waiting up to `timeout_seconds` for those that are stale."""
        # Attempts are counted instead of timed, so that a pause of this process does not cause a timeout.
        for remaining_attempts in reversed(range(round(timeout_seconds / POLL_SECONDS) + 1)):
            self._receive_frames()
            now = self._clock.get_time()
            stale_ids = [
                frame_id
                for frame_id in FEEDBACK_IDS
                if now - self._frame_times.get(frame_id, -float("inf")) > max_age_seconds
            ]
            if not stale_ids:
                break
            if not remaining_attempts:
                raise UnsafeMotionError(
                    f"{self._port_name}: {self._describe_missing_feedback(stale_ids, max_age_seconds)}"
                )
            self._clock.sleep(POLL_SECONDS)
        self.decode_frames()

    def decode_frames(self) -> None:
        """Pass the latest frames to the SDK, whatever their age."""
        self._receive_frames()
        with self._lock:
            frames = list(self._frames.values())
        for frame in frames:
            self.sdk.ParseCANFrame(frame)

    def query_parameter(self, send: Callable[[], object], reply_id: int, prefix: bytes = b"") -> bytes | None:
        """The payload of the reply to `send` that starts with `prefix`, or None after a timeout.

        The SDK decodes every joint's reply into one shared object, so the caller decodes the payload.
        """
        for _ in range(QUERY_ATTEMPTS):
            send()
            self._clock.sleep(POLL_SECONDS)
            self._receive_frames()
            if (payload := self._replies.pop(reply_id, b"")) and payload.startswith(prefix):
                return payload
        return None

    def lock_port(self) -> None:
        """The SDK disables loopback, so the frames of another local process cannot be detected on the bus."""
        try:
            self._port_lock.acquire(blocking=False)
        except Timeout:
            raise RobotError(
                f"{self._port_name}: another acot process controls this arm. Stop it first."
            ) from None

    def get_received_mask(self, frame_ids: Iterable[int]) -> list[bool]:
        return [frame_id in self._frame_times for frame_id in frame_ids]

    def close(self) -> None:
        self._stop_event.set()
        self._thread.join()
        self._can_port.Close()
        self._port_lock.release(force=True)

    def _describe_missing_feedback(self, stale_ids: list[int], max_age_seconds: float) -> str:
        if self._is_link_down:
            return f"the CAN link is down. Check the adapter, and run: {self._link_up_command}"
        if any(frame_id in self._frame_times for frame_id in stale_ids):
            return f"the arm has sent no feedback for {max_age_seconds} s. Check its power and CAN cable."
        if stale_ids == [GRIPPER_ID]:
            return "the arm sends feedback, but its gripper does not. Check the gripper's cable."
        if any(self.get_received_mask(COMMAND_IDS)):
            return "only a leader arm is detected. Connect the follower, or configure this arm as a follower."
        return "no arm responds. Switch it on, and check the CAN cable and that the bitrate is 1000000."

    def _poll_frames(self) -> None:
        while not self._stop_event.wait(POLL_SECONDS):
            self._receive_frames()

    def _receive_frames(self) -> None:
        """A frame gets the time of the previous drain, so a backlog is never mistaken for fresh feedback."""
        with self._lock:
            drain_start_time = self._clock.get_time()
            try:
                while (frame := self._can_port.recv_bus.recv(0)) is not None:
                    is_valid = len(frame.data) == 8 and not (frame.is_error_frame or frame.is_extended_id)
                    if is_valid and frame.arbitration_id in (*FEEDBACK_IDS, *COMMAND_IDS):
                        self._frames[frame.arbitration_id] = frame
                        self._frame_times[frame.arbitration_id] = self._last_drain_time
                        self._is_link_down = False
                    elif is_valid and frame.arbitration_id in REPLY_IDS:
                        self._replies[frame.arbitration_id] = bytes(frame.data)
            except self._can.CanError:
                self._is_link_down = True
            self._last_drain_time = drain_start_time

    def _wrap_send(self, send: Callable[..., Any]) -> Callable[..., Any]:
        def send_or_raise(*arguments: Any) -> Any:
            if self._listen_only:
                raise UnsafeMotionError(
                    f"{self._port_name}: the leader commands this arm, so nothing was sent."
                )
            if (status := send(*arguments)) != self._can_port.CAN_STATUS.SEND_MESSAGE_SUCCESS:
                raise UnsafeMotionError(
                    f"{self._port_name}: a command could not be sent. Check the CAN cable, "
                    f"and run: sudo ip link set {self._port_name} down; {self._link_up_command}"
                )
            return status

        return send_or_raise
