"""The files of a run, and the version of their format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet as pq

from datamodules.errors import UsageError
from datamodules.event_files import EVENT_FILES, write_events
from datamodules.events import Schema
from datamodules.logs.log import Log
from datamodules.options import Column, DataOptions, Options, SplitName
from datamodules.tables.frames import as_table
from datamodules.utils.hashing import fingerprint
from nextstop import __version__
from nextstop.runs.folder import RECORD, partial_of
from zoo.checksums import seal
from zoo.config import ModelConfig
from zoo.contract import Model

FORMAT = 2
SWEEP_RESULTS = "sweep.json"
DESCRIPTION_FILES = (RECORD, "metrics.json", "items.parquet")
HELD_OUT_QUERIES = "held_out.parquet"
HELD_OUT_LISTS = "held_out_lists.parquet"
LOG_FOLDER = "events"
ITEM_TABLE = f"{LOG_FOLDER}/item_table.parquet"
LOG_FILES = (*(f"{LOG_FOLDER}/{name}" for name in EVENT_FILES), ITEM_TABLE)
FORMAT_1_LISTS = "held_out.safetensors"
FORMAT_1_HASHES = "trained.safetensors"
"""It stands in for the log in a run of format 1, and in a blend of such runs."""
SEALED_FILES = (*DESCRIPTION_FILES, HELD_OUT_QUERIES, HELD_OUT_LISTS, *LOG_FILES, FORMAT_1_LISTS, FORMAT_1_HASHES)
"""All that have a checksum, where a run has them. config.yaml is the user's to edit."""
BACKTEST_RESULTS = "backtest.json"
BACKTEST_REPORT = "report.html"
BACKTEST_FILES = (
    *(BACKTEST_RESULTS, BACKTEST_REPORT, "periods.csv"),
    *(HELD_OUT_QUERIES, HELD_OUT_LISTS, "items.parquet", "logs", "wandb"),
)


class Record(Options):
    """The content of `run.json`: which stage is the run's model, and how its data was read."""

    format: int = FORMAT
    version: str = __version__
    name: str
    model: str
    """The stage that answers queries."""
    events: Schema
    options: DataOptions
    item_type: str | None = None
    """The Arrow type that the item ids came in, by its name. None if their source had no types."""
    columns: dict[str, Column]
    arrays: dict[str, tuple[str, list[int]]]
    """The type, and the shape of one value, of each side column."""
    needs: list[str]
    """The fields that a query must carry."""
    data: str
    """Fingerprints of the log and of each fold's queries. Runs that agree on them can be blended."""
    folds: list[str]
    stages: dict[str, str]
    """The key of each stored stage, by its name."""


def label_of(config: ModelConfig, split: SplitName) -> str:
    """The label beside a run's scores, which says how far they hold for a live system."""
    if config.reads_past_query:
        return "contest"
    return {"time": "time-safe", "none": "not validated"}.get(split, "target-held-out")


def facts_of(model: Model) -> dict[str, Any]:
    """The model's state, with those of its parts, as `metrics.json` and W&B show it."""
    facts = model.state.model_dump()
    if model.parts:
        facts["parts"] = {name: facts_of(part) for name, part in model.parts.items()}
    return facts


def fingerprint_of(log: Log) -> str:
    return fingerprint({"items": log.events.items, "offsets": log.events.offsets}, *log.vocabulary.ids)


def items_of(log: Log) -> pd.DataFrame:
    """A row for each item code: `item_id`, `events`, `title` and, where some have dates, `exists`."""
    titles = log.titles if len(log.titles) else ""
    items = pd.DataFrame({"item_id": log.vocabulary.ids, "events": log.events.counts, "title": titles})
    if log.events.available_from is not None:
        items["exists"] = log.events.existing(undated=True)
    return items


def write_log(folder: Path, log: Log) -> None:
    """Writes the events and the item table, which an update adds to."""
    write_events(log.events, folder / LOG_FOLDER)
    if log.item_table is not None:
        pq.write_table(as_table(log.item_table), folder / ITEM_TABLE, compression="zstd")


def write_run(folder: Path, record: Record, spec: str, metrics: Mapping[str, Any], items: pd.DataFrame) -> None:
    """Writes the files that describe a run, and then the checksums of these, its log and its held-out queries.

    `items` is what `items_of` gives.
    """
    (folder / "config.yaml").write_text(spec, "utf-8")
    (folder / "metrics.json").write_text(json.dumps(metrics, indent=1))
    items.to_parquet(folder / "items.parquet")
    (folder / RECORD).write_text(record.model_dump_json(indent=1), "utf-8")
    seal(folder, SEALED_FILES)


def read_record(folder: Path) -> Record:
    if folder.name.endswith(".partial") or (not folder.exists() and partial_of(folder).exists()):
        raise UsageError(f"The run {folder} is unfinished. Repeat its `fit` command with --resume.")
    if not (folder / RECORD).is_file():
        reason = f"it has no {RECORD}" if folder.exists() else "no such folder"
        raise UsageError(f"{folder} is not a run: {reason}.")
    fields = read_versioned(folder / RECORD)
    fields["options"].setdefault("predict", "event")  # what a run from before there were goals predicts
    return Record(**fields)


def read_versioned(path: Path) -> dict[str, Any]:
    """Reads a JSON file of a run, a sweep or a backtest, and refuses a format newer than this code."""
    fields = json.loads(path.read_bytes())
    if fields["format"] > FORMAT:
        raise UsageError(f"{path} has format {fields['format']}, and this nextstop reads up to {FORMAT}. Upgrade it.")
    return fields
