"""One log in every form that people save it in."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import tempfile
import zipfile
from csv import writer

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nextstop
from datamodules.errors import UsageError
from datamodules.options import Column, DataOptions
from datamodules.reading import read_log
from datamodules.tables import archives, database, text
from datamodules.tables.table import open_table

IDS = ["007", "7", "NA", "null", "1.10", "1.1", "12345678901234567890", "12345678901234567891", "café", 'a, "b"; c|d']
PRICE = {"price": Column(kind="numeric")}


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "user_id": random.integers(1, 7, 60),
            "item_id": np.resize(IDS, 60),
            "timestamp": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 40, 60) * 17, "h"),
            "price": random.integers(1, 9999, 60) / 4,
        }
    )


def csv(**settings):
    return lambda frame, path: frame.to_csv(path, **{"index": False} | settings)


def rewritten(change, **settings):
    return lambda frame, path: path.write_bytes(change(frame.to_csv(index=False, **settings)).encode())


def zipped(frame, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("export/log.csv", frame.to_csv(index=False))
        archive.writestr("__MACOSX/._log.csv", "junk")


def packed(compress):
    return lambda frame, path: path.write_bytes(compress(frame.to_csv(index=False).encode()))


def tarred(frame, path):
    with tarfile.open(path, "w:gz") as archive:
        for name, rows in (("../part-10.csv", frame[25:]), ("../part-9.csv", frame[:25]), ("README", frame[:1])):
            data = rows.to_csv(index=False).encode()
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))


def mixed_folder(frame, path):
    (path / "later").mkdir(parents=True)
    frame[:20].to_csv(path / "1.csv.gz", index=False)
    frame[20:40].iloc[:, ::-1].rename(columns=str.upper).to_parquet(path / "2.parquet")
    frame[:0].to_csv(path / "3.csv", index=False)
    (path / "4.csv").touch()
    frame[40:].to_json(path / "later" / "5.jsonl", orient="records", lines=True, date_format="iso")
    (path / "README.md").write_text("user item")


def parquet_folder(frame, path):
    path.mkdir()
    frame[:25].to_parquet(path / "part-0.parquet")
    frame[25:].to_parquet(path / "part-1.parquet")
    (path / "_SUCCESS").touch()


def workbook(frame, path):
    with path.open("wb") as file, pd.ExcelWriter(file, engine="openpyxl") as book:
        pd.DataFrame(["Read me"]).to_excel(book, sheet_name="cover", index=False, header=False)
        frame.to_excel(book, sheet_name="log", index=False, startrow=2, startcol=1)


FORMS = {
    "comma": csv(),
    "semicolon, decimal comma": csv(sep=";", decimal=","),
    "tab": csv(sep="\t"),
    "pipe": csv(sep="|"),
    "space": csv(sep=" ", date_format="%Y-%m-%dT%H:%M"),
    "BOM": csv(encoding="utf-8-sig"),
    "UTF-16": csv(encoding="utf-16", sep="\t"),
    "Windows-1252": csv(encoding="cp1252"),
    "CRLF": csv(lineterminator="\r\n"),
    "CR": csv(lineterminator="\r"),
    "all quoted": csv(quoting=1),
    "index column": csv(index=True),
    "other names": csv(header=[" User ID", "ItemId ", "TIME_STAMP", "Price"]),
    "day first": csv(date_format="%d/%m/%Y %H:%M"),
    "empty rows": rewritten(lambda body: "\n" + body.replace("\n", "\n\n,,,\n", 9)),
    "title": rewritten(lambda body: "Items by user, May 2024\n\n" + body, sep=";"),
    "padded title": rewritten(lambda body: "Items;;;\n;;;\n" + body, sep=";"),
    "separator line": rewritten(lambda body: "sep=;\n" + body, sep=";"),
    "footer": rewritten(lambda body: body + "\n60 rows\nTotal,60,1,2\n"),
    "trailing separators": rewritten(lambda body: body.replace("\n", ",\n").replace("price,", "price")),
    "header repeated": rewritten(lambda body: body + body.partition("\n")[0]),
    "gzip": packed(gzip.compress),
    "bzip2": packed(bz2.compress),
    "xz": packed(lzma.compress),
    "zstd": packed(lambda data: pa.compress(data, "zstd", asbytes=True)),
    "tar.gz": tarred,
    "folder of several forms": mixed_folder,
    "Parquet of Polars": lambda frame, path: pl.from_pandas(frame).write_parquet(path),
    "zip": zipped,
    "Parquet": lambda frame, path: frame.to_parquet(path),
    "Parquet folder": parquet_folder,
    "xlsx": workbook,
    "JSON Lines": lambda frame, path: frame.to_json(path, orient="records", lines=True, date_format="iso"),
    "JSON array": lambda frame, path: frame.to_json(path, orient="records", date_format="iso", indent=1),
}
DTYPES = {
    "object": lambda frame: frame.astype(object),
    "text": lambda frame: frame.astype(str),
    "category": lambda frame: frame.astype("category"),
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "narrow": lambda frame: frame.astype({"user_id": "uint8", "timestamp": "datetime64[s]", "price": "float32"}),
    "float ids": lambda frame: frame.astype({"user_id": float}),
    "zoned": lambda frame: frame.assign(timestamp=frame["timestamp"].dt.tz_localize("UTC").dt.tz_convert("Etc/GMT-9")),
    "Arrow": pa.Table.from_pandas,
    "Polars": pl.from_pandas,
    "Polars categories": lambda frame: pl.from_pandas(frame).cast({"item_id": pl.Categorical}),
    "string views": lambda frame: pa.table(pl.from_pandas(frame)).to_pandas(types_mapper=pd.ArrowDtype),
    "ids in the index": lambda frame: frame.set_index(["user_id", "timestamp"]),
}


def recommended(source):
    return nextstop.fit("transitions", source, split="none", quiet=True).recommend(source).to_csv()


def assert_is(log, frame):
    """Against the frame itself, not against another reading of it."""
    expected = frame.sort_values("timestamp", kind="stable").groupby(frame["user_id"].astype(str))
    assert sorted(log.sequence_ids) == sorted(expected.groups)
    expected = pd.concat([expected.get_group(name) for name in log.sequence_ids])
    events = log.events
    assert events.times.tolist() == [moment.value for moment in expected["timestamp"]]
    # The events of a step have no order.
    found = zip(
        log.sequence_ids[events.owners],
        events.times,
        log.vocabulary.ids[events.items],
        events.columns["price"],
        strict=True,
    )
    written = zip(expected["user_id"].astype(str), events.times, expected["item_id"], expected["price"], strict=True)
    assert sorted(found) == sorted(written)
    assert log.events.fingerprint == read_log(frame, columns=PRICE).events.fingerprint


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_log(frame, tmp_path, form):
    FORMS[form](frame, tmp_path / "log.data")
    assert_is(read_log(tmp_path / "log.data", columns=PRICE), frame)
    assert recommended(tmp_path / "log.data") == recommended(frame)


@pytest.mark.parametrize("dtypes", DTYPES)
def test_every_dtype_gives_the_same_log(frame, dtypes):
    assert_is(read_log(DTYPES[dtypes](frame), columns=PRICE), frame)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same_in_pieces(frame, tmp_path, form, small_pieces):
    long = pd.concat([frame.assign(user_id=frame["user_id"] + 10 * copy) for copy in range(8)], ignore_index=True)
    FORMS[form](long, tmp_path / "log.data")
    assert_is(read_log(tmp_path / "log.data", columns=PRICE), long)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.lists(st.text('ab ,;\t|"\n', max_size=5), min_size=3, max_size=3), min_size=1, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
)
def test_cells_and_line_numbers_are_those_of_pythons_csv_module(tmp_path_factory, cells, separator, end):
    rows = [[f"u{number}", *(re.sub("\n+", "\n", cell) for cell in row)] for number, row in enumerate(cells)]
    path = tmp_path_factory.mktemp("table") / "table"
    with path.open("w", newline="") as file:
        writer(file, delimiter=separator, lineterminator=end).writerows([["user", "item", "x", "y"], *rows])
    with open_table(path, ["user", "item"]) as table:
        found = table.frame()
    assert found.fillna("").to_numpy().tolist() == rows
    assert found.index.tolist() == [2 + n + "".join(map("".join, rows[:n])).count("\n") for n in range(len(rows))]


@pytest.mark.parametrize(
    ("body", "items"),
    [
        ('user\titem\n1\t"Jaws" Returns\n1\t5" nail\n', ['"Jaws" Returns', '5" nail']),
        ('user,   item\n1,   "a, b"\n1, "c" \n', ["a, b", "c"]),
        ('user   item\n  1    "a  b" \n  1    c\n', ["a  b", "c"]),
        ('user::item\n1::"a: b, c\n1::d\n', ['"a: b, c', "d"]),
        ('user\titem\n1\t"Open\n1\tb\n1\t12"\n', ['"Open', "b", '12"']),
        ('user,item\n1,"a \\"b\\", c"\n', ['a "b", c']),
        ('user,item\n1,"12\\" pizza"\n1,"C:\\\\"\n', ['12" pizza', "C:\\"]),
        ('user,item\n1,"C:\\"\n1,a\\"b\n', ["C:\\", 'a\\"b']),
        ('```json\n{"data": [{"user": 1, "item": "a"}, {"user": 1, "item": "b"}]}\n```', ["a", "b"]),
        ('user,item\n1,"a\rb"\n1,c\n', ["a\rb", "c"]),
        ("user,item\r\n1,a\n1,b\r1,c", ["a", "b", "c"]),
        ("```csv\nuser,item\n1,a\n```\n", ["a"]),
        ("user_id:token\titem_id:token\n1\ta\n", ["a"]),
        ("user,item\n1,caf\u00e9\n1,cafe\u0301\n", ["caf\u00e9"] * 2),
        ('{"user": 1, "item": 12345678901234567890123}\n{"user": "1", "item": "b"}', ["12345678901234567890123", "b"]),
    ],
)
def test_irregular_text(tmp_path, body, items):
    (tmp_path / "log").write_bytes(body.encode())
    log = read_log(tmp_path / "log")
    assert (list(log.sequence_ids), log.vocabulary.ids[log.events.items].tolist()) == (["1"], items)


def test_an_accent_far_down_a_file_settles_its_encoding(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK", 64)
    for encoding in ("utf-8", "cp1252", "utf-16"):
        (tmp_path / "log").write_bytes(("user,item\n" + "1,a\n" * 500 + "1,café\n1,€\n").encode(encoding))
        assert sorted(read_log(tmp_path / "log").vocabulary.ids) == ["a", "café", "€"]


def test_names_and_values_never_become_sql(frame, tmp_path):
    name = """x"') FROM t; DROP TABLE t; -- $path"""
    hostile = frame.rename(columns={"item_id": name})
    folder = tmp_path / "it's [a] $path"
    folder.mkdir()
    options = DataOptions(item=name, where=[f"{name}!=' OR 1=1 --"])
    for form in ("comma", "Parquet", "JSON Lines"):
        FORMS[form](hostile, folder / "log[1].data")
        assert read_log(folder / "log[1].data", options).events.fingerprint == read_log(frame).events.fingerprint


