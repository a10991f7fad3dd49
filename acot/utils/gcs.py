"""Anonymous downloads of gs://bucket/path through Google Cloud Storage's JSON API.

Each URI has a cache directory with its last listing, its complete files and its partial files.
"""

import base64
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote, urlencode
from urllib.request import Request, urlopen

from filelock import FileLock
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from acot.errors import AcotError
from acot.types import ProgressCallback, ignore_progress
from acot.utils.filesystem import get_cache_directory, write_text
from acot.utils.hub import format_uri

PUBLIC_ENDPOINT = "https://storage.googleapis.com"
TIMEOUT_SECONDS = 30
MAX_STALLED_ATTEMPTS = 3  # Consecutive requests that receive no bytes
BLOCK_BYTES = 2**20
_URI_PATTERN = re.compile(r"gs://(\w[\w.-]*)/(.+)")


class _Blob(BaseModel):
    name: str
    size: int
    generation: str = ""
    md5: str = Field("", alias="md5Hash")  # Empty for a composite object


class _Page(BaseModel):
    items: list[_Blob] = []
    next_token: str = Field("", alias="nextPageToken")


_Listing = dict[str, _Blob]  # By path relative to the URI
_LISTING_ADAPTER = TypeAdapter(_Listing)
_REQUEST_ERRORS = (OSError, HTTPException, ValueError)  # ValueError is a malformed URL or listing.


def download_directory(
    uri: str | Path, patterns: Sequence[str], progress: ProgressCallback = ignore_progress
) -> Path:
    """Return a local copy of the files that match `patterns`. Only changed files are downloaded again."""
    mirror = _Mirror(uri)
    return mirror.sync_files(mirror.list_directory, patterns, progress)


def download_file(uri: str | Path, progress: ProgressCallback = ignore_progress) -> Path:
    """Return a local copy of one file. This needs no permission to list the bucket."""
    mirror = _Mirror(uri)
    return mirror.sync_files(mirror.list_file, ["*"], progress) / Path(uri).name


