"""Find or download a file whose size and checksum are known in advance.

scikit-learn's ``fetch_file`` has no timeout, size limit or progress bar, and fails where the cache
cannot be written, so the download is done here.
"""

import hashlib
import os
import uuid
import warnings
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

from tqdm import tqdm


@dataclass(frozen=True)
class KnownFile:
    """A file's path below a data folder, where to download it, and what it must contain."""

    path: str
    url: str
    size: int
    sha256: str

    def mismatch(self, content: bytes) -> str | None:
        """Say how the content differs from the known file, if it does."""
        digest = hashlib.sha256(content).hexdigest()
        if digest == self.sha256:
            return None
        return (
            f"it has {len(content):,} bytes and the SHA-256 checksum {digest}, "
            f"in place of {self.size:,} bytes and {self.sha256}"
        )


def fetch(
    file: KnownFile,
    data_home: str | os.PathLike[str] | None,
    *,
    download: bool,
    timeout: float,
    progress: bool,
) -> bytes:
    """Return the file's verified bytes: from the user's folders, the cache, or a download."""
    homes = [home for home in (data_home, os.environ.get("SKLAPLACE_DATA")) if home]
    paths = [Path(home).expanduser() / file.path for home in homes]
    for path in paths:
        if path.exists():
            content = path.read_bytes()
            if mismatch := file.mismatch(content):
                raise OSError(
                    f"{path} is not the published file: {mismatch}. Saving it from an editor or "
                    "a spreadsheet, or converting its line endings, is enough to change it. "
                    f"Replace it with {file.url}, or remove it to have it downloaded."
                )
            return content

    cached = _cache_home() / file.path
    with suppress(OSError):  # a missing, unreadable or damaged copy is downloaded again
        content = cached.read_bytes()
        if not file.mismatch(content):
            return content
    if not download:
        raise FileNotFoundError(
            f"Found no intact {file.path}; looked for {', '.join(map(str, [*paths, cached]))}. "
            "Pass download_if_missing=True, or point data_home or SKLAPLACE_DATA at a folder "
            "that holds it."
        )
    content = _download(file, timeout, progress)
    try:
        _write_atomically(cached, content)
    except OSError as error:
        warnings.warn(
            f"Could not keep the download at {cached} ({error}), so it will be repeated. "
            "Set XDG_CACHE_HOME to a writable folder.",
            stacklevel=3,
        )
    return content


def _cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "sklaplace"


def _download(file: KnownFile, timeout: float, progress: bool) -> bytes:
    remedy = f"Try again, or save the file as {file.path} under data_home or SKLAPLACE_DATA."
    content = bytearray()
    try:
        with (
            urlopen(file.url, timeout=timeout) as response,
            tqdm(desc=file.path, total=file.size, unit="B", disable=not progress) as bar,
        ):
            while len(content) <= file.size and (chunk := response.read(1 << 16)):
                content += chunk
                bar.update(len(chunk))
    except (OSError, HTTPException) as error:
        if isinstance(error, HTTPError):
            error.close()  # it holds the connection
        raise OSError(f"Could not download {file.url}: {error}. {remedy}") from error
    if mismatch := file.mismatch(bytes(content)):
        raise OSError(f"The download of {file.url} is cut short or corrupt: {mismatch}. {remedy}")
    return bytes(content)


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.part")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
