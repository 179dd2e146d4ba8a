"""The files that an input stands for. A folder may hold others, such as an earlier output."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from datamodules.layout import layouts
from nextstop.runs.folder import RECORD
from nextstop.runs.record import SEALED_FILES, SWEEP_RESULTS
from zoo.checksums import CHECKSUMS

IDENTIFYING_FILES = (RECORD, "study.json")
RUN_FILES = (
    *SEALED_FILES,
    *(CHECKSUMS, "config.yaml"),
    *("study.json", SWEEP_RESULTS, "best.yaml", "trials.csv", "journal.log"),
    *("logs/curves.csv", "logs/messages.txt", "stages/*/**/*", "wandb/*/**/*"),
)


def files_of(sources: Iterable[str | Path]) -> Iterator[Path]:
    """A file itself, or the files of a run, a sweep, a contest's folder or a Parquet folder."""
    for source in map(Path, sources):
        if source.is_dir():
            contest_files = [file for layout in layouts().values() for file in layout.files_in(source)]
            known_files = _run_files(source) + contest_files
            yield from known_files or _parquet_files(source)
        else:
            yield source


def _run_files(folder: Path) -> list[Path]:
    if not any((folder / name).exists() for name in IDENTIFYING_FILES):
        return []
    return [path for pattern in RUN_FILES for path in folder.glob(pattern)]


def _parquet_files(folder: Path) -> list[Path]:
    import pyarrow.dataset

    no_columns = pa.schema([])  # with a schema given, no file is opened
    return [Path(name) for name in pyarrow.dataset.dataset(folder, no_columns).files]
