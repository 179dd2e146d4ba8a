"""All text for people goes through here, because an id or a file name may hold codes that a terminal would obey."""

import re
import sys

_CONTROLS = re.compile(
    r"[\x00-\x09\x0b-\x1f\x7f-\x9f"  # C0 but for the line feed, and C1
    r"\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"  # what reorders or breaks a line
    r"\ud800-\udfff]"  # the bytes of a file name that are not UTF-8
)


def printable(text: str) -> str:
    """The text with its control characters escaped as Python escapes them. Line feeds stay."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def show(result: str) -> None:
    """Prints a result to standard output."""
    print(printable(result))


def say(message: str) -> None:
    """Prints a message to standard error."""
    print(printable(message), file=sys.stderr, flush=True)
