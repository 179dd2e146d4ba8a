"""Lists and nested events in a row."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from datamodules.errors import UsageError
from datamodules.options import Column, DataOptions
from datamodules.reading import read_log
from tests.support import clicks

FRAME = clicks(150).sort_values("timestamp").assign(type=lambda frame: np.where(frame.index % 3, "view", "cart"))
LISTS = FRAME.groupby("session_id").agg(list).reset_index()
NESTED = pd.DataFrame(
    [
        {"session_id": name, "events": rows.iloc[::-1, 1:].to_dict("records")}
        for name, rows in FRAME.groupby("session_id")
    ]
)
SAVERS = {
    "frame": lambda frame, path: frame,
    "Polars": lambda frame, path: pl.DataFrame(frame.to_dict("records")),
    "Parquet": lambda frame, path: frame.to_parquet(path) or path,
    "JSON Lines": lambda frame, path: frame.to_json(path, orient="records", lines=True) or path,
}


def fingerprint(source, **options):
    return read_log(source, DataOptions(**options)).events.fingerprint


@pytest.mark.parametrize("form", SAVERS)
@pytest.mark.parametrize("shape", [LISTS, NESTED], ids=["lists", "records"])
def test_events_within_a_row_are_those_of_a_flat_table(tmp_path, small_pieces, form, shape):
    source = SAVERS[form](shape, tmp_path / "log")
    assert fingerprint(source) == fingerprint(FRAME)
    assert fingerprint(source, where=["type=view"]) == fingerprint(FRAME[FRAME["type"] == "view"])
    columns = {"type": Column(kind="categorical")}
    assert read_log(source, columns=columns).events.fingerprint == read_log(FRAME, columns=columns).events.fingerprint


@pytest.mark.parametrize("form", SAVERS)
def test_the_fields_of_a_record_are_columns(tmp_path, form):
    records = [
        {"session": {"id": name}, "about": {"sku": item}, "ts": time} for name, item, time, _ in FRAME.to_numpy()
    ]
    source = SAVERS[form](pd.DataFrame(records), tmp_path / "log")
    assert fingerprint(source, item="about.sku") == fingerprint(FRAME, type="none")


@pytest.mark.parametrize("write", [" ".join, ",".join, "|".join, "; ".join, str, lambda items: str(np.array(items))])
def test_lists_written_as_text(tmp_path, write):
    LISTS[["session_id"]].assign(item_id=LISTS["item_id"].map(write)).to_csv(tmp_path / "log", index=False)
    assert fingerprint(tmp_path / "log") == fingerprint(FRAME, time="none", type="none")


@pytest.mark.parametrize(
    "names", [["New York", "Rio de Janeiro", "Rome"], ["1,234,567", "12", "4,500"], ["1 2", "3 4"]]
)
def test_an_id_of_several_words_is_one_item(names):
    frame = pd.DataFrame({"user": np.arange(60) // 6, "item": np.resize(names, 60)})
    log = read_log(frame)
    assert sorted(log.vocabulary.ids) == sorted(names)
    assert read_log(frame[::7], vocabulary=log.vocabulary).events.items.min() >= 0


def test_an_item_twice_in_a_list_is_no_copy_but_a_row_twice_is():
    frame = pd.DataFrame({"user": [1, 2, 2], "item": [list("aab"), list("cd"), list("cd")], "date": "2024-05-01"})
    log = read_log(frame)
    assert dict(zip(log.sequence_ids, log.events.lengths, strict=True)) == {"1": 3, "2": 2}


def test_lists_of_different_lengths_are_refused():
    uneven = LISTS.assign(timestamp=[*LISTS["timestamp"][:-1], [1700000000]])
    with pytest.raises(UsageError, match=f"'timestamp' on row {len(LISTS)} does not have one value for each item"):
        read_log(uneven)


def test_names_that_may_be_lists_are_asked_about_and_the_answer_is_remembered():
    frame = pd.DataFrame({"user": [1, 2, 3], "product": ["paris rome oslo", "rome bern", "oslo paris"]})
    with pytest.raises(UsageError, match="--item-separator none, or --item-separator space"):
        read_log(frame)
    assert len(read_log(frame, DataOptions(item_separator="none")).vocabulary) == 3
    log = read_log(frame, DataOptions(item_separator="space"))
    later = read_log(frame[:1].assign(product="rome new"), log.options, vocabulary=log.vocabulary)
    assert later.events.items.tolist() == log.vocabulary.encode(["rome", "new"]).tolist()


def test_items_in_quotes_may_hold_the_separator():
    items = ["Bob's Film, The", 'A "B"', "c"]
    log = read_log(pd.DataFrame({"user": [1], "item": [str(items)]}))
    assert log.vocabulary.ids[log.events.items].tolist() == items


def test_padding_is_no_item():
    padded = LISTS[["session_id"]].assign(item_id=[[*items, *["0"] * (40 - len(items))] for items in LISTS["item_id"]])
    with pytest.raises(UsageError, match="--where 'item_id!=0'"):
        read_log(padded)
    assert fingerprint(padded, where=["item_id!=0"]) == fingerprint(FRAME, time="none", type="none")


def test_a_plain_item_column_beats_a_list_of_records():
    shown = FRAME.rename(columns={"item_id": "sku"}).assign(shown=[[{"item_id": "x", "ts": 1}]] * len(FRAME))
    assert fingerprint(shown) == fingerprint(FRAME)
    assert list(read_log(shown, DataOptions(item="shown.item_id")).vocabulary.ids) == ["x"]
    assert fingerprint(NESTED, item="events.item_id") == fingerprint(FRAME)


@pytest.mark.parametrize("baskets", [["7"] * 19 + ["7|8"], ["1 2", "3 4"], ["[7]"] * 19 + ["[7, 8]"]])
def test_a_basket_shares_its_rows_time(baskets):
    frame = pd.DataFrame({"user": range(len(baskets)), "item_ids": baskets, "date": "2024-05-01 09:30"})
    events = read_log(frame).events
    assert events.lengths.max() == 2 and set(events.times) == {pd.Timestamp("2024-05-01 09:30").value}


def test_queries_may_write_their_lists_in_another_way():
    log = read_log(pd.DataFrame({"user": [1, 2], "item": ["7 3 12", "3 7"]}))
    for cell in ("[7, 3]", "7|3", "7 3"):
        later = read_log(pd.DataFrame({"user": [1], "item": [cell]}), log.options, vocabulary=log.vocabulary)
        assert log.vocabulary.ids[later.events.items].tolist() == ["7", "3"]


def test_coordinates_are_not_split_unasked():
    with pytest.raises(UsageError, match="--item-separator none"):
        read_log(pd.DataFrame({"user": 1, "item": ["(3, 4)", "(3, 5)"]}))


def test_an_unused_list_may_have_gaps():
    assert fingerprint(LISTS.assign(page=[*LISTS["type"][:-1], ["view"]])) == fingerprint(FRAME)


def test_a_list_of_types_with_gaps_gives_its_row_no_types():
    untyped = FRAME.assign(type=FRAME["type"].mask(FRAME["session_id"] == LISTS["session_id"].iloc[-1]))
    assert fingerprint(LISTS.assign(type=[*LISTS["type"][:-1], ["view"]])) == fingerprint(untyped)
