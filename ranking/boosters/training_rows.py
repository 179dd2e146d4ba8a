"""What the boosters learn from: each retrieved target, with negatives drawn from its query's other candidates."""

from dataclasses import dataclass, fields

import numpy as np

from datamodules.events import Arrays
from datamodules.utils.arrays import offsets_of, pick, prefixed, section

EVERY_SAMPLE = -1


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """A row a candidate. A query's rows are adjacent, and its target is the first."""

    columns: Arrays
    samples: np.ndarray
    """The sample that a negative belongs to. A target is in EVERY_SAMPLE."""
    offsets: np.ndarray
    """Minus the log of a row's chance to be drawn. Added to scores in training, it undoes the sampling's bias."""
    rare: np.ndarray
    """Whether the target of the row's query is rare."""

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def labels(self) -> np.ndarray:
        return self.samples == EVERY_SAMPLE

    @property
    def bounds(self) -> np.ndarray:
        """Where each query's rows begin, and where the last one's end."""
        return np.append(np.flatnonzero(self.labels), len(self))

    def sample(self, number: int) -> "TrainingRows":
        rows = self.labels | (self.samples == number)
        if rows.all():
            return self
        return TrainingRows(pick(self.columns, rows), self.samples[rows], self.offsets[rows], self.rare[rows])

    def arrays(self) -> dict[str, np.ndarray]:
        return prefixed("columns", self.columns) | {field.name: getattr(self, field.name) for field in fields(self)[1:]}

    @classmethod
    def of(cls, arrays: Arrays) -> "TrainingRows":
        return cls(section("columns", arrays), *(arrays[field.name] for field in fields(cls)[1:]))

    @classmethod
    def join(cls, parts: list["TrainingRows"]) -> "TrainingRows":
        """A column that a part lacks is NaN there."""
        starts = offsets_of(np.array([len(part) for part in parts], np.int64))
        names = sorted({name for part in parts for name in part.columns})
        columns = {name: np.full(starts[-1], np.nan, np.float32) for name in names}
        for start, part in zip(starts, parts, strict=False):
            for name, values in part.columns.items():
                columns[name][start : start + len(part)] = values
        empty = cls({}, np.empty(0, np.int32), np.empty(0, np.float32), np.empty(0, bool))
        rest = (np.concatenate([getattr(part, field.name) for part in [empty, *parts]]) for field in fields(cls)[1:])
        return cls(columns, *rest)
