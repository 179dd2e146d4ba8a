"""Several files as one log."""

import subprocess
import sys
import uuid

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest

import cli
import nextstop
from datamodules.errors import UsageError
from datamodules.reading import read_log
from tests.support import ROOT, clicks

FRAME = clicks(120)
WHOLE = read_log(FRAME).events.fingerprint


@pytest.fixture
def days(tmp_path):
    """The log in three files, whose names sort wrongly as text."""
    paths = [tmp_path / "days" / f"day-{number}.csv" for number in (2, 9, 10)]
    paths[0].parent.mkdir()
    size = len(FRAME) // 3 + 1
    for number, path in enumerate(paths):
        FRAME[number * size : (number + 1) * size].to_csv(path, index=False)
    return paths


def test_a_folder_a_glob_and_a_list_are_the_whole_log(days):
    folder = days[0].parent
    (folder / "_temporary").mkdir()
    FRAME.assign(item_id="unfinished").to_csv(folder / "_temporary" / "day-1.csv")
    for source in (folder, str(folder / "day-*.csv"), str(folder.parent / "**" / "*.csv"), days, [folder, days[0]]):
        log = read_log(source)
        assert (log.events.fingerprint, log.notes) == (WHOLE, [])


def test_every_data_flag_counts(days, tmp_path, capsys):
    flags = [word for path in days for word in ("--data", str(path))]
    assert cli.main(["fit", "--model", "popularity", "--out", str(tmp_path / "run"), *flags]) == 0
    assert f"day-2.csv and 2 more: {len(FRAME):,} events" in capsys.readouterr().err
    run = nextstop.load(tmp_path / "run")
    assert run.recommend(days).equals(run.recommend(days[0].parent))
    assert cli.main(["recommend", "--run", str(run.path), "--data", f"{days[0].parent}/*", "--out", str(days[1])]) == 2
    assert "would replace the input" in capsys.readouterr().err


def test_exports_that_overlap_count_once(days):
    FRAME[:50].to_csv(days[0].with_name("day-11.csv"), index=False)
    log = read_log(days[0].parent)
    assert log.events.fingerprint == WHOLE
    assert log.notes == ["Dropped 50 rows logged twice, the first on line 2 of day-11.csv."]


def test_the_names_of_folders_are_columns(tmp_path):
    FRAME.to_parquet(tmp_path / "log", partition_cols=["session_id"])
    assert read_log(tmp_path / "log").events.fingerprint == WHOLE


def test_one_file_settles_the_order_of_day_and_month_for_all(tmp_path):
    for name, day in (("a", "01/01/2024"), ("b", "01/02/2024"), ("c", "13/02/2024")):
        (tmp_path / f"{name}.csv").write_text(
            "user,item,date\n" + "".join(f"{n},{name},{day}\n" for n in range(11_000))
        )
    times = read_log(tmp_path).events.times[:3]
    assert times.tolist() == [pd.Timestamp(day).value for day in ("2024-01-01", "2024-02-01", "2024-02-13")]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("item_id,title\n1,a\n", "z.csv has no column 'session_id'"),
        ("session_id,item_id\n1,a\n", "z.csv has no column 'timestamp'"),
        ("session_id,item_id,timestamp\n1,a,5\n", "line 2 of z.csv is another kind of time"),
        ("session_id,item_id,timestamp\n1,a,5,6\n", "z.csv: Line 2 has more fields"),
    ],
)
def test_a_file_that_does_not_belong_is_named(days, body, message):
    days[0].with_name("z.csv").write_text(body)
    with pytest.raises(UsageError, match=message):
        read_log(days[0].parent)


def test_paths_that_hold_nothing(tmp_path):
    for source, message in (
        (tmp_path / "a.csv", "No such file"),
        (tmp_path, "no data file"),
        (tmp_path / "*", "No file"),
    ):
        with pytest.raises(UsageError, match=message):
            read_log(source)
    with pytest.raises(UsageError, match=r"\.collect\(\)"):
        read_log(pl.from_pandas(FRAME).lazy())


def test_uuids_are_their_text_and_come_back_as_they_came(tmp_path):
    uuids = FRAME.assign(
        **{name: FRAME[name].map(lambda text: uuid.uuid5(uuid.NAMESPACE_OID, text)) for name in FRAME.columns[:2]}
    )
    pyarrow.parquet.write_table(pa.table({name: pa.array(uuids[name].tolist()) for name in uuids}), tmp_path / "log")
    as_text = read_log(uuids.astype(str)).events.fingerprint
    for source in (tmp_path / "log", pyarrow.parquet.read_table(tmp_path / "log"), uuids):
        assert read_log(source).events.fingerprint == as_text
        found = nextstop.fit("popularity", source, split="none", quiet=True).recommend(source, 1)
        assert found["sequence_id"].isin(uuids["session_id"]).all() and found["item_id"].isin(uuids["item_id"]).all()


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_whole_numbers_come_back_from_any_frame(convert):
    numbers = FRAME.assign(**{name: FRAME[name].str[1:].astype(int) for name in FRAME.columns[:2]})
    found = nextstop.fit("popularity", convert(numbers), split="none", quiet=True).recommend(convert(numbers), 1)
    assert len(found.merge(numbers[["item_id"]].drop_duplicates())) == len(found) == numbers["session_id"].nunique()
    assert set(found["sequence_id"]) == set(numbers["session_id"])


def test_a_run_may_lie_beside_its_data(days):
    folder = days[0].parent
    nextstop.fit("popularity", folder, out=folder / "run", quiet=True)
    assert read_log(folder).events.fingerprint == WHOLE


def test_a_full_disk_is_named(days):
    limited = f"ulimit -f 1; exec {sys.executable} {ROOT / 'cli.py'} inspect --data {days[0]}"
    done = subprocess.run(["bash", "-c", limited], capture_output=True, text=True)
    assert done.returncode == 2 and "set TMPDIR" in done.stderr
