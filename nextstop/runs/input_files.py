"""The files that an input stands for. A folder may hold others, such as an earlier output."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from datamodules.layout import layouts
from datamodules.tables.sources import RUN_MARKERS, files_in
from nextstop.runs.record import BACKTEST_RESULTS, SEALED_FILES, SWEEP_RESULTS
from zoo.checksums import CHECKSUMS

RUN_FILES = (
    *SEALED_FILES,
    *(CHECKSUMS, "config.yaml"),
    *("study.json", SWEEP_RESULTS, "best.yaml", "trials.csv", "journal.log"),
    *(BACKTEST_RESULTS, "periods.csv"),
    *("logs/curves.csv", "logs/messages.txt", "stages/*/**/*", "wandb/*/**/*"),
)


def files_of(sources: Iterable[str | Path]) -> Iterator[Path]:
    """A file itself, or the files of a run, a sweep, a backtest, a contest's folder, another folder or a glob."""
    for source in map(Path, sources):
        contest_files = [file for layout in layouts().values() if source.is_dir() for file in layout.files_in(source)]
        yield from _run_files(source) + contest_files or files_in(source)


def _run_files(folder: Path) -> list[Path]:
    if not any((folder / name).exists() for name in RUN_MARKERS):
        return []
    return [path for pattern in RUN_FILES for path in folder.glob(pattern)]
