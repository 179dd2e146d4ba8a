import os
import re
import shutil
import subprocess

import pandas as pd
import pytest

import nextstop
from nextstop.specs import dump_spec, load_spec
from tests.support import clicks, command, shrunk

MARKUP = "<img src=x onerror=document.title='ran'></script>"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder, frame = tmp_path_factory.mktemp("report"), clicks()
    frame["item_id"] += MARKUP
    items = pd.DataFrame({"item_id": frame["item_id"].unique()})
    items["title"] = [f"<b>thing</b> number {index % 7}" for index in items.index]
    (folder / "auto.yaml").write_text(dump_spec(shrunk(load_spec("auto").config), {}))
    (folder / "mix.yaml").write_text("kind: blend\nmembers: {'<b>a': {extends: transitions}, b: {extends: item_cf}}")
    for name in ("auto", "mix"):
        nextstop.fit(folder / f"{name}.yaml", frame, items=items, out=folder / name, split="last", quiet=True)
    nextstop.fit("popularity", frame, out=folder / "bare", split="none", quiet=True)
    nextstop.sweep("transitions", frame, trials=6, out=folder / "study", quiet=True)
    command("report", "--runs", "auto", "mix", "bare", "study", "--out", "report.html", cwd=folder)
    return folder / "report.html"


def test_it_shows_what_each_run_has_and_leaves_out_the_rest(page):
    sections = page.read_text("utf-8").split("<main>")[1].split("<h1>")[1:]
    comparison, ranker, blend, bare, sweep = (set(re.findall("<h2>(.*?)</h2>", section)) for section in sections)
    common = {"Leaderboard", "Accuracy by item popularity", "Accuracy by history length"}
    assert ranker >= common | {"Learning curves", "Feature importances", "Recall of each source"}
    assert blend >= common | {"Blend weights", "Model correlations", "Exposure of the long tail"}
    assert sweep >= common | {"Sweep history", "Option importances"}
    assert not comparison and not bare and "Feature importances" not in blend


def test_a_browser_draws_every_chart_offline_and_ids_stay_text(page, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path}", "--dump-dom"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    dom = subprocess.run([browser, *flags, page.as_uri()], capture_output=True, text=True, timeout=300).stdout
    body = dom.split("<main>")[1].split("</main>")[0]
    assert body.count('class="plot-container') == page.read_text("utf-8").count('<div class="chart"') > 15
    assert "&lt;img src=x" in body and "&lt;b&gt;thing" in body and ">&lt;b&gt;a </text>" in body
    assert "<img" not in body and "<b>" not in body and "<title>nextstop" in dom
