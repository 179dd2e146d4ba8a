import sys

import pytest

import nextstop
from tests.support import ROOT, clicks, command

EXAMPLES = ROOT / "examples"


def test_a_users_network_gets_devices_folds_sweeps_and_blends(tmp_path):
    plugin, spec, log = EXAMPLES / "recent_mean.py", EXAMPLES / "recent_mean.yaml", tmp_path / "clicks.csv"
    clicks().to_csv(log, index=False)
    flags = ["--data", log, "--split", "none", "--epochs", 5, "--devices", 2, "--out", tmp_path / "two"]
    command("fit", "--plugin", plugin, "--model", spec, *flags)
    assert "--plugin" in command("recommend", "--run", tmp_path / "two", "--history", "i4", status=2).stderr
    assert len(nextstop.load(tmp_path / "two", plugins=[plugin]).recommend(["i4"])) == 10

    settings = {"split": "folds", "folds": 2, "epochs": 20, "quiet": True}
    runs = [nextstop.fit(model, log, **settings) for model in (spec, "popularity")]
    assert nextstop.blend(runs, tmp_path / "blend").metrics["hr@4"] > 0.5
    assert "lags" in nextstop.sweep(spec, log, trials=2, out=tmp_path / "study", **settings)["best"]["values"]


def test_a_users_feature_reaches_the_ranker():
    overrides = ["features.first_item=true", "sources.sasrec=null", "sources.xlnet=null", "boosters.catboost.trees=9"]
    run = nextstop.fit("auto", clicks(), split="last", overrides=overrides, plugins=[EXAMPLES / "first_item.py"])
    assert "first_item.events" in run.metrics["facts"]["columns"]


def test_a_users_counting_model_counts_and_is_saved(tmp_path):
    frame, plugins = clicks(), [EXAMPLES / "same_start.py"]
    nextstop.fit(EXAMPLES / "same_start.yaml", frame, plugins=plugins, out=tmp_path / "run", quiet=True)
    found = nextstop.load(tmp_path / "run").recommend(["i4", "i30"], k=5)
    counts = frame["item_id"][frame.groupby("session_id")["item_id"].transform("first") == "i4"].value_counts()
    assert found["score"].tolist() == counts[found["item_id"]].tolist()
    assert found["score"].tolist() == counts.drop(["i4", "i30"], errors="ignore").head(5).tolist()


def test_a_missing_plugin_is_named():
    with pytest.raises(nextstop.UsageError, match=r"absent\.py"):
        nextstop.fit("popularity", plugins=["absent.py"])


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_a_config_may_name_a_later_class_and_only_its_own_kind_registers_it(tmp_path):
    (tmp_path / "plugin.py").write_text("""
from datamodules.options import Options
from ranking.retrievers.config import PopularityConfig

class Early(PopularityConfig):
    kind: str = "early"
    later: Later | None = None

class Later(Options):
    size: int = 1

class Annotated(Early):
    more: int = 1

class Bare(Early):
    pass
""")
    (tmp_path / "spec.yaml").write_text("{kind: early, later: {size: 2}}")
    run = nextstop.fit(tmp_path / "spec.yaml", clicks(), plugins=[tmp_path / "plugin.py"], split="none", quiet=True)
    assert type(run.model.config).__name__ == "Early" and run.model.config.later.size == 2
