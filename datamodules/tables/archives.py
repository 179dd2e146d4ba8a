"""Compressed files and archives, unpacked to disk a block at a time."""

import bz2
import gzip
import lzma
import secrets
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any

import pyarrow as pa

from datamodules.errors import UsageError
from datamodules.tables.sources import is_data, natural_order
from datamodules.utils.disk import needing_room

BLOCK = 2**22
MAX_GROWTH = 100
ANY_GROWTH_BYTES = 2**29
"""Beyond this size, an archive may unpack to at most MAX_GROWTH times the bytes that were read of it."""
MAX_NESTING = 3
ZIP_MARK = b"PK\x03\x04"
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ\x00": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: pa.input_stream(file, "zstd"),
}
_DAMAGE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)

Member = tuple[PurePath, Path]
"""A file's name within its archive, and where it now lies."""


def new_file(scratch: Path) -> Path:
    """A name of our own, so that no name from an archive decides where anything is written."""
    return scratch / secrets.token_hex(8)


def unpack(path: Path, scratch: Path) -> list[Member]:
    """The plain files within `path`, or else itself with an empty name. A workbook stays as it is."""
    if not path.is_file():  # a pipe can be read only once
        with path.open("rb") as pipe:
            path = _copy(pipe, scratch, lambda size: None)
    members = _unpack(path, scratch, _Growth(path.stat().st_size), MAX_NESTING)
    return sorted(members, key=lambda member: natural_order(member[0]))


class _Growth:
    """Refuses an archive as soon as it has grown out of all proportion, which no real log does."""

    def __init__(self, packed_bytes: int) -> None:
        self.packed_bytes = packed_bytes
        self.unpacked_bytes = 0

    def add(self, n_bytes: int, share_read: float) -> None:
        self.unpacked_bytes += n_bytes
        if self.unpacked_bytes > max(ANY_GROWTH_BYTES, MAX_GROWTH * self.packed_bytes * share_read):
            raise UsageError(f"The archive unpacks to over {MAX_GROWTH} times its size. If that is right, unpack it.")


def _unpack(path: Path, scratch: Path, growth: _Growth, depth: int) -> list[Member]:
    size = path.stat().st_size
    with path.open("rb") as file:

        def count(n_bytes: int) -> None:
            is_outermost = depth == MAX_NESTING and not file.closed
            growth.add(n_bytes, file.tell() / size if is_outermost else 1)

        try:
            streams = _streams_in(file)
            if streams is None:
                return [(PurePosixPath(), path)]
            if not depth:
                raise UsageError("It holds archives within archives. Unpack it.")
            copies = [(name, _copy(stream, scratch, count)) for name, stream in streams]
        except _DAMAGE as error:
            raise UsageError(f"The archive cannot be unpacked: {error}.") from None
    return [(name / inner, file) for name, copy in copies for inner, file in _unpack(copy, scratch, growth, depth - 1)]


def _streams_in(file: IO[bytes]) -> Iterator[tuple[PurePath, Any]] | None:
    """The name and the content of each data file in an archive. None if this is no archive."""
    start = file.read(512)
    file.seek(0)
    for mark, decompressed in _DECOMPRESSORS.items():
        if start.startswith(mark):
            return iter([(PurePosixPath(), decompressed(file))])
    if start.startswith(ZIP_MARK):
        archive = zipfile.ZipFile(file)
        if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
            return None
        names = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
        return ((PurePosixPath(name), archive.open(name)) for name in names if _holds_data(name) or len(names) == 1)
    if start[257:262] == b"ustar" and b"\0" in start:
        tar = tarfile.TarFile(fileobj=file)
        entries = (entry for entry in tar if entry.isfile() and _holds_data(entry.name))
        return ((PurePosixPath(entry.name), tar.extractfile(entry)) for entry in entries)
    return None


def _holds_data(name: str) -> bool:
    return all(is_data(part) for part in PurePosixPath(name).parts if part != "..")


@needing_room()
def _copy(stream: IO[bytes], scratch: Path, count: Callable[[int], None]) -> Path:
    path = new_file(scratch)
    with path.open("wb") as copy:
        while block := stream.read(BLOCK):
            count(len(block))
            copy.write(block)
    return path