class _Mirror:
    """The cached copy of one URI."""

    def __init__(self, uri: str | Path) -> None:
        self.uri = format_uri(uri)
        if not (match := _URI_PATTERN.fullmatch(self.uri)) or ".." in Path(uri).parts:
            raise AcotError(f"{self.uri}: expected gs://bucket/path.")
        bucket, self.path = match.groups()
        host = os.environ.get("STORAGE_EMULATOR_HOST") or PUBLIC_ENDPOINT
        endpoint = host if "://" in host else f"http://{host}"
        self.url = f"{endpoint.removesuffix('/')}/storage/v1/b/{bucket}/o"
        self.directory = get_cache_directory() / "gs" / bucket / quote(self.path, safe="")
        self.complete_directory = self.directory / "files"
        self.partial_directory = self.directory / "partial"

    def list_file(self) -> _Listing:
        blob = _Blob.model_validate_json(_fetch_bytes(f"{self.url}/{quote(self.path, safe='')}"))
        return {Path(self.path).name: blob}

    def list_directory(self) -> _Listing:
        listing: _Listing = {}
        query = {"prefix": f"{self.path}/"}
        while True:
            page = _Page.model_validate_json(_fetch_bytes(f"{self.url}?{urlencode(query)}"))
            listing |= {blob.name.removeprefix(query["prefix"]): blob for blob in page.items}
            if not page.next_token:
                break
            query["pageToken"] = page.next_token
        if not listing:
            raise AcotError(f"{self.uri}: the bucket has no such directory. Check the URI.")
        return {path: blob for path, blob in listing.items() if _is_regular_file(path, blob)}

    def sync_files(
        self, fetch_listing: Callable[[], _Listing], patterns: Sequence[str], progress: ProgressCallback
    ) -> Path:
        self.directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self.directory / "lock"):  # The first rank downloads, and the others reuse its files.
            missing = {
                path: blob
                for path, blob in self._refresh_listing(fetch_listing).items()
                if any(fnmatchcase(path, pattern) for pattern in patterns)
                and _get_file_size(self.complete_directory / path) != blob.size
            }
            completed_bytes, total_mb = 0, sum(blob.size for blob in missing.values()) // 10**6
            for path, blob in missing.items():
                for byte_count in self._download_blob(path, blob):
                    if total_mb:
                        progress(
                            "Downloading",
                            (completed_bytes + byte_count) // 10**6,
                            total_mb,
                            f"MB of {self.uri}",
                        )
                completed_bytes += blob.size
        self.complete_directory.mkdir(exist_ok=True)
        return self.complete_directory

    def _refresh_listing(self, fetch_listing: Callable[[], _Listing]) -> _Listing:
        """Return the remote listing and delete outdated files. Fall back to the cached listing if offline."""
        file, cached = self.directory / "listing.json", {}
        with suppress(FileNotFoundError, ValidationError):
            cached = _LISTING_ADAPTER.validate_json(file.read_bytes())
        try:
            remote = fetch_listing()
        except _REQUEST_ERRORS as error:
            if cached:
                return cached
            raise self._translate_error(error) from None
        for path, blob in cached.items():
            if remote.get(path) != blob:
                (self.complete_directory / path).unlink(missing_ok=True)
                (self.partial_directory / path).unlink(missing_ok=True)
        write_text(file, _LISTING_ADAPTER.dump_json(remote, by_alias=True).decode())
        return remote

    def _download_blob(self, path: str, blob: _Blob) -> Iterator[int]:
        """Start or resume a download, and yield the size of the partial file as it grows."""
        partial_file, complete_file = self.partial_directory / path, self.complete_directory / path
        for file in (partial_file, complete_file):
            file.parent.mkdir(parents=True, exist_ok=True)
        partial_file.touch()
        stalled_count = 0
        while (offset := _get_file_size(partial_file)) < blob.size:
            failure: Exception = ConnectionError("the connection was closed")
            try:
                yield from self._download_range(partial_file, blob)
            except _REQUEST_ERRORS as error:
                failure = error
            stalled_count = 0 if _get_file_size(partial_file) > offset else stalled_count + 1
            if stalled_count == MAX_STALLED_ATTEMPTS:
                raise self._translate_error(failure)
        if _get_file_size(partial_file) != blob.size or (blob.md5 and _compute_md5(partial_file) != blob.md5):
            partial_file.unlink()
            raise AcotError(
                f"{self.uri}: {path} has the wrong size or checksum, and was deleted. Run the command again."
            )
        partial_file.replace(complete_file)

    def _download_range(self, partial_file: Path, blob: _Blob) -> Iterator[int]:
        query = {"alt": "media"} | ({"generation": blob.generation} if blob.generation else {})
        url = f"{self.url}/{quote(blob.name, safe='')}?{urlencode(query)}"
        request = Request(url, headers={"Range": f"bytes={_get_file_size(partial_file)}-"})
        # A server that ignores the Range header responds with 200 and the whole file.
        with (
            urlopen(request, timeout=TIMEOUT_SECONDS) as response,
            partial_file.open("ab" if response.status == 206 else "wb") as file,
        ):
            while file.tell() <= blob.size and (block := response.read(BLOCK_BYTES)):
                file.write(block)
                yield file.tell()

    def _translate_error(self, error: Exception) -> AcotError:
        if isinstance(error, HTTPError) and error.code in (401, 403):
            cause = "it is not public. Copy it with `gcloud storage cp -r`, and use the local path"
        elif isinstance(error, HTTPError) and error.code == 404:
            cause = "it does not exist. Check the URI"
        else:
            is_malformed = isinstance(error, ValidationError)
            reason = "the response is not a listing" if is_malformed else getattr(error, "reason", error)
            cause = (
                f"{reason}. Check the connection and the free space in {get_cache_directory()}. "
                "The next attempt resumes the download"
            )
        return AcotError(f"{self.uri}: cannot download it: {cause}.")


def _fetch_bytes(url: str) -> bytes:
    with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
        return response.read()


def _is_regular_file(path: str, blob: _Blob) -> bool:
    """False for a directory marker, and for a path that would resolve outside the cache."""
    return not (blob.name.endswith("/") or Path(path).anchor or ".." in Path(path).parts)


def _get_file_size(file: Path) -> int:
    """Return -1 if the file does not exist."""
    return file.stat().st_size if file.exists() else -1


def _compute_md5(file: Path) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with file.open("rb") as handle:
        while block := handle.read(BLOCK_BYTES):
            digest.update(block)
    return base64.b64encode(digest.digest()).decode()
