"""Checksums of a folder's files. Arrays that were damaged on disk still load, and would give wrong answers."""

import json
from collections.abc import Iterable
from pathlib import Path

import xxhash

CHECKSUMS = "checksums.json"
BLOCK_BYTES = 2**20


class Damaged(Exception):
    """A file is no longer what was written."""


def seal(folder: Path, names: Iterable[str] | None = None) -> None:
    """Records the checksums of these files, or of all in the folder and below it."""
    if names is None:
        names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    checksums = {name: _checksum(folder / name) for name in names if (folder / name).is_file()}
    (folder / CHECKSUMS).write_text(json.dumps(checksums, indent=1))


def verify(folder: Path, names: Iterable[str] | None = None) -> None:
    """Checks these files, or all that were sealed. The runs of release 0.2.0 and before have no checksums."""
    if not (folder / CHECKSUMS).exists():
        return
    try:
        checksums = json.loads((folder / CHECKSUMS).read_bytes())
    except ValueError:
        raise Damaged(f"{folder / CHECKSUMS} cannot be read") from None
    if names is None:
        names = checksums
    for name in names:
        if not (folder / name).is_file() or _checksum(folder / name) != checksums.get(name):
            raise Damaged(f"{folder / name} is not as it was saved")


def is_sound(folder: Path) -> bool:
    """Whether the folder has checksums, and every file still matches its own."""
    try:
        verify(folder)
    except Damaged:
        return False
    return (folder / CHECKSUMS).exists()


def _checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()
