"""A LeRobot plugin as third parties write them: a vendor SDK, radians, and a built-in camera."""

import logging
import time
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
from lerobot.cameras import Camera, CameraConfig, make_cameras_from_configs
from lerobot.robots import Robot, RobotConfig
from lerobot.teleoperators import Teleoperator, TeleoperatorConfig

# The hardware, which outlives a connection. The tests set and inspect it.
HARDWARE = SimpleNamespace()


def render_image(color):
    return np.random.default_rng(time.monotonic_ns()).integers(0, 20, (24, 32, 3), np.uint8) + np.uint8(color)


@RobotConfig.register_subclass("acme_arm")
@dataclass
class AcmeArmConfig(RobotConfig):
    has_wrist_camera: bool = False
    cameras: dict[str, CameraConfig] = field(default_factory=dict)


class AcmeArm(Robot):
    config_class, name, is_calibrated, is_connected = AcmeArmConfig, "acme_arm", True, False

    def __init__(self, config):
        super().__init__(config)
        self.config, self.cameras = config, make_cameras_from_configs(config.cameras)

    @property
    def action_features(self):
        return dict.fromkeys(HARDWARE.positions, float)

    @property
    def observation_features(self):
        return self.action_features | ({"wrist": (24, 32, 3)} if self.config.has_wrist_camera else {})

    def connect(self, calibrate=True):
        print("Connecting")
        logging.info("Connecting")
        HARDWARE.calls.append("connect")
        self.is_connected = True
        self.configure()

    def calibrate(self):
        input("Move every joint to its zero, and press Enter.")

    def configure(self):
        HARDWARE.calls.append("configure")
        HARDWARE.is_powered = True

    def get_observation(self):
        if HARDWARE.error:
            raise HARDWARE.error
        return HARDWARE.positions | {"wrist": render_image([200, 0, 0])}

    def send_action(self, action):
        HARDWARE.positions = {name: action[name] for name in HARDWARE.positions}
        HARDWARE.actions.append(action)
        return action

    def disconnect(self):
        HARDWARE.calls.append("disconnect")
        HARDWARE.is_powered = self.is_connected = False


@TeleoperatorConfig.register_subclass("acme_leader")
@dataclass
class AcmeLeaderConfig(TeleoperatorConfig):
    pass


class AcmeLeader(Teleoperator):
    config_class, name, is_calibrated, is_connected = AcmeLeaderConfig, "acme_leader", True, False
    feedback_features = property(lambda self: {})
    action_features = property(lambda self: dict.fromkeys(HARDWARE.leader_positions, float))
    connect = calibrate = configure = send_feedback = disconnect = lambda self, *_, **__: None

    def get_action(self):
        return HARDWARE.leader_positions


@CameraConfig.register_subclass("acme_camera")
@dataclass
class AcmeCameraConfig(CameraConfig):
    pass


class AcmeCamera(Camera):
    is_connected = False
    find_cameras = connect = read = disconnect = lambda self, *_, **__: None

    def async_read(self, timeout_ms=200):
        time.sleep(0.01)
        if HARDWARE.is_camera_unplugged:
            raise TimeoutError
        return render_image([0, 0, 200])
