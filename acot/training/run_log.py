"""The run directory's log, and its record of each launch."""

import json
import logging
import re
import shlex
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from acot import __version__
from acot.errors import AcotError
from acot.training.run_directory import LAUNCHES_FILE, LOG_FILE

REDACTED = "REDACTED"
SECRET_NAME = r"(?:token|secret|password|(?<![a-z])key|apikey)"
SECRET_PATTERN = re.compile(
    "|".join(  # In each alternative, the secret follows the group.
        (
            r"(\w:/+)[^/\s]+(?=@)",  # A URL's credentials, also after Path dropped a slash
            r"(\w:/[^\s?]*\?)[^\s'\"]+",  # A URL's query
            rf"""({SECRET_NAME}['"]?\s*(?:=|(?<=['"]):)\s*)(?:"[^"]*"|'[^']*'|[^\s'",}}]+)""",
            r"(\bhf_)[a-z0-9]{30,}",
        )
    ),
    re.IGNORECASE,
)


def remove_secrets(text: str) -> str:
    return SECRET_PATTERN.sub(lambda match: match[match.lastindex or 0] + REDACTED, text)


def remove_command_secrets(arguments: Sequence[str]) -> list[str]:
    """A script that calls `acot.train` may have options such as --token VALUE."""
    return [
        REDACTED if re.fullmatch(rf"--[\w-]*{SECRET_NAME}", previous) else remove_secrets(argument)
        for previous, argument in zip(["", *arguments], arguments, strict=False)
    ]


class RunLog:
    """Buffers its lines until `start`, so that other ranks and rejected runs write nothing."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._pending_lines: list[str] = []
        self._launch: dict[str, Any] = {
            "time": _format_current_time(),
            "version": __version__,
            "command": remove_command_secrets(sys.argv),
            "working_directory": str(Path.cwd()),
        }
        self.write(f"acot {__version__} in {Path.cwd()}: {shlex.join(self._launch['command'])}")

    def start(self, run_directory: Path, step: int) -> None:
        """The caller must hold the directory's lock."""
        with (run_directory / LAUNCHES_FILE).open("a", encoding="utf-8") as file:
            file.write(json.dumps(self._launch | {"step": step}) + "\n")
        self._path = run_directory / LOG_FILE
        self._flush_lines()

    def write(self, text: str, level: str = "INFO") -> None:
        prefix = f"{_format_current_time()} {level}"
        self._pending_lines += [f"{prefix} {line}\n" for line in remove_secrets(text).splitlines()]
        self._flush_lines()

    def _flush_lines(self) -> None:
        if self._path:  # A failed write must neither end the run nor hide the error that ended it.
            with suppress(OSError), self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(self._pending_lines)
                self._pending_lines.clear()


class _CopyingHandler(logging.Handler):
    """Copies records to a `RunLog`, and delivers them as `logger` did before its level was lowered."""

    def __init__(self, run_log: RunLog, logger: logging.Logger) -> None:
        super().__init__()
        self._run_log = run_log
        self._original = original = logging.Logger(logger.name, logger.getEffectiveLevel())
        original.parent, original.propagate = logger.parent, logger.propagate
        original.handlers = logger.handlers

    def emit(self, record: logging.LogRecord) -> None:
        self._run_log.write(record.getMessage(), record.levelname)
        if not logging.INFO <= record.levelno < self._original.level:
            self._original.handle(record)


@contextmanager
def capture_run_log() -> Iterator[RunLog]:
    """Yield a log that receives acot's messages, warnings, and the exception that ends the block."""
    run_log, logger, show_warning = RunLog(), logging.getLogger("acot"), warnings.showwarning
    handlers, propagate, level = logger.handlers, logger.propagate, logger.level

    def copy_warning(message: Warning | str, *arguments: Any, **keywords: Any) -> None:
        run_log.write(str(message), "WARNING")
        show_warning(message, *arguments, **keywords)

    logger.handlers, logger.propagate = [_CopyingHandler(run_log, logger)], False
    logger.setLevel(min(logging.INFO, logger.getEffectiveLevel()))
    warnings.showwarning = copy_warning
    try:
        yield run_log
    except BaseException as error:
        is_expected = isinstance(error, AcotError | OSError | KeyboardInterrupt)
        run_log.write((str(error) or "Interrupted.") if is_expected else traceback.format_exc(), "ERROR")
        raise
    finally:
        warnings.showwarning = show_warning
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)


def _format_current_time() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")
