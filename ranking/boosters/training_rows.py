"""What the boosters learn from: each retrieved target, with negatives drawn from its query's other candidates."""

from dataclasses import dataclass

import numpy as np

from datamodules.events import Arrays
from datamodules.utils import disk
from datamodules.utils.arrays import offsets_of, pick, prefixed, section

EVERY_SAMPLE = -1


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """A row a candidate. A query's rows are adjacent, and its target is the first."""

    columns: Arrays
    samples: np.ndarray
    """The sample that a negative belongs to. A target is in EVERY_SAMPLE."""
    logit_offsets: np.ndarray
    """Minus the log of a row's probability of being drawn. Added to scores in training, it undoes that bias."""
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
        """The targets, with the negatives of one sample."""
        rows = self.labels | (self.samples == number)
        if rows.all():
            return self
        return TrainingRows(pick(self.columns, rows), self.samples[rows], self.logit_offsets[rows], self.rare[rows])

    def arrays(self) -> dict[str, np.ndarray]:
        """The rows as named arrays, which `of` reads back."""
        return prefixed("columns", self.columns) | {
            "samples": self.samples,
            "logit_offsets": self.logit_offsets,
            "rare": self.rare,
        }

    @classmethod
    def of(cls, arrays: Arrays) -> "TrainingRows":
        return cls(section("columns", arrays), arrays["samples"], arrays["logit_offsets"], arrays["rare"])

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
        samples = np.concatenate([np.empty(0, np.int32), *(part.samples for part in parts)])
        logit_offsets = np.concatenate([np.empty(0, np.float32), *(part.logit_offsets for part in parts)])
        rare = np.concatenate([np.empty(0, bool), *(part.rare for part in parts)])
        return cls(columns, samples, logit_offsets, rare)
