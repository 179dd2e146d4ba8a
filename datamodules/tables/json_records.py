"""JSON Lines, an array of records, or a map from item to anything."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa

from datamodules.errors import UsageError
from datamodules.tables import database
from datamodules.tables.column_roles import ITEMS, normalised
from datamodules.tables.frames import frame_part
from datamodules.tables.part import NoRows, Part, numbered_pieces, plain_type
from datamodules.tables.text import MAX_LINE

FORM = "JSON"
MAX_FIELDS = 200
"""An object within a record that has more is read as a map."""
_REMARK = re.compile(r"^(#|//|```).*", re.MULTILINE)
"""A comment or a Markdown fence, as in a text that was pasted. No line of JSON starts so."""
_SCAN = "read_json_objects($path, format=$format, maximum_object_size=$largest, hive_partitioning=false)"


def is_json(start: str) -> bool:
    return bool(re.match(r"\s*(\[\s*)?\{", _REMARK.sub("", start[:10_000])))


def json_part(file: TextIO, copy: Path) -> Part:
    """The records of a JSON text. A copy of it in UTF-8 is written to `copy`."""
    start = _REMARK.sub("", file.read(MAX_LINE))
    is_array = start.lstrip().startswith("[")
    largest = MAX_LINE
    if not is_array and not _has_several_values(start):
        start += file.read()
        largest += len(start.encode())
        whole = _parse(start)
        if not _is_record(whole):
            return _map_part(whole)
    with copy.open("w", encoding="utf-8") as plain:
        plain.write(start)
        shutil.copyfileobj(file, plain)
    source = {"path": str(copy), "format": "array" if is_array else "unstructured", "largest": largest}
    fields = _fields_of(source)
    names = list(fields)

    def read(positions: list[int], size: int) -> Iterator[pd.DataFrame]:
        structure = json.dumps({names[position]: fields[names[position]] for position in positions})
        query = f"SELECT unnest(json_transform(json, $structure)) FROM {_SCAN}"
        batches = database.batches(query, source | {"structure": structure}, size, _invalid)
        return numbered_pieces(batches, positions, "record")

    return Part(FORM, names, read, [plain_type(_arrow_type(kind)) for kind in fields.values()])


def _has_several_values(start: str) -> bool:
    text = start.strip()
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except (json.JSONDecodeError, RecursionError):
        return False
    return end < len(text)


def _parse(text: str) -> Any:
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except (json.JSONDecodeError, RecursionError) as error:
        hint = ". Lines that Python printed need converting with json.dumps" if text.startswith("{'") else ""
        raise _invalid(f"{error}{hint}") from None


def _is_record(whole: dict[str, Any]) -> bool:
    """Whether a lone object names an item or holds a list of records. Otherwise its keys are item ids."""
    names_item = any(normalised(key) in ITEMS and not isinstance(value, dict) for key, value in whole.items())
    n_tables = sum(isinstance(value, list) and any(isinstance(row, dict) for row in value) for value in whole.values())
    return names_item or n_tables == 1


def _map_part(whole: dict[str, Any]) -> Part:
    fields = (value if isinstance(value, dict) else {"attributes": value} for value in whole.values())
    records = [{**field, "item_id": key} for key, field in zip(whole, fields, strict=True)]
    return frame_part(pd.DataFrame(records), FORM)


def _fields_of(source: dict[str, Any]) -> dict[str, Any]:
    """The structure that all the records have together, as `json_transform` takes it."""
    (batch,) = database.batches(f"SELECT json_group_structure(json)::VARCHAR FROM {_SCAN}", source, 1, _invalid)
    structure = _parse(batch[0][0].as_py())
    if not isinstance(structure, dict):
        raise UsageError('Each JSON record must be an object, such as {"user_id": 1, "item_id": 2}.')
    fields = _named_fields(structure)
    if not fields:
        raise NoRows
    return fields


def _named_fields(structure: dict[str, Any]) -> dict[str, Any]:
    """DuckDB tells no names apart by their case, and takes no empty one."""
    first_spellings = {name.lower(): name for name in reversed(structure)}
    return {name: _as_text(kind) for name, kind in structure.items() if name and first_spellings[name.lower()] == name}


def _as_text(structure: Any) -> Any:
    """The structure with text for every single value, so that long ids keep their digits."""
    if isinstance(structure, list):
        return [_as_text(structure[0])]
    if isinstance(structure, dict):
        return "MAP(VARCHAR, VARCHAR)" if len(structure) > MAX_FIELDS else _named_fields(structure) or "VARCHAR"
    return "VARCHAR"


def _arrow_type(structure: Any) -> pa.DataType:
    if isinstance(structure, list):
        return pa.list_(_arrow_type(structure[0]))
    if isinstance(structure, dict):
        return pa.struct({name: _arrow_type(kind) for name, kind in structure.items()})
    return pa.string()


def _invalid(message: str) -> UsageError:
    reason = re.sub(r'^.*in file ".*", ', "", message.splitlines()[0])
    return UsageError(f"This is not valid JSON: {reason.rstrip('. ')}.")
