"""One log in every form that people save it in."""

import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest

import nextstop
from datamodules.errors import UsageError
from datamodules.options import Column, DataOptions
from datamodules.reading import read_log
from datamodules.tables import text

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
    "gzip": lambda frame, path: path.write_bytes(gzip.compress(frame.to_csv(index=False).encode())),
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
    "ids in the index": lambda frame: frame.set_index(["user_id", "timestamp"]),
}


def recommended(source):
    return nextstop.fit("transitions", source, split="none", quiet=True).recommend(source).to_csv()


def assert_is(log, frame):
    """Against the frame itself, not against another reading of it."""
    expected = frame.sort_values("timestamp", kind="stable").groupby(frame["user_id"].astype(str))
    assert sorted(log.sequence_ids) == sorted(expected.groups)
    expected = pd.concat([expected.get_group(name) for name in log.sequence_ids])
    assert log.vocabulary.ids[log.events.items].tolist() == expected["item_id"].tolist()
    assert log.events.times.tolist() == [moment.value for moment in expected["timestamp"]]
    assert log.events.columns["price"].tolist() == expected["price"].tolist()
    assert log.events.fingerprint == read_log(frame, columns=PRICE).events.fingerprint


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_log(frame, tmp_path, form):
    FORMS[form](frame, tmp_path / "log.data")
    assert_is(read_log(tmp_path / "log.data", columns=PRICE), frame)
    assert recommended(tmp_path / "log.data") == recommended(frame)


@pytest.mark.parametrize("dtypes", DTYPES)
def test_every_dtype_gives_the_same_log(frame, dtypes):
    assert_is(read_log(DTYPES[dtypes](frame), columns=PRICE), frame)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_the_quick_parser_agrees_with_the_general_one(tmp_path, end):
    body = "Title\nuser;item;time\n1;NA;2\n\n;;\n1;;3\n2;007;\n1;b ;1\n2;c;1".replace("\n", end)
    (tmp_path / "plain").write_bytes(body.encode())
    (tmp_path / "quoted").write_bytes(body.replace("NA", '"NA"').encode())
    pd.testing.assert_frame_equal(*(read_table(tmp_path / name, ["user"]) for name in ("plain", "quoted")))


def test_a_table_without_a_header_is_read_by_column_numbers(frame, tmp_path):
    frame.to_csv(tmp_path / "log", header=False, index=False, sep="\t")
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
        (b'{"user": 1, "item": [1, 2]}\n' * 2, "is a list"),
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


def test_a_missing_file_and_a_folder_of_other_things(tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        read_log(tmp_path / "absent.csv")
    (tmp_path / "log.csv").write_text("user,item\n1,a\n")
    with pytest.raises(UsageError, match="name one file"):
        read_log(tmp_path)


def test_an_archive_may_not_unpack_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_UNPACKED_BYTES", 1000)
    (tmp_path / "log.gz").write_bytes(gzip.compress(b"user,item\n" + b"1,a\n" * 1000))
    with pytest.raises(UsageError, match="unpacks to more than"):
        read_log(tmp_path / "log.gz")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_read_text(tmp_path, encoding):
    words = ["café", "São Paulo", "ñ", "€5", "Île", "É", "naïve™", "“x”", "£", "½", "°C", "?charset=cp1252"]
    for body in (f"{first}\n{second}\n" for first in words for second in words):
        (tmp_path / "ids").write_bytes(body.encode(encoding))
        assert text.read_text(tmp_path / "ids") == body
