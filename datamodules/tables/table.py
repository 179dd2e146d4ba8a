"""A table in any number of files, or in a frame. It is read in pieces, and only the columns that are asked for."""

import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import pandas as pd
import pyarrow as pa

from datamodules.errors import UsageError
from datamodules.tables.archives import unpack
from datamodules.tables.column_roles import listed, normalised
from datamodules.tables.files import file_part
from datamodules.tables.frames import arrow_part, frame_part
from datamodules.tables.headers import HEAD_ROWS, Expected
from datamodules.tables.part import NoRows, Part, is_list_type, plain_type
from datamodules.tables.sequence_lines import LINES
from datamodules.tables.sources import DataSource, files_in, is_frame, partitions_of, paths_of
from datamodules.tables.text import about
from datamodules.tables.values import text_of
from datamodules.utils import disk

HEAD_SIZE = 20_000


class Table:
    """Parts, one below the other. Their columns are matched by name."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.columns = list(parts[0].names)
        for part in parts[1:]:
            known = set(map(normalised, self.columns))
            self.columns += [name for name in part.names if normalised(name) not in known]
        self._small_parts: dict[int, pd.DataFrame] = {}
        """Those that were read whole for the head, by their number."""

    @property
    def form(self) -> str:
        forms = " and ".join(dict.fromkeys(part.form for part in self.parts))
        return forms if len(self.parts) == 1 else f"{len(self.parts):,} files, {forms}"

    @property
    def is_lines(self) -> bool:
        """Whether it was made of lines `id item item ...`."""
        return all(part.form == LINES for part in self.parts)

    @property
    def numbered(self) -> bool:
        """Whether no header was found, so that the columns are 1, 2 and so on."""
        return self.parts[0].numbered

    @property
    def notes(self) -> list[str]:
        """On the lines that were passed over. They are complete once the table has been read to its end."""
        notes = (f"{part.name}: {note}" if part.name else note for part in self.parts for note in part.notes)
        first, *others = self.parts
        unlike = [part for part in others if set(map(normalised, part.names)) != set(map(normalised, first.names))]
        remarks = [f"{part.name} has other columns than {first.name}. Both are read." for part in unlike[:1]]
        return [*remarks, *dict.fromkeys(notes)]

    @cached_property
    def head(self) -> pd.DataFrame:
        """The first rows, by which the columns are judged."""
        pieces: list[pd.DataFrame] = []
        for number, part in enumerate(self.parts):
            size = disk.PIECE if part.is_small else min(HEAD_SIZE, disk.PIECE)
            with about_file(part.name):
                own = list(islice(part.read(list(range(len(part.names))), size), 2 if part.is_small else 1))
            if part.is_small and len(own) == 1:
                self._small_parts[number] = own[0]
            pieces += [_named(piece[:HEAD_SIZE], part, self.columns) for piece in own if len(piece)]
            if sum(map(len, pieces)) >= HEAD_SIZE / 2:
                break
        return _stacked(pieces)

    def pieces(self, names: Iterable[str], size: int | None = None) -> Iterator[pd.DataFrame]:
        """These columns, a piece of one file at a time. A column that a file lacks is empty there."""
        wanted = set(names)
        columns = [name for name in self.columns if name in wanted]
        for number, part in enumerate(self.parts):
            positions = [position for position in _positions(part, columns) if position is not None]
            with about_file(part.name):
                small = self._small_parts.get(number)
                pieces = part.read(positions or [0], size or disk.PIECE) if small is None else [small]
                yield from (_named(piece, part, columns) for piece in pieces if len(piece))

    def frame(self, names: Iterable[str] | None = None) -> pd.DataFrame:
        """These columns, or all, whole in memory."""
        return _stacked(list(self.pieces(self.columns if names is None else names)))

    def has_everywhere(self, name: str) -> bool:
        """Whether every file has this column."""
        return all(_positions(part, [name]) != [None] for part in self.parts)

    def require(self, names: Collection[str]) -> None:
        """Refuses a table in which some file lacks one of these columns."""
        for part in self.parts:
            for name in names:
                if _positions(part, [name]) == [None]:
                    raise UsageError(
                        f"{part.name} has no column {name!r}, as other files do, but {listed(part.names, 8)}. "
                        "Name only the files of the log, as in 'events-*.csv', after unpacking any archive."
                    )

    def type_of(self, name: str) -> pa.DataType | None:
        """The type of a column's single values. None where the file has only text, or the column a mixture."""
        part = self.parts[0]
        (position,) = _positions(part, [name])
        if part.is_text or part.types is None or position is None:
            return None
        kind = plain_type(part.types[position])
        while is_list_type(kind) or pa.types.is_dictionary(kind):
            kind = kind.value_type
        return None if kind == pa.null() else kind

    def no_header(self, advice: str) -> UsageError:
        """The error for a table without a known header. It quotes the fullest of the first rows."""
        head = self.head.head(HEAD_ROWS)
        fullest = head.iloc[int(head.notna().sum(axis=1).argmax())].dropna()
        start = listed(map(text_of, fullest))
        return UsageError(f"No column has a usual name. The table starts with {start}. {advice}")


