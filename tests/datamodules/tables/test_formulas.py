"""No CSV that we write holds a cell that a spreadsheet would run, and every id comes back as it was."""

import csv

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import nextstop
from datamodules.items.table import read_item_list
from datamodules.reading import read_log
from datamodules.results.read import read_recommendations, read_truth
from datamodules.results.top_lists import TopLists
from nextstop.output.progress import Monitor
from nextstop.reports.findings import Findings
from tests.support import clicks

FORMULAS = ["=1+1", "+cmd|' /C calc'!A0", "@SUM(1;2)", "-2+3", "-2-3", "-cmd|a|b|c|d|e|f", "'=1+1", "''@a", "'\t=1"]
ORDINARY = ["-12", "+4915", "-aB3", "-a_B-3", "'tis", "'-12", "-1.5e+3", "-東京", "a=b", "-"]


def lists(queries, items):
    places = np.tile(np.arange(len(items)), (len(queries), 1))
    return TopLists(pa.array(queries), pa.array(items), places, -1 / (places + 3))


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_formulas_get_an_apostrophe_and_ordinary_ids_do_not(tmp_path):
    formulas = [*FORMULAS, "\t=1+1", "\r@a", '=HYPERLINK("a","b")']
    ids, cells = [*formulas, *ORDINARY], [*(f"'{formula}" for formula in formulas), *ORDINARY]
    lists(ids, ids).write(tmp_path / "out.csv")
    assert [(row[0], row[2]) for row in rows_of(tmp_path / "out.csv")[1:]] == [(a, b) for a in cells for b in cells]


@pytest.mark.parametrize(("form", "width"), [("long", 50), ("booking", 4), ("kdd", 50)])
@pytest.mark.parametrize("formula", [*FORMULAS, '=HYPERLINK("a","b")'])
def test_recommendations_come_back_in_every_format(tmp_path, form, width, formula):
    items = [formula, *(other for other in FORMULAS if other != formula), *ORDINARY, *map(str, range(50))]
    top = lists([formula], items[:width])
    top.write(tmp_path / "out.csv", form)
    assert rows_of(tmp_path / "out.csv")[-1][0] == f"'{formula}"
    pd.testing.assert_frame_equal(read_recommendations(tmp_path / "out.csv").iloc[:, :3], top.frame().iloc[:, :3])


def test_a_written_file_serves_as_a_log_a_list_and_answers(tmp_path):
    ids, path = FORMULAS + ORDINARY, tmp_path / "out.csv"
    lists(ids, ids).write(path)
    log = read_log(path)
    assert sorted(log.vocabulary.ids) == sorted(log.sequence_ids) == sorted(ids)
    assert read_item_list(path) == ids
    lists(ids, ["=1+1"]).write(path)
    assert read_truth(path).to_numpy().tolist() == [[query, "=1+1"] for query in ids]
    path.write_text("'+cmd|x\n'@SUM(1;2)\n''=1\n")
    assert read_item_list(path) == ["+cmd|x", "@SUM(1;2)", "'=1"]


def test_only_csv_is_escaped(tmp_path):
    top = lists(["'=1+1"], FORMULAS + ORDINARY)
    top.write(tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet")["item_id"].tolist() == FORMULAS + ORDINARY
    top.frame().to_csv(tmp_path / "plain.csv", index=False)
    for source, query in (
        (tmp_path / "out.parquet", "'=1+1"),
        (top.frame(), "'=1+1"),
        (tmp_path / "plain.csv", "=1+1"),
    ):
        log = read_log(source)
        assert list(log.sequence_ids) == [query] and set(log.vocabulary.ids) >= set(ORDINARY)


def test_a_sweeps_trials_and_curves_stay_text(tmp_path):
    spec = "{extends: transitions, search: {description: {choices: ['=1+1', \"\\r@a\"]}}}"
    (tmp_path / "spec.yaml").write_text(spec)
    nextstop.sweep(tmp_path / "spec.yaml", clicks(150), trials=6, out=tmp_path / "study", quiet=True)
    Monitor(tmp_path / "study" / "logs", quiet=True).report("=stage", 1, {"@name": -0.5})
    assert rows_of(tmp_path / "study" / "logs" / "curves.csv")[-1] == ["'=stage", "1", "'@name", "-0.5"]
    assert {cell for row in rows_of(tmp_path / "study" / "trials.csv") for cell in row} >= {"'=1+1", "'\r@a"}
    findings = Findings.of(tmp_path / "study")
    assert findings.curves.iloc[-1].tolist() == ["=stage", 1, "@name", -0.5]
    assert set(findings.trials["description"]) >= {"=1+1", "\r@a"}
