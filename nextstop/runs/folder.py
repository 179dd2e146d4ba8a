"""A run's folder while it is written: `RUN.partial`, locked, and renamed only once it is complete."""

import itertools
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from datamodules.errors import UsageError

RECORD = "run.json"
LOCK = "nextstop.lock"


def partial_of(out: Path) -> Path:
    return out.with_name(f"{out.name}.partial")


def free_name(name: str, resume: bool = False, overwrite: bool = False) -> Path:
    """`runs/NAME`, or else the first of `runs/NAME-2`, ... that is free. To resume, the newest unfinished one."""
    paths = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    taken: list[Path] = []
    while (path := next(paths)).exists() or partial_of(path).exists():
        taken.append(path)
    unfinished = [path for path in taken if partial_of(path).exists()]
    if resume and unfinished:
        return unfinished[-1]
    return taken[0] if overwrite and taken else path


def check_target(out: Path, resume: bool, overwrite: bool) -> None:
    """Only a run, or an empty folder, is ever replaced."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        if not (out / RECORD).is_file() or not (out / "stages").is_dir():
            raise UsageError(f"{out} exists and is not a run. Choose another --out.")
        if not overwrite:
            raise UsageError(f"{out} holds a finished run. Choose another --out, or pass --overwrite.")
    partial = partial_of(out)
    if partial.exists() and not (partial / LOCK).is_file() and (not partial.is_dir() or any(partial.iterdir())):
        raise UsageError(f"{partial} exists and is not an unfinished run. Choose another --out.")
    if _has_work(partial) and not (resume or overwrite):
        with _locked(partial):
            raise UsageError(
                f"{partial} holds an unfinished run. Pass --resume to go on, or --overwrite to start anew."
            )


def check_outside(out: Path, inputs: Iterable[object]) -> None:
    """A run is replaced whole, with whatever else its folder holds."""
    for source in inputs:
        if isinstance(source, str | Path) and source and Path(source).resolve().is_relative_to(out.resolve()):
            raise UsageError(f"The new run in {out} would replace {source}. Choose another --out.")


@contextmanager
def writing(out: Path, resume: bool = False, overwrite: bool = False) -> Iterator[Path]:
    """The folder to write in. It becomes `out` if the block ends well, and stays for `--resume` if it holds work."""
    out = out.resolve()
    check_target(out, resume, overwrite)
    partial = partial_of(out)
    try:
        partial.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write to {out.parent}: {error.strerror}. Choose another --out.") from None
    with _locked(partial):
        for entry in [] if resume else [entry for entry in partial.iterdir() if entry.name != LOCK]:
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        try:
            yield partial
        except BaseException:
            if not _has_work(partial):
                shutil.rmtree(partial, ignore_errors=True)
            raise
        shutil.rmtree(partial / "scratch", ignore_errors=True)
        check_target(out, True, overwrite)  # another fit may have finished there meanwhile
        _put_in_place(partial, out)
    (out / LOCK).unlink(missing_ok=True)


def _put_in_place(partial: Path, out: Path) -> None:
    """The old run is deleted last, so that there is a whole run on disk at every moment."""
    names = (out.with_name(f"{out.name}.replaced-{number}") for number in itertools.count())
    aside = out.rename(next(name for name in names if not name.exists())) if out.exists() else None
    partial.rename(out)
    if aside:
        shutil.rmtree(aside)


def _has_work(partial: Path) -> bool:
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
            (partial / LOCK).touch()  # the mark of an unfinished run
