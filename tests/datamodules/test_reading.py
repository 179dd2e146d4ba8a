"""From rows to a log: order, trips, side columns, and what a run remembers."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from datamodules.errors import UsageError
from datamodules.logs.from_lists import queries_from_lists
from datamodules.logs.log import MAX_SEQUENCE_LENGTH
from datamodules.options import TIME, USER, Column, DataOptions
from datamodules.reading import read_log
from datamodules.utils.hashing import keys_of
from datamodules.vocabulary import NO_ITEM
from nextstop.commands.inspect import audit

COLUMNS = {
    TIME: Column(kind="time", known=True),
    "device": Column(kind="categorical", known=True),
    "price": Column(kind="numeric"),
    "look": Column(kind="vector"),
}

ids = st.text(st.characters(exclude_categories=["C"]), min_size=1, max_size=5).map(str.strip).filter(bool)
rows = st.lists(st.tuples(st.sampled_from(["1", "01", "NA", "東京"]), ids, st.integers(0, 9)), min_size=1, max_size=25)
# A late event gives every user two times. Where most have one, a row that comes again is a return and no copy.
rows = rows.map(lambda own: own + [(user, "last", 10) for user in sorted({user for user, _, _ in own})])
seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)


def table(*rows, names="user item time"):
    return pd.DataFrame(rows, columns=names.split())


def sequences(log):
    items = np.split(log.vocabulary.ids[log.events.items], log.events.offsets[1:-1])
    return dict(zip(log.sequence_ids, map(list, items), strict=True))


def plainly(rows, gap=None):
    rows = [(user, unicodedata.normalize("NFC", item), time) for user, item, time in rows]
    result = {}
    for user in {user for user, _, _ in rows}:
        trip, before = 1, None
        for _, item, time in sorted((row for row in dict.fromkeys(rows) if row[0] == user), key=lambda row: row[2]):
            trip += gap is not None and before is not None and time - before > gap
            result.setdefault(user if gap is None else f"{user}_{trip}", []).append(item)
            before = time
    return result


@seeded
@given(rows, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
@example(rows=[("1", "\U0002f800", 0), ("1", "e\u0301", 1)], separator=",", encoding="utf-8")  # not in normal form
def test_any_ids_come_back_in_order_of_time_then_row(tmp_path_factory, rows, separator, encoding):
    path = tmp_path_factory.mktemp("log") / "log.csv"
    table(*rows).to_csv(path, index=False, sep=separator, encoding=encoding)
    log = read_log(path, DataOptions(predict="event"))
    assert sequences(log) == plainly(rows)
    assert log.events.keys.tolist() == sorted(keys_of(log.sequence_ids))


@seeded
@given(rows, st.integers(0, 4))
def test_trips_are_cut_at_longer_pauses(rows, gap):
    log = read_log(table(*rows), DataOptions(session_gap=str(gap), predict="event"))
    assert sequences(log) == plainly(rows, gap)
    assert log.events.schema.trips
    assert log.events.traits[USER].tolist() == keys_of([name.rpartition("_")[0] for name in log.sequence_ids]).tolist()


@seeded
@given(rows, st.randoms())
def test_without_ties_the_order_of_rows_is_nothing(rows, random):
    rows = [(user, item, place) for place, (user, item, _) in enumerate(rows)]
    shuffled = random.sample(rows, len(rows))
    assert read_log(table(*rows)).events.fingerprint == read_log(table(*shuffled)).events.fingerprint


def test_a_gap_takes_its_unit_from_the_columns_name_or_a_flag():
    frame = table((1, "a", 0), (1, "b", 360), (1, "c", 721), names="user item minute")
    expected = {"1_1": ["a", "b"], "1_2": ["c"]}
    assert sequences(read_log(frame, DataOptions(time="minute", session_gap="6h"))) == expected
    frame = frame.rename(columns={"minute": "time"})
    assert sequences(read_log(frame, DataOptions(time_unit="m", session_gap="6h"))) == expected
    with pytest.raises(UsageError, match="--time-unit"):
        read_log(frame, DataOptions(session_gap="6h"))
    with pytest.raises(UsageError, match="needs a unit"):
        read_log(frame.assign(time="2024-01-01"), DataOptions(session_gap="6"))


@pytest.mark.parametrize("first", [0, 1_700_000_000])
def test_a_given_time_scale_is_in_the_unit_that_the_times_are_written_in(first):
    events = read_log(table((1, "a", first), (1, "b", first + 30))).events
    assert events.time_scale(30, 1) == events.time_scale(None, 1)


def test_a_session_column_beats_a_user_column():
    frame = table((1, "s", "a"), (1, "t", "b"), (None, "u", "c"), (None, "v", "c"), names="UserID SessionId Item")
    assert set(read_log(frame).sequence_ids) == set("stuv")
    assert len(set(read_log(frame, DataOptions(user="user id")).events.traits[USER])) == 3


@pytest.mark.parametrize(("name", "values"), [("timeframe", [9, 10, 1]), ("time", ["9:05 AM", "1:00 PM", "12:30 AM"])])
def test_a_second_column_orders_the_events_of_one_date(name, values):
    frame = table((1, "c", "2024-01-02"), (1, "d", "2024-01-02"), (1, "b", "2024-01-02"), names="user item date")
    frame = pd.concat(
        [frame.assign(**{name: values}), frame[:1].assign(item="a", date="2024-01-01", **{name: values[1]})]
    )
    assert sequences(read_log(frame)) == {"1": list("abcd")}
    assert sequences(read_log(frame, DataOptions(time="none"))) == {"1": list("cdba")}


def test_where():
    frame = table((1, "a", "view"), (1, "b", "buy"), (1, "c", "cart"), names="user item event")
    assert sequences(read_log(frame, DataOptions(where=["Event=view", "event=cart"]))) == {"1": ["a", "c"]}
    with pytest.raises(UsageError, match="The values are 'view', 'buy', 'cart'"):
        read_log(frame, DataOptions(where=["event=click"]))


def test_ids_that_a_float_has_rounded_are_refused():
    with pytest.raises(UsageError, match="too large to be an exact id"):
        read_log(table((1, 2.0**60, 1)))
    assert "rounded ids in 'item'" in read_log(table((1, "1.23457E+19", 1))).notes[0]


def test_a_robots_sequence_is_cut_and_counted():
    size = 1_000_000
    log = read_log(pd.DataFrame({"user": "robot", "item": np.arange(size) % 50_000}))
    assert sequences(log)["robot"] == [str(item) for item in range(50_000 - MAX_SEQUENCE_LENGTH, 50_000)]
    assert log.events.times[0] == 0
    assert f"{size - MAX_SEQUENCE_LENGTH:,}" in audit(log)["notes"]


def test_a_run_reads_later_files_with_its_own_names_or_the_usual_ones(tmp_path):
    options = DataOptions(sequence="who", item="what", time="when", where=["kind=x"])
    fitted = read_log(
        table((1, "a", "13/01/2024", "x"), (1, "b", "14/01/2024", "x"), names="who what when kind"), options
    )
    (tmp_path / "lines").write_text("9 b new a\n")
    own = table((9, "a", "01/03/2024"), (9, "new", "02/02/2024"), (9, "b", "03/01/2024"), names="who what when")
    for later in (own, table((9, "b", 1), (9, "new", 2), (9, "a", 3)), tmp_path / "lines"):
        log = read_log(later, fitted.options, vocabulary=fitted.vocabulary, remembered=DataOptions.model_fields)
        assert log.events.items.tolist() == fitted.vocabulary.encode(["b", "new", "a"]).tolist()
        assert (log.events.items[1], log.events.n_items) == (NO_ITEM, 2)
    with pytest.raises(UsageError, match="no column 'who'"):
        read_log(table((9, "b", 1)), options)


@pytest.fixture
def sided():
    return table(
        ("u", 7, "2024-01-02", "phone", "2,5", "[1, 2]"),
        ("u", 8, "2024-01-01", None, None, None),
        ("u", None, "2024-01-03", "desk", None, None),
        ("v", 7, "2024-01-01", "desk", "1", "3 4"),
        ("w", None, "2024-01-05", "phone", None, None),
        names="user item time Device price look",
    )


def test_a_last_row_without_an_item_is_the_coming_event(sided):
    log = read_log(sided, columns=COLUMNS)
    assert sequences(log) == {"u": ["8", "7"], "v": ["7"]}
    assert dict(zip(log.query_ids, log.queries.history.lengths, strict=True)) == {"u": 2, "w": 0}
    query = log.queries.take(np.flatnonzero(log.query_ids == "u"))
    assert {name: values.tolist() for name, values in query.coming.items()} == {
        TIME: [pd.Timestamp("2024-01-03").value],
        "device": keys_of(["desk"]).tolist(),
    }
    np.testing.assert_array_equal(query.history.columns["price"], [np.nan, 2.5])
    assert query.history.columns["look"].tolist() == [[0, 0], [1, 2]]
    assert sorted(read_log(sided).query_ids) == ["u", "v"]
    with pytest.raises(UsageError, match="no column 'price'"):
        read_log(sided.drop(columns="price"), columns=COLUMNS)


def test_lists_are_converted_as_a_table_is(sided):
    log = read_log(sided, DataOptions(user="user"), COLUMNS)
    expected = log.queries.take(np.flatnonzero(log.query_ids == "u"))
    queries = queries_from_lists(
        [[7, "8"]],
        log.vocabulary,
        log.events.schema,
        times=[["2024-01-02", "2024-01-01T00:00Z"]],
        fields={"device": [["phone", None]], "price": [[2.5, None]], "look": [[[1, 2], None]]},
        coming={TIME: [1704240000], "device": ["desk"]},
        users=["u"],
    )
    assert queries.history.schema == expected.history.schema
    np.testing.assert_equal(queries.history.arrays() | {"keys": 0}, expected.history.arrays() | {"keys": 0})
    np.testing.assert_equal(queries.coming, expected.coming)


def test_bare_lists(sided):
    log = read_log(sided, columns=COLUMNS)
    history = queries_from_lists([[8, "new", 7.0], []], log.vocabulary, log.events.schema).history
    assert history.items.tolist() == log.vocabulary.encode(["8", "new", "7"]).tolist()
    assert (history.lengths.tolist(), history.timed, history.schema.columns) == ([3, 0], False, {})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"histories": ["ab"]}, "must be a list"),
        ({"times": [["2024-01-01"]]}, "one value for each of its items"),
        ({"times": [[1, 2]]}, "times are dates"),
        ({"times": [["2024-01-01", None]]}, "missing value"),
        ({"fields": {"prize": [[1, 2]]}}, "Did you mean 'price'"),
        ({"coming": {"price": [1]}}, "Unknown field of the coming event"),
        ({"users": ["\ud800"]}, "not valid Unicode"),
        ({"users": []}, "one value for each history"),
    ],
)
def test_faulty_lists(sided, arguments, message):
    log = read_log(sided, columns=COLUMNS)
    with pytest.raises(UsageError, match=message):
        queries_from_lists(**{"histories": [[7, 8]]} | arguments, vocabulary=log.vocabulary, schema=log.events.schema)
