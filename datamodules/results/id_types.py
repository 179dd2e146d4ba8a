"""Ids are text inside the toolkit. Frames and Parquet files get them back in the type that they came in."""

import re
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from datamodules.tables.values import text_of
from datamodules.utils import disk

_ESCAPED_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")
"""How the text of a binary id spells a byte that is not UTF-8."""
_TYPES_BY_PATTERN: dict[str, Callable[..., pa.DataType]] = {
    r"extension<arrow\.uuid>": pa.uuid,
    r"fixed_size_binary\[(\d+)\]": lambda width: pa.binary(int(width)),
    r"decimal128\((\d+), (\d+)\)": lambda digits, scale: pa.decimal128(int(digits), int(scale)),
    r"timestamp\[(\w+), tz=(.+)\]": pa.timestamp,
}
"""The types that `pa.type_for_alias` does not know by name."""


def name_of(id_type: pa.DataType | None) -> str | None:
    """The type as a run remembers it."""
    return None if id_type is None else str(_plain(id_type))


def type_named(name: str | None) -> pa.DataType | None:
    """It undoes `name_of`. A name that is not known gives None, which stands for text."""
    if name is None:
        return None
    for pattern, make_type in _TYPES_BY_PATTERN.items():
        if found := re.fullmatch(pattern, name):
            return make_type(*found.groups())
    with suppress(ValueError):
        return pa.type_for_alias(name)
    return None


def type_of(values: Iterable[Any]) -> pa.DataType | None:
    """The one type that these Python values have, or None if they are text or have none."""
    with suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
        found = pa.array(list(values))
        if len(found) and not (found.null_count or pa.types.is_nested(found.type) or _is_text(found.type)):
            return found.type
    return None


def first_exact(texts: pa.Array | pa.ChunkedArray, *id_types: pa.DataType | None) -> pa.DataType:
    """The first of the types that holds every id exactly, or else that of the text. "007" fits no integer."""
    for id_type in (_plain(id_type) for id_type in id_types if id_type is not None):
        if _is_text(id_type):
            break
        if all(_is_exact(texts[piece], id_type) for piece in disk.pieces(len(texts))):
            return id_type
    return texts.type


def restored(texts: pa.Array, id_type: pa.DataType) -> pa.Array:
    """The ids as values of a type that `first_exact` gave."""
    if id_type == pa.uuid():
        return pa.array([uuid.UUID(text).bytes for text in texts.to_pylist()], id_type)
    if _is_binary(id_type):
        return pa.array([_bytes_of(text) for text in texts.to_pylist()], id_type)
    return texts.cast(id_type)


def _is_exact(texts: pa.Array | pa.ChunkedArray, id_type: pa.DataType) -> bool:
    """Whether each id, once it is restored, would be read as the same text again."""
    try:
        values = restored(texts, id_type)
    except (pa.ArrowException, ValueError):
        return False
    is_number = pa.types.is_integer(id_type) or pa.types.is_floating(id_type)
    if is_number and pc.all(pc.equal(values.cast(texts.type), texts), min_count=0).as_py():
        return True  # far quicker than the general way
    return list(map(text_of, values.to_pylist())) == texts.to_pylist()


def _bytes_of(text: str) -> bytes:
    return _ESCAPED_BYTE.sub(lambda found: bytes([int(found[1], 16)]), text.encode())


def _plain(id_type: pa.DataType) -> pa.DataType:
    """The type without a storage that only some readers take: a dictionary, or views of bytes."""
    if pa.types.is_dictionary(id_type):
        return _plain(id_type.value_type)
    return pa.binary() if pa.types.is_binary_view(id_type) else id_type


def _is_text(id_type: pa.DataType) -> bool:
    return id_type in (pa.string(), pa.large_string(), pa.string_view())


def _is_binary(id_type: pa.DataType) -> bool:
    return id_type in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(id_type)
