"""What the command line passes on to the library, and how it reports a mistake."""

import shlex
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import cli
import nextstop
from nextstop.engine.preparation import check_request
from nextstop.output import text
from nextstop.settings import Settings
from tests.support import ROOT, command


@pytest.fixture
def library(monkeypatch, tmp_path):
    """Stands in for the functions that the commands call."""
    monkeypatch.chdir(tmp_path)
    library = Mock()
    for name in ("fit", "sweep", "blend", "load"):
        monkeypatch.setitem(vars(nextstop), name, getattr(library, name))
    for name in ("leaderboard", "sweep"):
        monkeypatch.setattr(text, name, lambda results: "")
    return library


def execute(line):
    cli.execute(cli.parse(shlex.split(line)))


def settings_of(library):
    """The settings that the last `fit` would have used."""
    given = library.fit.call_args.kwargs
    flags = {name: given[name] for name in Settings.model_fields}
    _, settings = check_request(given["model"], given["overrides"], None, [], flags, given["items"])
    return settings


def test_a_flag_takes_several_values(library):
    execute("blend --runs A B --weights 1 2 --out C")
    library.blend.assert_called_once_with(runs=[Path("A"), Path("B")], weights=[1, 2], out=Path("C"), overwrite=False)


def test_where_and_plugin_may_be_repeated(library, monkeypatch):
    monkeypatch.setattr("nextstop.plugins.load_plugins", library.load_plugins)
    execute("fit --model popularity --where a=1 --plugin one.py --where b=2 --plugin two.py")
    library.load_plugins.assert_called_once_with([Path("one.py"), Path("two.py")])
    assert settings_of(library).where == ["a=1", "b=2"]


def test_overrides_may_stand_anywhere(library):
    execute("fit width=16 --model sasrec layers=1 --where a=1 dropout=0.1 --resume train.epochs=2")
    assert library.fit.call_args.kwargs["overrides"] == ["width=16", "layers=1", "dropout=0.1", "train.epochs=2"]


@pytest.mark.parametrize("word", ["007", "1e3", "-1", "true", "null", "None", '["a"]', '{"a": 1}'])
def test_ids_and_column_names_stay_text(library, word):
    quoted = shlex.quote(word)
    execute(f"fit --model popularity --item {quoted} --where {quoted}")
    settings = settings_of(library)
    assert settings.item == word
    assert settings.where == [word]
    execute(f"recommend --run run --history {quoted}")
    assert library.load.return_value.top_lists.call_args.args == ([[word]], 10)


def test_a_history_is_split_like_a_row_of_csv(library):
    execute("""recommend --run run --history 'a, "b,c",,007' --k 3""")
    assert library.load.return_value.top_lists.call_args.args == ([["a", "b,c", "007"]], 3)


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("", {}),
        ("--seed 0", {"seed": 0}),
        ("--seed 1 --seed 2", {"seed": 2}),
        ("--user ''", {"user": None}),
        ("--split '' --seed '' --where ''", {"split": None, "seed": 0, "where": []}),
    ],
)
def test_the_run_section_holds_until_a_flag_changes_or_resets_it(library, flags, changes):
    Path("own.yaml").write_text("extends: popularity\nrun: {split: folds, seed: 7, user: who, where: [a=1]}")
    execute(f"fit --model own.yaml {flags}")
    expected = {"split": "folds", "seed": 7, "user": "who", "where": ["a=1"]} | changes
    assert settings_of(library).model_dump(include=set(expected)) == expected


def test_an_empty_item_table_is_not_the_working_folder(library):
    execute("fit --model popularity --items ''")
    assert library.fit.call_args.kwargs["items"] == ""


@pytest.mark.parametrize(("flag", "prune"), [("", True), ("--no-pruning", False)])
def test_pruning_is_on_by_default(library, flag, prune):
    execute(f"sweep --model transitions --trials 2 --out study {flag}")
    assert library.sweep.call_args.kwargs["prune"] is prune


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: COMMAND"),
        ("fit", "required: --model"),
        ("fit --model popularity --nothing 1", "unrecognized arguments: --nothing"),
        ("fit --model popularity --folds 1", "--folds 1: "),
        ("fit --model popularity stray", "Cannot make sense of 'stray'"),
        ("blend --runs A B --weights x --out C", "invalid float value"),
        ("export --run run --out a.parquet a=1", "unrecognized arguments: a=1"),
    ],
)
def test_a_mistake_gives_one_message_and_status_2(line, message, tmp_path):
    done = command(*line.split(), status=2, cwd=tmp_path)
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert not done.stdout


def test_version(capsys):
    with pytest.raises(SystemExit) as stopped:
        execute("--version")
    assert stopped.value.code == 0
    assert capsys.readouterr().out == f"{nextstop.__version__}\n"


@pytest.mark.parametrize("line", ["--help", "fit --help"])
def test_help_imports_nothing_heavy(line):
    words = [sys.executable, "-X", "importtime", ROOT / "cli.py", *line.split()]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"numpy", "pandas", "torch"}


def test_a_table_keeps_indents_and_does_not_interpret_its_cells():
    rows = [("model", "1.50", ""), ("  member", "007", "[bold]" + "x" * 300)]
    assert text.table(rows).splitlines() == ["model     1.50", "  member  007   [bold]" + "x" * 300]
