"""A stage is reused only if it is whole, sound, and made by the same code. No finished one is lost."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

import nextstop
from nextstop import UsageError
from nextstop.engine.code_keys import PACKAGES, code_key
from nextstop.specs import load_spec
from ranking.features.registry import FEATURES
from ranking.retrievers.config import PopularityConfig
from ranking.retrievers.popularity import Popularity
from tests.support import ROOT, clicks, command

FRAME = clicks()
PLUGIN = """
import numpy as np
from ranking.retrievers.config import PopularityConfig
from ranking.retrievers.popularity import Popularity
{top}

class Favourite(Popularity):
    def _fit(self, events, context):
        {inside}
        self.shares = (np.arange(events.n_items) == helper.favourite()).astype(np.float32)

class FavouriteConfig(PopularityConfig):
    model = Favourite
    kind: str = "favourite"
"""


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "clicks.csv"
    FRAME.to_csv(path, index=False)
    return path


def test_a_change_in_the_toolkit_is_a_change_of_every_stage(log, tmp_path):
    for package in (*PACKAGES, "sweeps"):
        shutil.copytree(ROOT / package, tmp_path / package)
    shutil.copy(ROOT / "cli.py", tmp_path)

    def fit():
        words = ["cli.py", "fit", "--model", "popularity", "--data", log, "--split", "none", "--overwrite"]
        said = subprocess.run([sys.executable, *words], cwd=tmp_path, check=True, capture_output=True, text=True).stderr
        return nextstop.load(tmp_path / "runs" / "popularity").model.shares.sum(), "Reusing fit" in said

    assert [fit(), fit()] == [(pytest.approx(1), False), (pytest.approx(1), True)]
    source = next(tmp_path.glob("ranking/retrievers/popularity.py"))
    source.write_text(source.read_text().replace("self.shares = ", "self.shares = 0.5 * "))
    assert fit() == (pytest.approx(0.5), False)


@pytest.mark.parametrize("place", ["top", "inside"])
def test_a_change_in_what_a_plugin_imports_is_seen(place, log, tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN.format(**{"top": "", "inside": "", place: "import helper"}))
    (tmp_path / "spec.yaml").write_text("kind: favourite")
    words = ["--plugin", "plugin.py", "--model", "spec.yaml", "--data", log, "--split", "none", "--overwrite"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    reused = []
    for favourite in (3, 3, 17):
        (tmp_path / "helper.py").write_text(f"def favourite():\n    return {favourite}\n")
        reused.append("Reusing" in command("fit", *words, cwd=tmp_path, env=environment).stderr)
    assert reused == [False, True, False]


def test_code_without_a_file_counts_as_in_a_notebook():
    def key(weight="2", body="batch.counts * scale()"):
        imports = "import re, numpy as np, pandas as pd; from ranking.features.registry import feature"
        cell = f"WEIGHT = {weight}\ndef scale(): return WEIGHT\n@feature()\ndef mine(batch): return {{'x': {body}}}"
        exec(f"{imports}\n{cell}", {"__name__": "__main__"})
        return code_key(load_spec("auto", ["features.mine=true"]).config)

    try:
        kinds = ["{}", "pd.Timedelta(days={})", "re.compile('{}')", "pd.Series([{}])", "range({})", "lambda: {}"]
        weights = ["np.mean", "np.median", *(kind.format(number) for kind in kinds for number in (2, 3))]
        keys = list(map(key, weights))
        assert keys == list(map(key, weights))
        assert len({*keys, key(body="batch.counts + scale()")}) == len(keys) + 1
    finally:
        del FEATURES["mine"]


def test_a_stage_that_was_cut_short_is_never_taken_for_a_whole_one(tmp_path):
    nextstop.fit("sasrec", FRAME, epochs=1, split="none", quiet=True)  # imports are not what is limited here
    settings = {"out": tmp_path / "run", "overwrite": True, "split": "none", "quiet": True}
    runs = [nextstop.fit("sasrec", FRAME, epochs=100_000, time_limit=0.03, **settings) for _ in range(2)]
    assert runs[1].model.state.completed < 1
    assert (tmp_path / "run" / "logs" / "curves.csv").exists()


class Fragile(Popularity):
    fault = None

    def load(self, folder):
        if Fragile.fault:
            raise Fragile.fault
        super().load(folder)


class FragileConfig(PopularityConfig):
    model = Fragile
    kind: str = "fragile"


@pytest.mark.parametrize("keep", [False, True])
def test_a_finished_run_keeps_the_training_rows_only_if_asked(keep):
    overrides = {"sources.sasrec": None, "sources.xlnet": None, "sampling.keep_rows": keep}
    overrides |= {"boosters.catboost.trees": 2, "boosters.lightgbm.trees": 2}
    run = nextstop.fit("auto", FRAME, overrides=overrides, split="none", quiet=True)
    assert any(run.path.glob("stages/*/arrays.safetensors")) == keep
    assert "fit/item_cf (inner 1)" in run.record.stages


@pytest.mark.parametrize("fault", [torch.OutOfMemoryError("CUDA out of memory"), MemoryError(), ImportError("a")])
def test_a_stage_that_cannot_be_loaded_just_now_is_kept(fault, tmp_path, monkeypatch):
    (tmp_path / "spec.yaml").write_text("kind: fragile")
    monkeypatch.setattr(Fragile, "fault", fault)
    key = nextstop.fit(tmp_path / "spec.yaml", FRAME, out=tmp_path / "run", split="none", quiet=True).record.model
    with pytest.raises(type(fault)):  # and not "Is it damaged?"
        nextstop.load(tmp_path / "run")
    (tmp_path / "run").rename(tmp_path / "run.partial")
    (tmp_path / "run.partial" / "nextstop.lock").touch()
    with pytest.raises(type(fault)):
        nextstop.fit(tmp_path / "spec.yaml", FRAME, out=tmp_path / "run", split="none", resume=True, quiet=True)
    assert (tmp_path / "run.partial" / "stages" / key / "learned.safetensors").exists()


def zero_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def test_damage_that_keeps_a_files_size_is_found_and_fitted_anew(tmp_path):
    run = nextstop.fit("transitions", FRAME, out=tmp_path / "run", quiet=True)
    expected = run.recommend(FRAME)
    files = [*run.path.glob("*.*"), *run.path.glob("events/*"), *(run.path / "stages" / run.record.model).iterdir()]
    for number, file in enumerate(file for file in files if file.name != "config.yaml"):
        copy = shutil.copytree(run.path, tmp_path / str(number))
        zero_half(copy / file.relative_to(run.path))
        with pytest.raises(UsageError, match="damaged"):
            damaged = nextstop.load(copy)
            damaged.held_out()
            damaged.evaluate(clicks(seed=1))
        assert nextstop.fit("transitions", FRAME, out=copy, overwrite=True, quiet=True)
        assert nextstop.load(copy).recommend(FRAME).equals(expected)


def test_data_in_the_run_that_is_replaced_is_not_lost(log, tmp_path):
    run = nextstop.fit("popularity", log, out=tmp_path / "run", quiet=True)
    inside = shutil.copy(log, run.path)
    with pytest.raises(UsageError, match="would replace"):
        nextstop.fit("popularity", inside, out=run.path, overwrite=True)
    assert (run.path / log.name).exists()
