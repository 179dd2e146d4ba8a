"""No output takes the place of an input, and a failed one leaves the old file."""

import io
import json
import os
import re
import resource
import shutil
import stat
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest

import cli
import nextstop
from datamodules.errors import UsageError
from tests.generated import write_kdd_folder
from tests.support import CLI, clicks

RECOMMEND = "recommend --run run --data log.csv"
SCORE = "evaluate --recommendations next.csv --truth truth.csv"
WRITERS = [RECOMMEND, SCORE, "export --run vectors", "report --runs run"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder, frame = tmp_path_factory.mktemp("outputs"), clicks(150)
    frame.to_csv(folder / "log.csv", index=False)
    run = nextstop.fit("popularity", frame, out=folder / "run", quiet=True)
    nextstop.fit("sasrec", frame, out=folder / "vectors", epochs=1, split="none", quiet=True)
    nextstop.sweep("transitions", frame, trials=2, out=folder / "study", quiet=True)
    run.top_lists(frame).write(folder / "next.csv")
    frame.groupby("session_id").tail(1).to_csv(folder / "truth.csv", index=False)
    (folder / "list.txt").write_text("i1\ni2\n")
    (folder / "plugin.py").write_text("raise AssertionError('the work began')\n")
    (folder / "parts" / "day=1").mkdir(parents=True)
    frame.to_parquet(folder / "parts" / "day=1" / "0.parquet")
    write_kdd_folder(folder / "kdd", phases=[0], n_users=30)
    (folder / "booking").mkdir()
    stays = dict.fromkeys(["user_id", "device_class", "affiliate_id", "booker_country", "hotel_country"], "1")
    trips = {"utrip_id": "1_1", "city_id": ["i1", "i2"], "checkin": "2016-01-01", "checkout": "2016-01-02"}
    pd.DataFrame(trips | stays).to_csv(folder / "booking" / "train_set.csv", index=False)
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "copy"))


def execute(line, out):
    cli.execute(cli.parse([*line.split(), "--out", str(out)]))


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_refused(line, out):
    before = files_in(".")
    with pytest.raises(UsageError, match="would replace the input"):
        execute(line, out)
    assert files_in(".") == before


@contextmanager
def full_disk(room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("line", "out"),
    [
        (RECOMMEND, "log.csv"),
        (RECOMMEND, "missing/../log.csv"),
        (f"{RECOMMEND} --allowed list.txt", "list.txt"),
        (f"{RECOMMEND} --excluded list.txt", "list.txt"),
        (f"{RECOMMEND} --plugin plugin.py", "plugin.py"),
        ("recommend --run run --data parts", "parts/day=1/0.parquet"),
        ("recommend --run run --data booking", "booking/train_set.csv"),
        ("evaluate --run run --data log.csv", "log.csv"),
        ("evaluate --run run --data log.csv", "run/metrics.json"),
        (SCORE, "next.csv"),
        (SCORE, "truth.csv"),
        ("export --run vectors", "vectors/items.parquet"),
    ],
)
def test_an_input_is_not_replaced(line, out):
    assert_refused(line, out)


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("line", "folder"),
    [
        (RECOMMEND, "run"),
        ("export --run vectors", "vectors"),
        ("report --runs run study", "study"),
        ("recommend --run run --data kdd", "kdd"),
    ],
)
def test_no_file_of_a_folder_is_replaced_through_a_link(line, folder, link):
    for index, path in enumerate(path for path in files_in(folder) if path.suffix != ".lock"):
        link(path, out := f"{index}.html")
        assert_refused(line, out)


def test_the_refusal_is_one_line_and_comes_before_the_run_is_opened():
    words = ["recommend", "--run", "absent", "--data", "log.csv", "--out", Path("log.csv").absolute()]
    done = subprocess.run([*CLI, *words], capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr == f"Error: The output {words[-1]} would replace the input log.csv. Choose another name.\n"


@pytest.mark.parametrize("out", ["../log.csv", "items.parquet"])
def test_python_keeps_the_inputs_too(monkeypatch, out):
    top = nextstop.load("run").top_lists("log.csv")
    monkeypatch.chdir("run")
    with pytest.raises(UsageError, match="would replace the input"):
        top.write(out)


@pytest.mark.parametrize(
    ("data", "out"),
    [("log.csv", "run/next.parquet"), ("kdd", "kdd/underexpose_submit-0.csv"), ("booking", "booking/next.csv")],
)
def test_a_new_file_in_a_folder_may_be_written_and_written_again(data, out):
    for k in (1, 2):
        execute(f"recommend --run run --data {data} --k {k}", out)
        assert (pd.read_csv if out.endswith("csv") else pd.read_parquet)(out)["rank"].max() == k


@pytest.mark.parametrize("line", WRITERS)
def test_a_failed_write_leaves_the_old_file(line):
    for name in re.findall(r"\w+\.csv", line):  # reading text would fail first, as it needs room for a copy
        pd.read_csv(name).to_parquet(name)
    Path("old.html").write_text("old")
    before = files_in(".")
    execute(line, os.devnull if "report" not in line else "../warm.html")  # compiled kernels are files too
    with full_disk(room=50), pytest.raises((UsageError, OSError), match="too large"):
        execute(line, "old.html")
    assert files_in(".") == before


def test_a_sweep_replaces_its_results_and_does_not_write_into_them():
    names = ["best.yaml", "trials.csv", "sweep.json"]
    for name in names:
        os.link(Path("study", name), name)
    nextstop.sweep("transitions", clicks(150), trials=3, out="study", quiet=True)
    assert not any(Path("study", name).samefile(name) for name in names)
    assert len(pd.read_csv("study/trials.csv")) == 3


@pytest.mark.parametrize("line", WRITERS)
def test_a_replaced_file_keeps_its_permissions_and_a_link_stays_a_link(line):
    Path("private").touch(0o600)
    Path("link.html").symlink_to("private")
    execute(line, "link.html")
    found = Path("private").stat()
    assert found.st_size and stat.S_IMODE(found.st_mode) == 0o600


def test_pipes_are_written_into():
    reader, writer = os.pipe()
    execute("export --run vectors", f"/dev/fd/{writer}")
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        assert list(pd.read_parquet(io.BytesIO(pipe.read()))) == ["item_id", "vector"]
    os.mkfifo("fifo")
    with os.fdopen(os.open("fifo", os.O_RDONLY | os.O_NONBLOCK)) as fifo:
        execute(SCORE, "fifo")
        assert json.load(fifo)["queries"] == 150


def test_standard_output_that_is_appended_to_a_file_keeps_what_it_held():
    Path("all.txt").write_text("earlier\n")
    with Path("all.txt").open("a") as file:
        subprocess.run([*CLI, *RECOMMEND.split(), "--out", "/dev/stdout"], stdout=file, check=True)
    assert Path("all.txt").read_text() == "earlier\n" + Path("next.csv").read_text()
