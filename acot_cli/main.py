"""Registers the commands, and reports user errors without a traceback."""

import logging
import sys
import warnings
from typing import Annotated

import typer

from acot_cli import (
    ablate,
    bench,
    bench_training,
    compare,
    convert,
    demo,
    evaluate,
    export,
    import_checkpoint,
    info,
    init,
    inspect,
    merge,
    plugins,
    prepare,
    record,
    robot,
    run,
    serve,
    train,
    view,
    viz_ref,
)
from acot_cli.output import (
    INTERRUPTED_EXIT_CODE,
    INTERRUPTED_MESSAGE,
    has_printed_result,
    log_to_stderr,
    print_result,
)
from acot_cli.parsing import install_strict_parsing

logger = logging.getLogger(__name__)
app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
data_app = typer.Typer(no_args_is_help=True, help="Inspect, view, record, convert and prepare datasets.")
app.command("demo")(demo.demo)
app.command("init")(init.init)
app.add_typer(data_app, name="data")
data_app.command("inspect")(inspect.inspect)
data_app.command("view")(view.view_dataset)
data_app.command("record")(record.record)
data_app.command("convert")(convert.convert)
data_app.command("prepare")(prepare.prepare)
app.command("train")(train.train)
app.command("eval")(evaluate.evaluate)
app.command("eval-merge")(merge.merge)
app.command("info")(info.show_info)
app.command("compare")(compare.compare)
app.command("ablate")(ablate.ablate)
app.command("viz-ref")(viz_ref.viz_ref)
app.command("run")(run.run)
app.add_typer(robot.app, name="robot")
app.command("serve")(serve.serve)
app.command("import")(import_checkpoint.import_checkpoint)
app.command("export")(export.export)
app.add_typer(bench.app, name="bench")
bench.app.command("train")(bench_training.train)
bench.app.command("data")(bench_training.data)
app.command("plugins")(plugins.list_plugins)
app.command("check-plugin")(plugins.check_plugin)
install_strict_parsing(app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from acot import __version__  # Deferred, since importing acot imports NumPy.

        typer.echo(f"acot {__version__}")
        raise typer.Exit


@app.callback()
def _add_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--plugin",
            metavar="MODULE:ATTRIBUTE",
            help="Use a backbone or dataset format that is not installed. May be repeated.",
        ),
    ] = None,
) -> None:
    """Train, evaluate and deploy ACoT-VLA robot-arm policies."""
    for target in targets or ():
        from acot.registry import add_plugin  # Deferred, since importing acot imports NumPy.

        add_plugin(target)


def main() -> None:
    has_printed_result.set(False)
    with warnings.catch_warnings(), log_to_stderr():
        warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)
        try:
            app(prog_name="acot")
        except SystemExit as error:
            if error.code:
                _print_json_error(_describe_exit(error))
            raise
        except Exception as error:
            message = _describe_error(error)
            _print_json_error(message or f"{type(error).__name__}: {error}")
            if message is None:
                raise
            logger.error("%s", message)
            sys.exit(1)


def _print_json_error(message: str) -> None:
    if "--json" in sys.argv and not has_printed_result.get():
        print_result({"error": message}, message, as_json=True)


def _describe_exit(error: SystemExit) -> str:
    """typer prints a usage error itself, and exits while it handles that exception."""
    if format_message := getattr(error.__context__, "format_message", None):
        return str(format_message())
    if error.code == INTERRUPTED_EXIT_CODE:
        return INTERRUPTED_MESSAGE
    return error.code if isinstance(error.code, str) else f"Stopped with exit code {error.code}."


def _describe_error(error: Exception) -> str | None:
    """None for a bug in acot, which keeps its traceback."""
    from acot.errors import AcotError  # Deferred, since importing acot imports NumPy.
    from acot.registry import describe_exception, locate_plugin_error

    if isinstance(error, AcotError) or locate_plugin_error(error):
        return describe_exception(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else str(error)
    return None
