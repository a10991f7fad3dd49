import numpy as np

from acot.envs.piper import HOME
from acot.kinematics import piper as kinematics
from tests.robots.fakes import FakePiper
from tests.robots.test_run import PIPER_SETTINGS, run_with_server  # noqa: F401


def test_run_keeps_piper_above_table_by_default(create_piper_profile, run_with_server):  # noqa: F811
    fake, heights = FakePiper(), []
    fake.sim.model.geom("table").contype = fake.sim.model.geom("table").conaffinity = 0
    profile = create_piper_profile(fake, settings=PIPER_SETTINGS)
    profile.file.write_text(f"{profile.file.read_text()}home = {[*np.degrees(HOME[:6]).tolist(), 70]}")
    target = np.append(kinematics.solve_ik(np.array([0.3, 0, -0.1]), 0.3), 0.07)

    def plan_below_table(request):
        heights.append(kinematics.compute_tool_position(fake.sim.state())[2])
        return {"actions": np.linspace(request["observation/state"], target, 10)}

    result = run_with_server("agilex", plan_below_table, "--json").json()
    assert result["guard_events"]["workspace"] > 0
    assert 0.015 < min(heights) < 0.04  # The fingertips are 0.015 m beyond the tool center point.
