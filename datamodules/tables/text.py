"""Files to text."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from datamodules.errors import UsageError

ENCODINGS = ["utf_8", "utf_16", "cp1252"]
BLOCK = 2**22
MAX_LINE = 2**24
NOT_TEXT = "This is not text in UTF-8, UTF-16 or Windows-1252, nor Parquet, a workbook or a usual archive."
_QUOTED_OR_RETURN = re.compile(r'((?<![^,;\t|\r\n ])"(?:[^"]|"")*+")|\r')


@contextmanager
def about(source: object) -> Iterator[None]:
    """Turns an error in reading into a UsageError that starts with the name of the source."""
    try:
        yield
    except UsageError as error:
        raise type(error)(f"{source}: {error}") from None
    except UnicodeEncodeError as error:
        raise UsageError(f"{source}: {error.object[:60]!a} is not valid Unicode.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{source}: The text is not in one encoding throughout. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"{source}: {error.strerror or error}.") from None


def read_text(path: str | Path) -> str:
    with about(path):
        data = Path(path).read_bytes()
        return data.decode(_encoding_of(data))


def open_text(path: Path) -> TextIO:
    """The file in its own encoding, with its line ends as they are."""
    return path.open(encoding=_encoding_of(_telling_sample(path)), newline="")


def with_line_feeds(text: str) -> str:
    """The text with a line feed for every line end. A lone carriage return in a quoted field is none."""
    if "\r" not in text:
        return text
    text = text.replace("\r\n", "\n")
    if "\r" in text and '"' in text:
        return _QUOTED_OR_RETURN.sub(lambda found: found[1] or "\n", text)
    return text.replace("\r", "\n")


def blocks_of(file: TextIO) -> Iterator[str]:
    """The text in blocks of whole lines."""
    while block := file.read(BLOCK):
        rest_of_line = file.readline(MAX_LINE)
        if len(rest_of_line) == MAX_LINE:
            raise UsageError(f"A line is longer than {MAX_LINE >> 20} MB.")
        yield with_line_feeds(block + rest_of_line)


def _telling_sample(path: Path) -> bytes:
    """The first lines that are more than ASCII, which all the encodings share."""
    with path.open("rb") as file:
        while block := file.read(BLOCK) + file.readline(BLOCK):
            if not block.isascii():
                return block + bytes(len(block) % 2)  # in UTF-16, a line end has a second byte
    return b""


def _encoding_of(data: bytes) -> str:
    import charset_normalizer

    # The smallest sample turns off the library's judgement of prose, by which ids in valid UTF-8 can pass for cp1252.
    best = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=ENCODINGS, preemptive_behaviour=False
    ).best()
    if best is None:
        raise UsageError(NOT_TEXT)
    return "utf_8_sig" if best.encoding == "utf_8" else best.encoding
