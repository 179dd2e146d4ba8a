"""What the boosters learn from: each retrieved target, with negatives drawn from its query's other candidates."""

from dataclasses import dataclass

import numpy as np

from datamodules.events import Arrays
from datamodules.utils import disk
from datamodules.utils.arrays import offsets_of, pick, prefixed, section

EVERY_SAMPLE = -1
DTYPES = {"samples": np.int32, "starts": bool, "logit_offsets": np.float32, "weights": np.float32, "rare": bool}
"""Of the fields beside the columns."""


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """A row a candidate. A query's rows are adjacent, and its targets come first."""

    columns: Arrays
    samples: np.ndarray
    """The sample that a negative belongs to. A target is in EVERY_SAMPLE."""
    starts: np.ndarray
    """Mask of each query's first row."""
    logit_offsets: np.ndarray
    """Minus the log of a row's probability of being drawn. Added to scores in training, it undoes that bias."""
    weights: np.ndarray
    """What a target of the row's query is worth to the metric."""
    rare: np.ndarray
    """Whether the first target of the row's query is rare."""

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def labels(self) -> np.ndarray:
        return self.samples == EVERY_SAMPLE

    @property
    def bounds(self) -> np.ndarray:
        """Where each query's rows begin, and where the last one's end."""
        return np.append(np.flatnonzero(self.starts), len(self))

    def sample(self, number: int) -> "TrainingRows":
        """The targets, with the negatives of one sample."""
        rows = self.labels | (self.samples == number)
        if rows.all():
            return self
        return TrainingRows.of(pick(self.arrays(), rows))

    def arrays(self) -> dict[str, np.ndarray]:
        """The rows as named arrays, which `of` reads back."""
        return prefixed("columns", self.columns) | {name: getattr(self, name) for name in DTYPES}

    @classmethod
    def of(cls, arrays: Arrays) -> "TrainingRows":
        return cls(section("columns", arrays), **{name: arrays[name] for name in DTYPES})

    @classmethod
    def join(cls, parts: list["TrainingRows"]) -> "TrainingRows":
        """The parts' rows, one after another. A column that a part lacks is NaN there."""
        starts = offsets_of(np.array([len(part) for part in parts], np.int64))
        names = sorted({name for part in parts for name in part.columns})
        matrix = disk.zeros(len(names), np.float32, (int(starts[-1]),))
        columns = dict(zip(names, matrix, strict=True))
        for start, part in zip(starts, parts, strict=False):
            for name, values in columns.items():
                values[start : start + len(part)] = part.columns.get(name, np.nan)
        # The empty arrays give the types when there are no parts.
        fields = {
            name: np.concatenate([np.empty(0, dtype), *(getattr(part, name) for part in parts)])
            for name, dtype in DTYPES.items()
        }
        return cls(columns, **fields)
