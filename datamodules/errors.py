"""The exceptions that end a command with a message, and without a traceback."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Something that the user can put right. The command line prints it and exits with status 2."""


class Diverged(UsageError):
    """A training's loss stopped being a number."""


class OutOfTime(UsageError):
    """A model cannot be fitted by its deadline. A blend or ranker that contains it goes on without it."""

    def __init__(self, message: str = "The time limit leaves no room for one epoch.") -> None:
        super().__init__(message)


class DeviceFault(RuntimeError):
    """A GPU does not work, or computes something else than the CPU. The command line exits with status 1."""


def unknown(what: str, name: str, choices: Iterable[str]) -> UsageError:
    """The error for a name that is not among the choices, with the nearest one if any is near."""
    names = sorted(choices)
    nearest = difflib.get_close_matches(name.rpartition(".")[2], names, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."
    return UsageError(f"Unknown {what} {name!r}. {hint}")