def test_duckdb_fetches_no_extension():
    query = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%_known_extensions'"
    (found,) = database.batches(query, {}, 10, UsageError)
    assert found["value"].to_pylist() == ["false", "false"]


@pytest.mark.parametrize("separator", ["\t", "::"])
def test_a_table_without_a_header_is_read_by_column_numbers(frame, tmp_path, separator):
    (tmp_path / "log").write_text("".join(separator.join(row) + "\n" for row in frame.astype(str).to_numpy()))
    with pytest.raises(UsageError, match="by number if there is no header"):
        read_log(tmp_path / "log")
    log = read_log(tmp_path / "log", DataOptions(sequence="1", item="2", time="3"))
    assert log.events.fingerprint == read_log(frame).events.fingerprint


def test_a_usual_word_among_the_values_is_no_header(tmp_path):
    (tmp_path / "log").write_text("1,7,view\n1,2,order\n3,5,view\n")
    assert len(read_log(tmp_path / "log", DataOptions(sequence="1", item="2")).events) == 3


@pytest.mark.parametrize(
    "body",
    [
        "1 5 6 07\n2 6 5\n",
        "\ufeff1  5 6 07 \r\n\r\n2 6 5",
        "1\t5 6 07\n2\t6 5\n",
        "user items\n1 5 6 07\n2 6 5\n",
        "1 5\n2 6\n1 6\n2 5\n1 07\n",
    ],
)
def test_lines(tmp_path, body):
    (tmp_path / "log").write_bytes(body.encode())
    log = read_log(tmp_path / "log")
    items = np.split(log.vocabulary.ids[log.events.items], log.events.offsets[1:-1])
    assert dict(zip(log.sequence_ids, map(list, items), strict=True)) == {"1": ["5", "6", "07"], "2": ["6", "5"]}
    assert log.events.schema.clock == "none"
    assert log.events.times.tolist() == log.events.positions.tolist()


