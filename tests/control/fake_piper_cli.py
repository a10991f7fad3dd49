"""`acot` with a fake Piper: python -m tests.control.fake_piper_cli real|simulated ARGUMENTS...

It writes agilex.toml to the working directory, and on exit the arm's final state to arm.json.
"""

import json
import sys
import threading
import time
from concurrent.futures import wait
from pathlib import Path

import numpy as np

from acot.cameras import camera as cameras
from acot.control.clock import RealClock
from acot.control.planner import ProcessPlanner
from acot.envs.pick import PickEnv
from acot.envs.piper import HOME
from acot.envs.protocol import SceneSplit
from acot_cli.main import main
from tests.robots.fakes import DeviceClock, FakePiper

PROFILE = """robot = "agilex"
interface = "virtual"
fps = 10
joint_speed = 172
gripper_speed = 350
[[arms]]
port = "{port}"
home = {home}
[cameras.front]
device = 0
[cameras.wrist]
device = 1
"""


def simulate_in_real_time(fake):
    lock, create_camera = threading.Lock(), fake.create_camera

    def advance_forever():
        while True:
            start_time = time.monotonic()
            time.sleep(0.01)
            with lock:
                fake.advance_time(min(0.1, time.monotonic() - start_time))

    def create_locked_camera(name):
        def read_latest():
            with lock:
                return create_camera(name).read_latest()

        (view := create_camera(name)).read_latest = read_latest
        return view

    fake.create_camera = create_locked_camera
    threading.Thread(target=advance_forever, daemon=True).start()
    return lock


def simulate_in_virtual_time(fake):
    """The clock pauses during planning, so the result does not depend on the CPU load."""
    device_clock, poll = DeviceClock(fake), ProcessPlanner.poll
    RealClock.get_time = lambda self: device_clock.get_time()
    RealClock.sleep = lambda self, seconds: device_clock.sleep(seconds)
    ProcessPlanner.poll = lambda self: wait([self._plan_future]) and poll(self)
    return threading.Lock()


if __name__ == "__main__":
    piper = FakePiper(PickEnv((SceneSplit.EVALUATION, 0, 0), "pick the blue doll"))
    home = [*np.degrees(HOME[:6]).round(1).tolist(), 70]
    Path("agilex.toml").write_text(PROFILE.format(port=piper.port, home=home))
    cameras.open_camera = lambda file, name, *_: piper.create_camera(name)
    simulation_lock = {"real": simulate_in_real_time, "simulated": simulate_in_virtual_time}[sys.argv.pop(1)](
        piper
    )
    try:
        main()
    finally:
        simulation_lock.acquire()
        bus_state = {"ids": sorted(piper.get_received_ids()), "powered": piper.powered}
        lifted = [scene_object.name for scene_object in piper.sim.find_lifted_objects()]
        max_error_degrees = np.abs(piper.target[:6] / 1000 - np.degrees(piper.sim.state()[:6])).max()
        Path("arm.json").write_text(
            json.dumps(bus_state | {"lifted": lifted, "max_error_degrees": float(max_error_degrees)})
        )
        piper.close()
