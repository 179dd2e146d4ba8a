"""Control characters in ids, column names and file names do not reach a terminal."""

import os
import pty
import subprocess
import tty
from contextlib import suppress

import pytest

import nextstop
from nextstop.output.text import table
from tests.support import CLI, clicks

CODES = "\x1b]0;x\x07\r\x9b\u202e\u2066"
SHOWN = r"\x1b]0;x\x07\r\x9b\u202e\u2066"
LOG = f"log{CODES}.parquet"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, frame = tmp_path_factory.mktemp("terminal"), clicks(20)
    frame["item_id"] += f"{CODES}é"
    frame["session_id"] += f"{CODES}é"
    frame.to_parquet(folder / LOG)
    nextstop.fit("popularity", frame, out=folder / "run", quiet=True)
    nextstop.load(folder / "run").top_lists(frame).write(folder / f"next{CODES}.csv")
    frame.groupby("session_id").tail(1).to_parquet(folder / "truth.parquet")
    frame.rename(columns={"item_id": f"what{CODES}é"}).to_parquet(folder / "column.parquet")
    return folder


def on_a_terminal(folder, *words):
    screen, terminal = pty.openpty()
    tty.setraw(terminal)  # or the driver itself would add carriage returns
    shown = b""
    with subprocess.Popen([*CLI, *words], cwd=folder, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        with suppress(OSError):  # how Linux says that the other end was closed
            while piece := os.read(screen, 1 << 16):
                shown += piece
    os.close(screen)
    return process.returncode, shown.decode()


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (0, ["inspect", "--data", LOG]),
        (0, ["fit", "--model", "popularity", "--data", LOG, "--out", f"run{CODES}"]),
        (0, ["recommend", "--run", "run", "--data", LOG]),
        (0, ["recommend", "--run", "run", "--data", LOG, "--format", "booking", "--out", "/dev/stdout"]),
        (0, ["evaluate", "--recommendations", f"next{CODES}.csv", "--truth", "truth.parquet"]),
        (2, ["inspect", "--data", "column.parquet", "--item", f"what{CODES}é", "--where", f"what{CODES}é=a"]),
        (2, ["inspect", "--data", f"absent{CODES}"]),
    ],
)
def test_a_terminal_is_shown_the_codes_spelt_out(folder, status, words):
    returned, shown = on_a_terminal(folder, *words)
    assert returned == status and SHOWN in shown
    assert shown.replace("\n", "").isprintable()


def test_parquet_is_not_written_to_a_terminal(folder):
    (folder / "screen.parquet").symlink_to("/dev/stdout")
    status, shown = on_a_terminal(folder, "recommend", "--run", "run", "--data", LOG, "--out", "screen.parquet")
    assert status == 2 and "not for a terminal" in shown


def test_pipes_and_files_keep_the_exact_ids(folder):
    piped = subprocess.run([*CLI, "recommend", "--run", "run", "--data", LOG], cwd=folder, capture_output=True).stdout
    assert f"{CODES}é".encode() in piped and piped == (folder / f"next{CODES}.csv").read_bytes()


def test_a_table_keeps_its_rows_and_columns():
    assert table([("a\nb\x1b", 1), ("\udc9b", 2)]).splitlines() == [r"a\nb\x1b  1", r"\udc9b    2"]