def test_line_numbers_count_titles_empty_rows_and_fields_that_span_lines(tmp_path):
    (tmp_path / "log").write_text('Title\nuser,item,time,note\n1,a,1,"x\ny"\n\n1,,2,\n,b,3,\n1,c,NA,\n1,d,5,')
    assert read_log(tmp_path / "log").notes == [
        "Taking 'user' as the sequence and 'item' as the item, in the order of 'time'.",
        "Dropped 2 rows without a value in 'user' or 'item', the first on line 6.",
        "Dropped 1 row without a time, the first on line 8.",
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "is empty"),
        (b"user,item\n", "no rows"),
        (b"user,item\n1,a\n1,b\n1,c,d\n", "Line 4 has more fields"),
        (b"user,item\n" + b"1,a\n" * 2000 + b"1,c,d,e,f\n", "Line 2002 has more fields"),
        (b'user,item\n1,a\n1,b\n1,"c\n1,d\n', "Line 4 opens a quotation mark"),
        (b"user,item,item\n1,a,b\n", "2 columns are named"),
        (b"user,thing\n1,a\n", "'user', 'thing'. Say which to use with --item"),
        (b"user,item,viewed_at\n1,a,5\n", "--time 'viewed_at'"),
        (b"1 5 1700000000\n1 6 1700000001\n", "Line 2 starts with '1'"),
        (b"user,item\n1," + b"x" * 5000, "longer than 4096"),
        (b'{"user": [1, 2], "item": 1}\n' * 2, "is a list"),
        (b'{"user": 1, "item": 1}\n[1]', "must be an object"),
        (b"user,item\n" + b"1,a\n" * 2000 + b'1,"b', "Line 2002 opens a quotation mark"),
        (b"user,item\n1," + b"x" * 25_000_000, "longer than 16 MB"),
        (b"1\tu1\t9:30 AM\ta b c\n2\tu2\t9:31 AM\td e\n", "by number if there is no header"),
        (b"1 u1 2024-05-01 a b\n2 u1 2024-05-02 c\n", "stand in columns"),
        (b"".join(b"%d u%d i%d\n" % (row, row % 7, row % 5) for row in range(40)), "stand in columns"),
        (bytes(5000), "not text"),
        (b'{"user": 1, "item": 1}\n{"user": ', "not valid JSON"),
        (b'{"item":' * 100_000, "not valid JSON"),
        (b"\x00\x81\x02\xff" * 99 + b"\x8d", "not text"),
        (gzip.compress(b"user,item\n1,a\n")[:-9], "cannot be unpacked"),
        (b"PAR1 and no more", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_file_is_refused_by_name(tmp_path, body, message):
    (tmp_path / "faulty").write_bytes(body)
    with pytest.raises(UsageError, match=f"faulty: .*{message}"):
        read_log(tmp_path / "faulty")


def test_a_table_parted_by_spaces_is_read_by_column_numbers(tmp_path):
    (tmp_path / "log").write_text("1 u 2024-05-02 09:00 b\n2 u 2024-05-01 10:00 a\n")
    log = read_log(tmp_path / "log", DataOptions(sequence="2", item="5", time="3,4"))
    assert log.vocabulary.ids[log.events.items].tolist() == ["a", "b"]


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lambda data: gzip.compress(gzip.compress(data))])
def test_an_archive_may_not_unpack_without_end(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(archives, "ANY_GROWTH_BYTES", 1000)
    (tmp_path / "log.gz").write_bytes(pack(b"user,item\n" + b"1,a\n" * 100_000))
    with pytest.raises(UsageError, match="unpacks to over 100 times its size"):
        read_log(tmp_path / "log.gz")


def test_reading_leaves_no_file_behind(frame, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    FORMS["tar.gz"](frame, tmp_path / "log")
    read_log(tmp_path / "log")
    with pytest.raises(UsageError):
        read_log(tmp_path / "log", DataOptions(item="absent"))
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_read_text(tmp_path, encoding):
    words = ["café", "São Paulo", "ñ", "€5", "Île", "É", "naïve™", "“x”", "£", "½", "°C", "?charset=cp1252"]
    for body in (f"{first}\n{second}\n" for first in words for second in words):
        (tmp_path / "ids").write_bytes(body.encode(encoding))
        assert text.read_text(tmp_path / "ids") == body
