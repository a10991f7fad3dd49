"""A simulated 7-joint arm and a camera. For a real arm, call its SDK in the driver's methods."""

import time

import numpy as np

from acot.robots.base import Driver, Profile

TIME_CONSTANT_SECONDS = 0.05


class Arm7Driver(Driver):
    def __init__(self, clock):  # Connecting must not move the arm.
        self.clock, self.update_time, self.is_enabled = clock, clock.get_time(), False
        self.pose, self.target = np.zeros(8), np.zeros(8)

    def read_pose(self):
        previous_time, self.update_time = self.update_time, self.clock.get_time()
        if self.is_enabled:
            decay = np.exp((previous_time - self.update_time) / TIME_CONSTANT_SECONDS)
            self.pose = self.target + decay * (self.pose - self.target)
        return self.pose

    def enable(self):
        self.target, self.is_enabled = self.pose, True

    def send_targets(self, joints, gripper_target):  # None keeps the gripper's target.
        self.target = np.append(joints, self.target[-1] if gripper_target is None else gripper_target)

    def release(self):
        self.is_enabled = False


class Arm7Profile(Profile):
    joints = (*(f"joint_{index}" for index in range(1, 8)), "gripper")

    def get_policy_units(self):
        return "rad", "fraction"

    def get_travel(self):
        return np.array([-2.0] * 7 + [0]), np.array([2.0] * 7 + [1])

    def open_driver(self, arm, clock, with_leader):
        return Arm7Driver(clock)


def open_noise_camera(description, config):
    rng = np.random.default_rng(config.device)

    def read_frame():
        time.sleep(1 / config.fps)  # A real camera blocks until its next image.
        return rng.integers(256, size=(config.height, config.width, 3), dtype=np.uint8)

    return read_frame, lambda: None  # The second function closes the device.
