"""Files to bytes, and bytes to text."""

import gzip
import io
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import charset_normalizer

from datamodules.errors import UsageError

ENCODINGS = ["utf_8", "utf_16", "cp1252"]
MAX_UNPACKED_BYTES = 16 << 30


@contextmanager
def about(source: object) -> Iterator[None]:
    """Turns an error in reading into a UsageError that starts with the name of the source."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{source}: {error}") from None
    except UnicodeEncodeError as error:
        raise UsageError(f"{source}: {error.object[:60]!a} is not valid Unicode.") from None
    except OSError as error:
        raise UsageError(f"{source}: {error.strerror or error}.") from None


def read_text(path: str | Path) -> str:
    with about(path):
        return decode(Path(path).read_bytes())


def decode(data: bytes) -> str:
    """The text of bytes in one of ENCODINGS."""
    # The smallest sample turns off the library's judgement of prose, by which ids in valid UTF-8 can pass for cp1252.
    text = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=ENCODINGS, preemptive_behaviour=False
    ).best()
    if text is None:
        raise UsageError("This is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return str(text)


def unpack(data: bytes) -> bytes:
    """What a gzip or zip archive holds. Other data, workbooks included, comes back as it is."""
    try:
        if data.startswith(b"\x1f\x8b"):
            return _drain(gzip.GzipFile(fileobj=io.BytesIO(data)))
        if data.startswith(b"PK\x03\x04"):
            archive = zipfile.ZipFile(io.BytesIO(data))
            files = [file.filename for file in archive.infolist() if not file.is_dir()]
            names = [name for name in files if not Path(name).name.startswith(".")]
            if "[Content_Types].xml" in names or "mimetype" in names:
                return data
            if len(names) == 1:
                return _drain(archive.open(names[0]))
            raise UsageError(f"The archive holds {len(names)} files. Unpack it, and name one file or the folder.")
    except (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile) as error:
        raise UsageError(f"The archive cannot be unpacked: {error}.") from None
    return data


def _drain(stream: io.BufferedIOBase | IO[bytes]) -> bytes:
    """Reads a stream to its end, unless it is longer than MAX_UNPACKED_BYTES."""
    held = io.BytesIO()
    while piece := stream.read(1 << 24):
        held.write(piece)
        if held.tell() > MAX_UNPACKED_BYTES:
            raise UsageError(f"The archive unpacks to more than {MAX_UNPACKED_BYTES >> 30} GB. Save it as Parquet.")
    return held.getvalue()
