"""Output directories that are either written completely or left unchanged."""

import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from acot.errors import AcotError
from acot.utils.filesystem import LOCK_FILE, TEMPORARY_PREFIX, lock_directory, remove_temporary_directories
from acot.utils.hub import format_uri, is_remote
from acot.utils.signals import handle_signals


def validate_output_directory(directory: Path) -> None:
    """Raise unless `directory` is local, and new or empty. Hidden entries are ignored, and never replaced."""
    if is_remote(directory):
        raise AcotError(
            f"{format_uri(directory)}: the output must be a local directory. Upload it afterwards."
        )
    if directory.exists() and (not directory.is_dir() or any(directory.glob("[!.]*"))):
        cause = "the directory is not empty" if directory.is_dir() else "this is a file"
        raise AcotError(f"{directory}: {cause}, and nothing is overwritten. Choose a new or empty directory.")


@contextmanager
def write_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, whose entries move to `directory` if the block succeeds.

    `directory` itself is not replaced, because it may be a mount point or the working directory.
    """
    with lock_output_directory(directory):
        validate_output_directory(directory)
        remove_temporary_directories(directory)
        with tempfile.TemporaryDirectory(
            prefix=TEMPORARY_PREFIX, dir=directory, ignore_cleanup_errors=True
        ) as name:
            temporary_directory = Path(name)
            yield temporary_directory
            with handle_signals(signal.SIG_IGN, signal.SIGINT, signal.SIGTERM):
                for entry in list(temporary_directory.iterdir()):
                    entry.rename(directory / entry.name)


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Lock `directory`, and treat SIGTERM as Ctrl-C. Directories created here are removed if left empty."""
    with ExitStack() as stack:
        stack.enter_context(handle_signals(signal.default_int_handler, signal.SIGTERM))
        for path in reversed([directory, *directory.parents]):
            if not path.exists():
                stack.callback(_remove_if_empty, path)
        stack.enter_context(_lock_and_clean_up(directory))
        yield


@contextmanager
def _lock_and_clean_up(directory: Path) -> Iterator[None]:
    """Like `lock_directory`, but delete the lock file after releasing it."""
    with ExitStack() as cleanup, lock_directory(directory, "writing"):
        cleanup.callback((directory / LOCK_FILE).unlink, missing_ok=True)
        yield


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
