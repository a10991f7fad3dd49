"""CLI output. Results go to standard output; messages and progress go to standard error."""

import json
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any, NoReturn

import typer

logger = logging.getLogger(__name__)

INTERRUPTED_EXIT_CODE, PREEMPTED_EXIT_CODE = 130, 138  # As a shell reports SIGINT and Linux's SIGUSR1
INTERRUPTED_MESSAGE = "Interrupted by a signal."
LOGGER_NAMES = ("acot", "acot_cli")  # Python warnings are routed to "acot_cli".
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
has_printed_result = ContextVar("has_printed_result", default=False)  # A later error adds no second object.


def is_main_process() -> bool:
    """Under torchrun, only rank 0 prints."""
    return os.environ.get("RANK", "0") == "0" or "LOCAL_RANK" not in os.environ


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Under torchrun, only errors are printed by every rank."""
        if record.levelno >= logging.ERROR or is_main_process():
            prefix = "" if record.levelno <= logging.INFO else f"{record.levelname.capitalize()}: "
            # Looking up sys.stderr at each call keeps the line above a progress bar.
            print(prefix + escape_control_characters(record.getMessage()), file=sys.stderr)


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Print the records of acot's loggers at level INFO and above."""
    handler, loggers = _StderrHandler(), [logging.getLogger(name) for name in LOGGER_NAMES]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False  # Some simulators give the root logger a handler when they are imported.
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
            logger.setLevel(logging.NOTSET)
            logger.propagate = True


def print_result(result: Mapping[str, Any], text: str, as_json: bool) -> None:
    output = (
        json.dumps(result, indent=2, allow_nan=False, default=str)
        if as_json
        else escape_control_characters(text)
    )
    has_printed_result.set(True)
    if is_main_process():
        typer.echo(output)


def exit_with_result(
    result: Mapping[str, Any],
    text: str,
    as_json: bool,
    error: str | None = None,
    is_interrupted: bool = False,
) -> NoReturn:
    """Print the result of a command that may have failed. With a non-zero exit code, its JSON has `error`."""
    message = error or (INTERRUPTED_MESSAGE if is_interrupted else None)
    print_result({**result, "error": message} if message else result, text, as_json)
    raise typer.Exit(1 if error else INTERRUPTED_EXIT_CODE if is_interrupted else 0)


def escape_control_characters(text: str) -> str:
    """Text from a dataset must not inject terminal escape sequences."""
    return "".join(char if char.isprintable() or char.isspace() else ascii(char)[1:-1] for char in text)


@contextmanager
def show_progress() -> Iterator[Callable[[str, int, int, str], None]]:
    """Yield a `ProgressCallback` that draws a bar on a terminal, and otherwise logs lines."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    bars = Progress(
        TextColumn("{task.description}"),
        BarColumn(bar_width=min(30, max(5, console.width - 72))),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        disable=not (console.is_terminal and is_main_process()),
        refresh_per_second=4,
        redirect_stdout=False,
    )
    tasks: dict[str, Any] = {}
    last_log_seconds: dict[str, float] = {}

    def update_progress(stage: str, completed_count: int, total_count: int, status: str) -> None:
        if stage not in tasks:
            bars.start()  # Not earlier, since it redirects stderr, where a download draws its own bars.
            tasks[stage], last_log_seconds[stage] = (
                bars.add_task(stage, total=total_count, completed=completed_count, note=""),
                0,
            )
        task = bars.tasks[tasks[stage]]
        if completed_count < task.completed:  # A repeated stage, such as an evaluation during training
            bars.reset(task.id)
            last_log_seconds[stage] = 0
        for task_id in tasks.values():
            bars.update(task_id, visible=task_id == task.id)
        bars.update(task.id, total=total_count, completed=completed_count, note=status)
        if not console.is_terminal and (
            completed_count == total_count or (task.elapsed or 0) >= last_log_seconds[stage] + 20
        ):
            last_log_seconds[stage] = task.elapsed or 0
            remaining = f"{task.time_remaining:.0f} s left" if task.time_remaining else ""
            logger.info(
                "  ".join(filter(None, [f"{stage} {completed_count}/{total_count}", remaining, status]))
            )

    try:
        yield update_progress
    finally:
        if tasks:
            bars.stop()
