"""A run's folder while it is written: `RUN.partial`, locked, and renamed only once it is complete."""

import itertools
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from datamodules.errors import UsageError
from datamodules.tables.sources import files_in, paths_of
from datamodules.utils.files import remove

RECORD = "run.json"
LOCK = "nextstop.lock"


def partial_of(out: Path) -> Path:
    """The folder that holds the run `out` until it is complete."""
    return out.with_name(f"{out.name}.partial")


def default_folder(name: str, resume: bool = False, overwrite: bool = False) -> Path:
    """The first of `runs/NAME`, `runs/NAME-2`, ... that is free.

    With `resume` it is the newest unfinished one, and with `overwrite` the first one, where there is such a run.
    """
    path = Path("runs", name)
    taken: list[Path] = []
    while path.exists() or partial_of(path).exists():
        taken.append(path)
        path = Path("runs", f"{name}-{len(taken) + 1}")
    unfinished = [folder for folder in taken if partial_of(folder).exists()]
    if resume and unfinished:
        return unfinished[-1]
    if overwrite and taken:
        return taken[0]
    return path


def check_target(out: Path, resume: bool, overwrite: bool) -> None:
    """Refuses an `out` that may not be written. Only a run or an empty folder is ever replaced."""
    if _is_occupied(out):
        if not (out / RECORD).is_file() or not (out / "stages").is_dir():
            raise UsageError(f"{out} exists and is not a run. Choose another --out.")
        if not overwrite:
            raise UsageError(f"{out} holds a finished run. Choose another --out, or pass --overwrite.")
    partial = partial_of(out)
    if _is_occupied(partial) and not (partial / LOCK).is_file():
        raise UsageError(f"{partial} exists and is not an unfinished run. Choose another --out.")
    if _has_work(partial) and not (resume or overwrite):
        with _locked(partial):  # raises a message of its own if that fit is still running
            raise UsageError(
                f"{partial} holds an unfinished run. Pass --resume to go on, or --overwrite to start anew."
            )


def check_outside(out: Path, inputs: Iterable[object]) -> None:
    """Refuses inputs that lie inside `out`, because a run is replaced with all that its folder holds."""
    given = [path for source in inputs if not isinstance(source, str) or source for path in paths_of(source)]
    matches = [file for path in given if not path.exists() for file in files_in(path)]
    for path in [*given, *matches]:
        if path.resolve().is_relative_to(out.resolve()):
            raise UsageError(f"The new run in {out} would replace {path}. Choose another --out.")


@contextmanager
def writing(out: Path, resume: bool = False, overwrite: bool = False) -> Iterator[Path]:
    """The folder to write in. It becomes `out` if the block ends well, and stays for `--resume` if it holds work."""
    out = out.resolve()
    check_target(out, resume, overwrite)
    with _drafting(out, resume, lambda: check_target(out, resume=True, overwrite=overwrite)) as partial:
        yield partial


@contextmanager
def replacing(out: Path, kind: str, marker: str, own_names: Collection[str]) -> Iterator[Path]:
    """Like `writing`, for results that are no run. They replace earlier ones, which have the file `marker`."""
    out = out.resolve()
    partial = partial_of(out)

    def check() -> None:
        if _is_occupied(out) and not (out / marker).is_file():
            raise UsageError(f"{out} exists and is not {kind}. Choose another --out.")
        others = sorted(entry.name for entry in out.glob("*") if entry.name not in own_names)
        if others:
            raise UsageError(f"{out} holds {others[0]}, which is no part of {kind}. Move it, or choose another --out.")
        if _is_occupied(partial) and (_has_work(partial) or not (partial / LOCK).is_file()):
            raise UsageError(f"{partial} exists and is not {kind}. Choose another --out.")

    check()
    with _drafting(out, resume=False, check_again=check):
        yield partial


@contextmanager
def _drafting(out: Path, resume: bool, check_again: Callable[[], None]) -> Iterator[Path]:
    partial = partial_of(out)
    try:
        partial.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write to {out.parent}: {error.strerror}. Choose another --out.") from None
    with _locked(partial):
        if not resume:
            _clear(partial)
        try:
            yield partial
        except BaseException:
            if not _has_work(partial):
                shutil.rmtree(partial, ignore_errors=True)
            raise
        shutil.rmtree(partial / "scratch", ignore_errors=True)
        check_again()  # another command may have finished there meanwhile
        _publish(partial, out)
    (out / LOCK).unlink(missing_ok=True)


def _is_occupied(path: Path) -> bool:
    """Whether the path is a file, or a folder that is not empty."""
    if path.is_dir():
        return any(path.iterdir())
    return path.exists()


def _clear(partial: Path) -> None:
    """Deletes everything in the folder except its lock."""
    for entry in list(partial.iterdir()):
        if entry.name != LOCK:
            remove(entry)


def _publish(partial: Path, out: Path) -> None:
    """Renames `partial` to `out`. An old run is deleted last, so that there is always a whole run on disk."""
    if not out.exists():
        partial.rename(out)
        return
    names = (out.with_name(f"{out.name}.replaced-{number}") for number in itertools.count())
    old_run = next(name for name in names if not name.exists())
    out.rename(old_run)
    partial.rename(out)
    shutil.rmtree(old_run)


def _has_work(partial: Path) -> bool:
    """Whether the folder holds a finished stage or a checkpoint to resume from."""
    return any(partial.glob("stages/[!.]*")) or any(partial.glob("scratch/*/last.ckpt"))


@contextmanager
def _locked(partial: Path) -> Iterator[None]:
    lock = FileLock(partial / LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise UsageError(f"Another fit is writing to {partial}. Choose another --out.") from None
    try:
        yield
    finally:
        lock.release()
        if partial.is_dir():
            (partial / LOCK).touch()  # this file identifies an unfinished run
