"""The manual's commands and examples run, on small synthetic files of the names that it uses."""

import re
import shlex
import shutil

import pandas as pd
import pytest

import cli
from datamodules.synthetic import write_synthetic
from tests.support import ROOT, baskets, clicks

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks_of(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def commands_in(block):
    lines = block.replace("\\\n", " ").splitlines()
    found = (re.match(r"(?:(?:\.venv/bin/)?python cli\.py|nextstop) (.*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = clicks(150)
    frame.assign(price=frame.index % 9, device="phone").to_csv("clicks.csv", index=False)
    clicks(20, n_items=70, seed=1).to_csv("today.csv", index=False)
    items = frame["item_id"].unique()
    pd.DataFrame({"item_id": items, "brand": [item[-1] + "x" for item in items]}).to_csv("items.csv", index=False)
    baskets().to_csv("orders.csv", index=False)
    write_synthetic(tmp_path / "booking", 1000, 0)
    shutil.copytree(ROOT / "examples", "examples")
    for language, block in blocks_of(page):
        if language == "yaml" and (name := re.match(r"# (\S+\.yaml)", block)):
            (tmp_path / name[1]).write_text(block)
        if language == "python":
            exec(block.replace("288_348", "500"), {})
        for words in commands_in(block):
            if words[0] == "fit":
                words += ["--epochs", "1"]
            arguments = cli.parse(words)
            if language == "sh":
                cli.execute(arguments)
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists()
