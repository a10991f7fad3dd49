"""Downloads from and uploads to the Hugging Face Hub, by URIs of the form hf://owner/name."""

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from acot.errors import AcotError

# Path("hf://a/b") becomes hf:/a/b, or hf:\a\b on Windows.
_URI_PATTERN = re.compile(r"hf:/+(?:datasets/)?([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.*))?")
MAX_TIMEOUT_SECONDS = 24 * 3600  # poll() overflows above 2**31 milliseconds.
_HINTS = {
    "download": "Check the URI, the connection and the HF_ variables, and run the command again. "
    "For a private or gated repository, run `hf auth login`.",
    "upload to": "Check the URI and the connection, and run `hf auth login` with a token with write access.",
}


def is_hub_uri(uri: str | Path) -> bool:
    return Path(uri).parts[:1] == ("hf:",)


def is_remote(uri: str | Path) -> bool:
    return Path(uri).parts[:1] in (("hf:",), ("gs:",))


def format_uri(uri: str | Path) -> str:
    """Restore the second slash after the scheme, which Path drops. A local path is unchanged."""
    return Path(uri).as_posix().replace(":/", "://", 1) if is_remote(uri) else str(uri)


def download_snapshot(
    uri: str | Path, repo_type: Literal["model", "dataset"], files: list[str] | None = None
) -> Path:
    """Return a local copy of hf://owner/name[@revision][/path]. Only changed files are downloaded again."""
    match = _URI_PATTERN.fullmatch(format_uri(uri))
    if not match or ".." in Path(uri).parts:
        raise AcotError(
            f"{format_uri(uri)}: expected hf://owner/name, optionally followed by @revision and /path."
        )
    repository, revision, subpath = match.groups("")
    escaped_subpath = glob.escape(subpath)
    patterns = [Path(escaped_subpath, file).as_posix() for file in files or ["*"]]
    if subpath:  # `subpath` may name a single file.
        patterns.append(escaped_subpath)
    with _translate_errors(format_uri(uri), "download"):
        from huggingface_hub import constants, snapshot_download  # A malformed HF_ variable raises here.

        for variable in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
            setattr(constants, variable, min(getattr(constants, variable), MAX_TIMEOUT_SECONDS))
        directory = snapshot_download(
            repository, repo_type=repo_type, revision=revision or None, allow_patterns=patterns
        )
    return Path(directory, subpath)


def validate_new_repository(uri: str) -> str:
    """Check the URI, the login and that the repository does not exist. Return owner/name."""
    from huggingface_hub import HfApi

    match = _URI_PATTERN.fullmatch(uri)
    if not match or uri != f"hf://{match[1]}":
        raise AcotError(f"{uri}: expected hf://owner/name for the new repository.")
    with _translate_errors(uri, "upload to"):
        HfApi().whoami()
        if HfApi().repo_exists(match[1]):
            raise AcotError(f"{uri}: the repository exists, and nothing is overwritten. Choose a new name.")
    return match[1]


def publish_repository(uri: str, files: Sequence[Path], *, private: bool) -> None:
    """Create the model repository hf://owner/name with `files` in one commit. Delete it on failure."""
    from huggingface_hub import CommitOperationAdd, HfApi

    repository, api = validate_new_repository(uri), HfApi()
    with _translate_errors(uri, "upload to"):
        additions = [CommitOperationAdd(file.name, file) for file in files]
        api.create_repo(repository, private=private)  # Fails if it was created since the check.
        try:
            api.create_commit(repository, additions, commit_message="Add the policy")
        except BaseException:
            with suppress(Exception):
                api.delete_repo(repository)
            raise


@contextmanager
def _translate_errors(uri: str, operation: Literal["download", "upload to"]) -> Iterator[None]:
    try:
        yield
    except AcotError:
        raise
    except Exception as error:  # Network errors have no common base class across the client's releases.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise AcotError(f"{uri}: cannot {operation} it: {cause:.300}\n{_HINTS[operation]}") from None
