"""The files that an input stands for. A folder may hold others, such as an earlier output."""

from pathlib import Path

import pyarrow as pa

from datamodules import kdd
from datamodules.booking import booking_files

RUN_MARKS = ("run.json", "study.json")
RUN_FILES = (
    *RUN_MARKS,
    *("config.yaml", "metrics.json", "items.parquet", "trained.safetensors", "checksums.json"),
    *("held_out.parquet", "held_out.safetensors"),
    *("sweep.json", "best.yaml", "trials.csv", "journal.log"),
    *("logs/curves.csv", "logs/messages.txt", "stages/*/**/*", "wandb/*/**/*"),
)
KDD_FILES = (f"{kdd.TRAIN}-*.csv", f"{kdd.TEST}-*.csv", f"{kdd.QUERIES}-*.csv", kdd.ITEM_FILE)


def files_of(source: Path) -> list[Path]:
    """A file itself, or the files of a run, a sweep, a contest's folder or a Parquet folder."""
    if not source.is_dir():
        return [source]
    return [*_run_files(source), *_kdd_files(source), *booking_files(source)] or _parquet_files(source)


def _run_files(folder: Path) -> list[Path]:
    if not any((folder / mark).exists() for mark in RUN_MARKS):
        return []
    return [path for pattern in RUN_FILES for path in folder.glob(pattern)]


def _kdd_files(folder: Path) -> list[Path]:
    return [path for depth in range(3) for name in KDD_FILES for path in folder.glob("underexpose_*/" * depth + name)]


def _parquet_files(folder: Path) -> list[Path]:
    import pyarrow.dataset

    no_columns = pa.schema([])  # with a schema given, no file is opened
    return [Path(name) for name in pyarrow.dataset.dataset(folder, no_columns).files]