@contextmanager
def open_table(
    source: DataSource, names: Collection[str] = (), *, lines: bool = False, by_number: bool = False
) -> Iterator[Table]:
    """The table below the row that holds most of `names`. If none holds any, the columns are numbered from 1.

    `Expected` describes the other arguments.
    """
    if is_frame(source):
        yield Table([frame_part(source) if isinstance(source, pd.DataFrame) else arrow_part(source)])
        return
    expected = Expected(frozenset(map(normalised, names)) - {""}, lines, by_number)
    with tempfile.TemporaryDirectory(prefix="nextstop-") as scratch:
        yield Table(_parts_of(paths_of(source), expected, Path(scratch)))


def _parts_of(paths: list[Path], expected: Expected, scratch: Path) -> list[Part]:
    """A part for each file that is not empty. A file that is named twice is read once."""
    files: dict[Path, tuple[Path, Path]] = {}
    for path in paths:
        found = files_in(path)
        if not found:
            raise UsageError(f"There is no data file in {path}." if path.is_dir() else f"No file matches {path}.")
        files |= {file.resolve(): (file, path) for file in found}

    with_several = len(files) > 1
    folder = os.path.commonpath([file.absolute().parent for file, _ in files.values()])
    members = []
    for file, given in files.values():
        name = file.absolute().relative_to(folder)
        with about_file(str(name) if with_several else ""):
            for inner_name, path in unpack(file, scratch):
                label = str(name / inner_name if with_several else inner_name)
                members.append((label, path, partitions_of(file / inner_name, given)))
    if len(members) == 1:
        _, path, partitions = members[0]
        return [_with_constants(file_part(path, expected, scratch), partitions)]

    parts = []
    for label, path, partitions in members:
        with suppress(NoRows), about_file(label):
            parts.append(_with_constants(replace(file_part(path, expected, scratch), name=label), partitions))
    if not parts:
        raise NoRows
    return parts


def _with_constants(part: Part, constants: dict[str, str]) -> Part:
    """The part with a further column for each of these values."""
    added = {name: value for name, value in constants.items() if name not in part.names}
    if not added or part.numbered:
        return part
    width = len(part.names)
    values = dict(enumerate(added.values(), width))

    def read(positions: list[int], size: int) -> Iterator[pd.DataFrame]:
        for piece in part.read([position for position in positions if position < width] or [0], size):
            columns = {position: values[position] if position in values else piece[position] for position in positions}
            yield pd.DataFrame(columns, piece.index)

    types = part.types and [*part.types, *[pa.null()] * len(added)]
    return replace(part, names=[*part.names, *added], read=read, types=types)


def about_file(name: str) -> AbstractContextManager[None]:
    """Names the file in an error, if it is one of several."""
    return about(name) if name else nullcontext()


def _positions(part: Part, names: Iterable[str]) -> list[int | None]:
    """Where the part has each of these columns. An exact name beats a normalised one, and no column is taken twice."""
    by_name: dict[str, list[int]] = {}
    for position, own in enumerate(part.names):
        by_name.setdefault(normalised(own), []).append(position)
    positions: list[int | None] = []
    for name in names:
        alike = by_name.get(normalised(name), [])
        alike.sort(key=lambda position: part.names[position] != name)
        positions.append(alike.pop(0) if alike else None)
    return positions


def _named(piece: pd.DataFrame, part: Part, names: list[str]) -> pd.DataFrame:
    """A piece of the part under the table's names. Where there are several files, its index names this one."""
    positions = [-1 if position is None else position for position in _positions(part, names)]
    piece = piece.reindex(columns=positions).set_axis(names, axis=1)
    return piece.rename_axis(f"{piece.index.name} of {part.name}") if part.name else piece


def _stacked(pieces: list[pd.DataFrame]) -> pd.DataFrame:
    if not pieces:
        raise NoRows
    if len(pieces) == 1:
        return pieces[0]
    whole = pd.concat(pieces)
    return whole if whole.index.name else whole.set_axis(pd.RangeIndex(1, len(whole) + 1, name="row"))
