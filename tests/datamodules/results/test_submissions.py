import errno

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest

from datamodules.errors import UsageError
from datamodules.results.read import read_recommendations, read_truth
from datamodules.results.top_lists import TopLists


def lists(queries, items):
    places = np.tile(np.arange(len(items)), (len(queries), 1))
    return TopLists(pa.array(queries), pa.array(items), places, 1 / (places + 3))


@pytest.mark.parametrize("threads", ["1", "3"])
def test_many_short_lists_are_written_in_order(tmp_path, monkeypatch, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    monkeypatch.setattr("datamodules.results.top_lists.CELLS_PER_PIECE", 8)
    top = lists([f"q{query}" for query in range(99)], ["a", "b", "c", "never, ever"])
    top.items[np.arange(4) >= np.arange(99)[:, None] % 4] = -1
    top.write(tmp_path / "out.csv")
    rows = [(f"q{query}", rank + 1, "abc"[rank], 1 / (rank + 3)) for query in range(99) for rank in range(query % 4)]
    assert list(top.frame().itertuples(index=False, name=None)) == rows
    assert (tmp_path / "out.csv").read_text().splitlines()[1:] == [",".join(map(str, row)) for row in rows]


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_the_long_form_comes_back_as_it_was(tmp_path, name):
    top = lists(["NA", "007"], ["1.10", 'a,"b"', "東京", "12345678901234567890"])
    top.write(tmp_path / name)
    pd.testing.assert_frame_equal(read_recommendations(tmp_path / name), top.frame(), check_exact=True)


def test_the_contests_forms(tmp_path, capsys):
    top = lists(["1_1", "2_1"], [str(item) for item in range(60)])
    top.write(None, "booking")
    assert capsys.readouterr().out == "utrip_id,city_id_1,city_id_2,city_id_3,city_id_4\n1_1,0,1,2,3\n2_1,0,1,2,3\n"
    for form, width in (("booking", 4), ("kdd", 50)):
        top.write(tmp_path / "out", form)
        expected = top.frame().query(f"rank <= {width}").assign(score=np.nan).reset_index(drop=True)
        pd.testing.assert_frame_equal(read_recommendations(tmp_path / "out"), expected)
    assert (tmp_path / "out").read_text().startswith("1_1,0,1,2,")
    with pytest.raises(UsageError, match="--k 50"):
        lists(["1_1"], list("abcdefghij")).write(None, "kdd")


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "out.csv").write_text("old")
    monkeypatch.setattr(pyarrow.csv, "write_csv", fail)
    with pytest.raises(UsageError, match="No space left"):
        lists(["a"], ["b"]).write(tmp_path / "out.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    "body",
    ["user;item;score\n1;b;0,5\n1;a;0,75\n", "user,rank,item\n1,2,b\n1,1,a\n", "1 a b\n", "id,rec_2,rec_1\n1,b,a\n"],
)
def test_other_peoples_recommendations(tmp_path, body):
    (tmp_path / "file").write_text(body)
    assert read_recommendations(tmp_path / "file").iloc[:, :3].to_numpy().tolist() == [["1", 1, "a"], ["1", 2, "b"]]


@pytest.mark.parametrize(
    "body",
    [
        "utrip_id,city_id,hotel_country\n1,07,X\n2,8,Y\n",
        "item;who\n07;1\n8;2\n",
        "who,what\n1,07\n2,8\n",
        "1,07\n2,8\n",
        "1 07\n2 8\n",
        "7,1,07,30\n9,2,8,4\n",
    ],
)
def test_answers(tmp_path, body):
    (tmp_path / "file").write_text(body)
    truth = read_truth(tmp_path / "file").to_dict("list")
    assert (truth.pop("sequence_id"), truth.pop("item_id")) == (["1", "2"], ["07", "8"])
    assert truth == ({"phase": [7, 9], "degree": [30, 4]} if body.startswith("7") else {})


@pytest.mark.parametrize("body", ["user,item\n2,8\n1,5\n2,7\n2,8\n", "2,8\n1,5\n2,7\n2,8\n", "2 8 7 8\n1 5\n"])
def test_a_query_may_have_several_answers_and_each_counts_once(tmp_path, body):
    (tmp_path / "file").write_text(body)
    assert read_truth(tmp_path / "file").to_numpy().tolist() == [["2", "8"], ["2", "7"], ["1", "5"]]


def test_a_line_of_spaces_is_no_answer(tmp_path):
    (tmp_path / "file").write_text("user,item\n1,a\n   \n1,b\n")
    assert read_truth(tmp_path / "file")["item_id"].tolist() == ["a", "b"]


@pytest.mark.parametrize(
    ("read", "body", "message"),
    [
        (read_recommendations, "user,rank,item\n1,1,a\n1,1,b\n", "rank 1 again on line 3"),
        (read_recommendations, "user,rank,item\n1,1,a\n1,2,a\n", "item a again on line 3"),
        (read_recommendations, "user,rank,item\n1,0,a\n", "from 1 upwards"),
        (read_recommendations, "1,5,6\n1,7,8\n", "line 2 already has a row"),
        (read_truth, "user,item\n1,a\n2,\n", "empty on line 3"),
    ],
)
def test_contradictions_are_refused(tmp_path, read, body, message):
    (tmp_path / "file").write_text(body)
    with pytest.raises(UsageError, match=message):
        read(tmp_path / "file")
