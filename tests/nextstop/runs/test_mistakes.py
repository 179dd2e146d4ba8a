"""No keyword, flag or list is passed over in silence."""

import pandas as pd
import pytest

import nextstop
from nextstop import UsageError
from tests.support import clicks, command

FRAME = clicks().assign(event="view")
ITEMS = pd.DataFrame({"item_id": ["i1", "i2"], "brand": "x"})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("mistakes") / "run"
    return nextstop.fit("transitions", FRAME, where="event=view", items=ITEMS, out=out, quiet=True)


@pytest.mark.parametrize("data", [["i4"], {"a": ["i4"]}, FRAME], ids=["list", "mapping", "frame"])
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"exclude": ["i5"]}, "Did you mean 'excluded'"),
        ({"top_k": 3}, "Unknown keyword 'top_k'"),
        ({"times": None}, "Unknown keyword 'times'"),
        ({"where": "evnt=view"}, "--where"),
        ({"item": "sku"}, "--item"),
        ({"excluded": {"a": ["i5"]}}, "one list of item ids"),
        ({"allowed": [["i5"], ["i6"]]}, "one list of item ids"),
        ({"allowed": FRAME["item_id"] == "i5"}, "one list of item ids"),
        ({"excluded": pd.DataFrame({"a": ["i5"], "b": ["i6"]})}, "name it item_id"),
    ],
)
def test_a_mistake_in_python_is_named(run, data, keywords, message):
    with pytest.raises(UsageError, match=message):
        run.recommend(data, **keywords)


@pytest.mark.parametrize("columns", [{"item_id": ["i5"], "why": ["sold out"]}, {"gone": ["i5"]}])
def test_a_table_of_excluded_items_is_read_as_its_ids(run, columns):
    assert run.recommend(["i4"], excluded=pd.DataFrame(columns)).equals(run.recommend(["i4"], excluded=["i5"]))
    assert "i5" in set(run.recommend(["i4"])["item_id"])


def test_only_a_remembered_flag_is_passed_over(run, tmp_path):
    FRAME.drop(columns="event").to_csv(tmp_path / "later.csv", index=False)
    words = ["recommend", "--run", run.path, "--data", tmp_path / "later.csv"]
    assert "Passed over --where event=view" in command(*words).stderr
    assert "no column 'evnt'" in command(*words, "--where", "evnt=view", status=2).stderr
    assert "not both" in command(*words, "--history", "i1", status=2).stderr


def test_times_of_another_kind_are_pointed_out(run, capsys):
    run.recommend(FRAME.assign(timestamp=FRAME.index))
    assert "times are dates, and these are not" in capsys.readouterr().err


def test_retraining_asks_for_the_item_table(run):
    config = run.path / "config.yaml"
    with pytest.raises(UsageError, match="Pass --items again"):
        nextstop.fit(config, FRAME)
    assert nextstop.fit(config, FRAME, items=ITEMS, quiet=True).metrics["ndcg@10"] == run.metrics["ndcg@10"]
    without = nextstop.fit(config, FRAME, items="", quiet=True)
    assert nextstop.fit(without.path / "config.yaml", FRAME, quiet=True).metrics["queries"] == run.metrics["queries"]
