"""Where a result lies: a path on a disk, or a URL of object storage."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore

from dmast.blocks.running import each
from dmast.errors import DmastError
from dmast.labels.redact import redact, refuse_s3_keys

PathLike = str | os.PathLike[str]
ROOT = "zarr.json"
SCRATCH = ".dmast-"
#: The folder of an unpublished store that holds working copies.
WORK = f"{SCRATCH}work"


@dataclass(frozen=True)
class Place:
    """A file or folder on any fsspec file system. It prints without credentials."""

    fs: fsspec.AbstractFileSystem = field(repr=False)
    path: str = field(repr=False)
    label: str = field(compare=False)

    @classmethod
    def of(cls, location: PathLike, storage_options: dict[str, Any] | None = None) -> "Place":
        """Resolve a path, following links, or a URL."""
        text = os.fspath(location)
        if not text:
            raise DmastError("The path is empty; give a file name or a URL.")
        if "://" not in text:
            return cls(LocalFileSystem(), os.path.realpath(os.path.expanduser(text)), text)
        label = redact(text)
        refuse_s3_keys(text)
        try:
            # Another process may write here, so listings must not be remembered.
            fs, path = fsspec.url_to_fs(text, **{"use_listings_cache": False, **(storage_options or {})})
        except (ImportError, ValueError) as error:
            raise DmastError(f"Cannot reach {label}: {redact(str(error))}.") from None
        return cls(fs, os.path.realpath(path) if isinstance(fs, LocalFileSystem) else path.rstrip("/"), label)

    def __str__(self) -> str:
        return self.label

    def __truediv__(self, key: str) -> "Place":
        return replace(self, path=f"{self.path}/{key}")

    @property
    def local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def beside(self, purpose: str) -> "Place":
        """A hidden neighbour, for scratch that must be on the same file system."""
        folder, name = (os.path.split if self.local else _split_key)(self.path)
        return replace(self, path=f"{folder}/.{name}{SCRATCH}{purpose}")

    def contains(self, other: "Place") -> bool:
        """Whether `other` is this place or lies under it."""
        if self.fs.protocol != other.fs.protocol:
            return False
        if self.local and self.exists() and other.exists() and os.path.samefile(self.path, other.path):
            return True
        return f"{other.path}/".replace(os.sep, "/").startswith(f"{self.path}/".replace(os.sep, "/"))

    def exists(self) -> bool:
        return bool(self.fs.exists(self.path))

    def read(self) -> bytes:
        return bytes(self.fs.cat_file(self.path))

    def write(self, content: bytes) -> None:
        """Write a small file, whole or not at all."""
        if not self.local:
            self.fs.pipe_file(self.path, content)
            return
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        draft = self.beside("draft")
        self.fs.pipe_file(draft.path, content)
        draft.flush()
        os.replace(draft.path, self.path)

    def keys(self) -> list[str]:
        """The files under this folder, relative to it."""
        return [path[len(self.path) + 1 :] for path in self.fs.find(self.path)]

    def remove(self) -> None:
        """Remove the file or the whole folder, if there is one."""
        if not self.local:
            # Not a recursive `rm`, which would read brackets and stars in the name as a pattern.
            at_once(self.fs.rm_file, self.fs.find(self.path))
        elif self.exists():
            self.fs.rm(self.path, recursive=True)

    def flush(self) -> None:
        """Force the file, or every file under the folder, onto the disk."""
        if self.local:
            at_once(_flush, self.fs.find(self.path))

    def zarr(self, read_only: bool = False) -> Store:
        if self.local:
            return LocalStore(self.path, read_only=read_only)
        return FsspecStore.from_url(self.fs.unstrip_protocol(self.path), self.fs.storage_options, read_only)


def at_once(action: Callable[[str], object], files: Collection[str]) -> None:
    """Act on many files, 16 at a time: each only waits for a disk or a server."""
    for _ in each(action, files, min(16, max(len(files), 1))):
        pass


def _flush(path: str) -> None:
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


def _split_key(path: str) -> tuple[str, str]:
    folder, _, name = path.rpartition("/")
    return (folder, name) if folder else (name, "")
