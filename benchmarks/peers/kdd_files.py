"""The KDD Cup's files as the peers read them: by Arrow, with ids taken as integers."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv


def read(folder: str, pattern: str, *columns: str) -> list[np.ndarray]:
    options = csv.ReadOptions(column_names=columns)
    tables = [csv.read_csv(path, options) for path in sorted(Path(folder).rglob(pattern))]
    return [column.to_numpy() for column in pa.concat_tables(tables).columns]
