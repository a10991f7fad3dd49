"""With --json, every failure prints one object that has `error`."""

import json

import pytest
import typer

from acot_cli.main import app, main


def iter_commands(command, path=()):
    if not hasattr(command, "commands"):
        yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from iter_commands(child, (*path, name))


def test_usage_error_is_json_on_every_command(cli):
    for path, command in iter_commands(typer.main.get_command(app)):
        assert any("--json" in parameter.opts for parameter in command.params), path
        result = cli(*path, "--json", "--unknown")
        assert (result.code, "--unknown" in result.json()["error"]) == (2, True), path


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["trian"], 2, "trian"),
        (["train"], 2, "CONFIG"),
        (["eval", "run", "--seed", "1", "--seed", "2"], 2, "2 times"),
        (["train", "absent.toml"], 1, "no such config file"),
    ],
)
def test_invalid_input_is_json(cli, arguments, code, message):
    result = cli(*arguments, "--json")
    assert result.code == code
    assert message in result.json()["error"]
    assert message in result.err


def test_interrupt_and_bug_are_json(cli, monkeypatch, capfd):
    def raise_next_error(*_, **__):
        raise errors.pop()

    errors = [KeyError("bug"), KeyboardInterrupt()]
    monkeypatch.setattr("acot.train", raise_next_error)
    result = cli("train", "tiny", "--json")
    assert (result.code, result.json()) == (130, {"error": "Interrupted by a signal."})
    with pytest.raises(KeyError):
        main()
    assert json.loads(capfd.readouterr().out) == {"error": "KeyError: 'bug'"}
