"""No option is silently dropped, and only files that acot wrote are overwritten."""

import pytest
import typer
from PIL import Image

import acot
from acot.utils.filesystem import save_image, validate_replaceable
from acot_cli.main import app
from acot_cli.parsing import StrictCommand


def list_commands(group):
    for command in group.commands.values():
        yield from list_commands(command) if hasattr(command, "commands") else [command]


def test_commands_use_strict_parser():
    assert {type(command) for command in list_commands(typer.main.get_command(app))} == {StrictCommand}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run --robot sim --task a --task b", "--task was passed 2 times"),
        ("robot park --robot=a --robot b", "--robot was passed 2 times"),
        ("init tiny -o a.toml --output b.toml", "--output / -o was passed 2 times"),
        ("eval run --monitor --no-monitor", "--monitor / --no-monitor was passed 2 times"),
    ],
)
def test_parser_rejects_repeated_option(cli, command, message):
    result = cli(*command.split())
    assert result.code == 2
    assert message in result.err


def test_parser_warns_about_replaced_override(cli):
    result = cli("train", "c.toml", "--set", "train.steps=1", "--set", "train.steps=2")
    assert "--set train.steps=2 replaces the earlier train.steps=1" in result.err


def test_parser_accepts_repeated_flag_and_option_like_value(cli):
    assert cli("init", "tiny", "--json", "--json", "-o", "-o").json() == {"config": "-o"}


@pytest.mark.parametrize("options", [{"adapt_to_pi": True}, {"precision": "int8"}, {"flow_steps": 1}])
def test_load_rejects_local_options_for_server(options):
    with pytest.raises(acot.AcotError, match="no effect on a server"):
        acot.load("ws://", **options)


def test_load_warns_about_device_for_server():
    with pytest.warns(match="device 'cpu' has no effect"), pytest.raises(acot.AcotError, match="ws://"):
        acot.load("ws://", device="cpu")


@pytest.mark.parametrize("name", ["image.png", "image.JPG"])
def test_only_generated_images_are_replaceable(tmp_path, name):
    image, path = Image.new("RGB", (8, 8)), tmp_path / name
    save_image(path, image)
    validate_replaceable(path)
    image.save(path)
    with pytest.raises(acot.AcotError, match="not overwritten"):
        validate_replaceable(path)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("viz-ref {run} {episode}", "reference.html"),
        ("viz-ref {run} {episode} -o figure.png", "figure.png"),
        ("data inspect {episode} --sheet sheet.jpg", "sheet.jpg"),
    ],
)
def test_command_replaces_only_generated_output(cli, trained_run, demonstrations, tmp_path, command, name):
    arguments = [
        argument.format(run=trained_run, episode=demonstrations / "episode_00000.h5")
        for argument in command.split()
    ]
    assert cli(*arguments).code == 0
    validate_replaceable(tmp_path / name)
    (tmp_path / name).write_text("foreign")
    assert "not overwritten" in cli(*arguments).err
    assert (tmp_path / name).read_text() == "foreign"
