"""What `recommend` gives back: the types of its ids, and word of short lists."""

import datetime as dt
import uuid
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest

import nextstop
from datamodules.results.id_types import first_exact, name_of, type_named
from tests.support import clicks, command

TEXTS = clicks(40, 12)
NUMBERS = TEXTS.assign(session_id=TEXTS["session_id"].str[1:].astype(int), item_id=TEXTS["item_id"].str[1:].astype(int))
KINDS = {
    "integers": lambda number: number + 2**60,
    "floats": lambda number: number / 2 + 10**12,
    "text": lambda number: f"{number:03}",
    "UUIDs": lambda number: uuid.UUID(int=number * 10**30),
    "bytes": lambda number: b"\xff" + str(number).encode(),
    "dates": lambda number: dt.date(2020, 1, 1) + dt.timedelta(number),
    "decimals": lambda number: Decimal(f"{number}.50"),
}


@pytest.fixture(scope="module")
def numbered():
    return nextstop.fit("transitions", NUMBERS, quiet=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("as_file", [False, True])
def test_recommendations_merge_with_their_input(kind, as_file, tmp_path):
    data = frame = NUMBERS.assign(**NUMBERS[["session_id", "item_id"]].map(KINDS[kind]))
    if as_file:
        data = tmp_path / "log.parquet"
        frame.to_parquet(data)
        frame = pd.read_parquet(data)
    run = nextstop.load(nextstop.fit("transitions", data, out=tmp_path / "run", quiet=True).path)
    run.top_lists(data, 1).write(tmp_path / "lists.parquet")
    for lists in (run.recommend(data, 1), pd.read_parquet(tmp_path / "lists.parquet")):
        assert len(lists.merge(frame, left_on="sequence_id", right_on="session_id")) == len(frame)
        assert len(lists.merge(frame[["item_id"]].drop_duplicates())) == len(lists)
    assert set(run.recommend([[]])["item_id"]) <= set(frame["item_id"])


def test_items_take_the_type_of_the_queries_or_else_the_runs(numbered, tmp_path):
    NUMBERS.to_csv(tmp_path / "log.csv", index=False)
    from_text = nextstop.fit("transitions", tmp_path / "log.csv", quiet=True)
    for run, data, types in [
        (numbered, NUMBERS.astype({"item_id": str}), ["int64", "str"]),
        (numbered, tmp_path / "log.csv", ["str", "int64"]),
        (numbered, ["1"], ["str", "int64"]),
        (numbered, {7: [1]}, ["int64", "int64"]),
        (numbered, {7: [1], "a": [2]}, ["str", "int64"]),
        (from_text, NUMBERS.astype({"item_id": float}), ["int64", "float64"]),
        (from_text, [1], ["str", "int64"]),
        (from_text, {7.0: ["1"]}, ["float64", "str"]),
    ]:
        assert run.recommend(data, 1).dtypes[["sequence_id", "item_id"]].tolist() == types


@pytest.mark.parametrize(
    ("text", "id_type"),
    [("007", pa.int64()), ("300", pa.int8()), ("1.50", pa.float64()), (str(2**53 + 1), pa.float64()), ("a", pa.uuid())],
)
def test_ids_that_a_type_would_change_stay_text(text, id_type, small_pieces):
    assert first_exact(pa.array(["1"] * 200 + [text]), id_type) == pa.string()


@pytest.mark.parametrize(
    "id_type", [pa.uint8(), pa.float32(), pa.binary(16), pa.large_binary(), pa.timestamp("us", "Europe/Paris")]
)
def test_a_type_is_remembered_by_its_name(id_type):
    assert type_named(name_of(id_type)) == id_type
    assert type_named(name_of(pa.dictionary(pa.int8(), id_type))) == id_type


def test_short_and_empty_lists_are_counted(tmp_path):
    run = nextstop.fit("transitions", NUMBERS, repeats="exclude", quiet=True)
    told = []
    lists = run.recommend({"all": list(range(12)), "most": list(range(10)), "one": [0]}, 5, tell=told.append)
    assert lists["sequence_id"].value_counts().to_dict() == {"one": 5, "most": 2}
    assert told == ["2 of 3 lists are shorter than 5, and 1 of them empty: no other item may be offered."]
    run.recommend([0], 11, tell=told.append)
    assert len(told) == 1
    assert (
        "1 of 1 lists are shorter than 20:" in command("recommend", "--run", run.path, "--history", 0, "--k", 20).stderr
    )
