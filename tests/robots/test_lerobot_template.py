"""What works without LeRobot. tests/ecosystem has the tests against the package."""

import sys

from acot.config.loading import read_toml
from acot.robots.lerobot_profile import LeRobotProfile


def test_lerobot_template_names_missing_extra(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "lerobot.robots", None)
    assert cli("init", "lerobot", "--json").json() == {"config": "lerobot.toml"}
    settings = read_toml(tmp_path / "lerobot.toml")
    assert settings["lerobot"]["type"] == "so101_follower" and set(settings) < set(
        LeRobotProfile.model_fields
    )
    result = cli("robot", "check", "--robot", "lerobot")
    assert result.code == 1 and "Python 3.12" in result.err and 'pip install ".[lerobot]"' in result.err
