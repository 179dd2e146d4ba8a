"""The command line: parse arguments, call one function, print. Each command imports only what it needs."""

import argparse
import csv
import gc
import os
import signal
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import nextstop
from datamodules.errors import DeviceFault, UsageError
from datamodules.options import DataOptions, Options, help_of
from datamodules.utils.terminal import say, show
from datamodules.utils.threads import using_threads
from nextstop.output import text
from nextstop.parallel.memory import is_out_of_memory, tune_process
from nextstop.settings import NOT_FOR_BACKTESTS, Resources, Settings, ValidationSettings, flag_name, parse_flags

if TYPE_CHECKING:
    from nextstop.runs.run import Run
    from nextstop.specs import Spec

HELP_SECTIONS = {DataOptions: "data", ValidationSettings: "validation", Resources: "resources"}


def models(name: str | None) -> None:
    """List the models, or one model's options."""
    from nextstop.spec_help import describe_options
    from nextstop.specs import descriptions, load_spec

    if name:
        options = describe_options(load_spec(name).config)
        rows = [(f"{key}={'null' if value is None else value}", meaning) for key, value, meaning in options]
    else:
        rows = list(descriptions().items())
    show(text.table(rows))


def fit(out: Path | None, **options: Any) -> None:
    """Validate a model, refit it on all events and save the run."""
    spec = _checked_spec(**options)

    from nextstop.runs.folder import default_folder

    out = out or default_folder(spec.name, options["resume"], options["overwrite"])
    _show_run(nextstop.fit(out=out, **options))


def update(**options: Any) -> None:
    """Add events and items to a run, far sooner than a new fit would."""
    from nextstop.commands.update import update

    _show_run(update(**options))


def backtest(model: list[str], **options: Any) -> None:
    """Replay a log period by period: answer with each model, then update it."""
    show(text.leaderboard(nextstop.backtest(model, **options)))
    if options["out"]:
        say(f"Saved the results and a report in {options['out']}")


def recommend(
    run: Path,
    data: list[Path] | None,
    history: str | None,
    k: int | None,
    format: str,
    out: Path | None,
    accelerator: str | None,
    **options: Any,
) -> None:
    """Recommend what comes after each sequence, or after one history."""
    from datamodules.layout import submission_named
    from datamodules.logs.log import SYNTHETIC_TRIPS

    submission = submission_named(format)
    loaded = nextstop.load(run, accelerator=accelerator)
    if history is not None and data is not None:
        raise UsageError("Pass --data or --history, not both.")
    if history is None and data is None and loaded.metrics["data"] != SYNTHETIC_TRIPS:
        raise UsageError("Pass --data PATH or --history A,B,C.")
    if k is None:
        k = submission.width if submission else 10
    histories = data if history is None else [_split_history(history)]
    loaded.top_lists(histories, k, **options).write(out, format)


def evaluate(
    runs: list[Path] | None,
    data: list[Path] | None,
    recommendations: Path | None,
    truth: Path | None,
    metric: str | None,
    out: Path | None,
    accelerator: str | None,
    **options: Any,
) -> None:
    """Score runs on the last step of each sequence, or a file of recommendations against the answers."""
    from datamodules.results.output_files import write_text

    if runs and data and not (recommendations or truth):
        loaded = [nextstop.load(run, accelerator=accelerator) for run in runs]
        if len(loaded) == 1:
            scores = loaded[0].evaluate(data, metric, **options)
        else:
            scores = nextstop.compare(loaded, data, metric, **options)
    elif recommendations and truth and not (runs or data):
        from nextstop.commands.evaluate import evaluate_files

        misplaced = [name for name, value in options.items() if value]
        if misplaced:
            raise UsageError(f"{flag_name(misplaced[0])} is for --run and --data, not for --recommendations.")
        scores = evaluate_files(recommendations, truth, metric)
    else:
        raise UsageError("Pass either --run and --data, or --recommendations and --truth.")
    if out:
        write_text(out, text.as_json(scores))
    else:
        show(text.leaderboard(scores) if "leaderboard" in scores else text.evaluation(scores))


def blend(**options: Any) -> None:
    """Blend finished runs that share their data and folds."""
    _show_run(nextstop.blend(**options))


def sweep(out: Path, **options: Any) -> None:
    """Search a spec's space with Optuna. The same command resumes the study."""
    _checked_spec(**options)
    show(text.sweep(nextstop.sweep(out=out, **options)))
    say(f"Saved the winner as {out / 'best.yaml'}")


def report(runs: list[Path], out: Path) -> None:
    """Write one HTML file on runs, sweeps or backtests, which opens offline."""
    nextstop.report(runs, out)


def serve(run: Path, events: Path | None, host: str, port: int, threads: int, accelerator: str | None) -> None:
    """Answer recommendations over HTTP."""
    try:
        from nextstop.commands.serve import serve_run
    except ImportError:
        raise UsageError('Serving needs the extra `serve`: pip install ".[serve]"') from None
    with using_threads(parse_flags(Resources, {"threads": threads}).threads):
        serve_run(nextstop.load(run, accelerator=accelerator), host, port, events)


def export(run: Path, out: Path) -> None:
    """Write a run's item vectors as Parquet, for a vector index."""
    from datamodules.results.output_files import write_parquet

    write_parquet(out, nextstop.load(run, accelerator="cpu").item_vectors())


def inspect(data: list[Path] | None, items: Path | None, **options: Any) -> None:
    """Show how a log is understood, and what matters for modelling it."""
    from datamodules.reading import read_log
    from nextstop.commands.inspect import audit

    log = read_log(data, parse_flags(DataOptions, options), items=items)
    show(text.table(list(audit(log).items())))


def doctor() -> None:
    """Show the versions and devices, and check each GPU's training against the CPU's."""
    from nextstop.commands.doctor import examine

    examine()


def build_parser() -> argparse.ArgumentParser:
    """Declares every flag. `execute` passes a command's flags to its function as keywords."""
    parser = _Parser(prog="nextstop", description="Predict what comes next in a sequence.")
    parser.add_argument("--version", action="version", version=nextstop.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        action: Callable[..., None], *groups: type[Options], without: Collection[str] = ()
    ) -> Callable[..., Any]:
        """Adds the command that calls `action`, with the flags of these groups. Returns its `add_argument`."""
        subparser = commands.add_parser(action.__name__, help=action.__doc__, description=action.__doc__)
        subparser.set_defaults(action=action)
        subparser.add_argument(
            "--plugin", type=Path, action="append", default=[], metavar="FILE.py", help="Your own models or features."
        )
        for group in groups:
            _add_group(subparser, group, without)
        return subparser.add_argument

    add = command(models)
    add("name", nargs="?", help="A model or spec file whose options to list.")

    add = command(fit, DataOptions, ValidationSettings, Resources)
    _add_training_flags(add)
    add("--out", type=Path, metavar="RUN", help="The run folder. Default: runs/MODEL.")
    add("--resume", action="store_true", help="Go on from where an interrupted fit stopped.")
    add("--overwrite", action="store_true", help="Replace the run in --out, reusing the stages that are unchanged.")

    add = command(update, DataOptions, Resources)
    add("--run", type=Path, required=True, help="A run folder.")
    add("--items", metavar="PATH", help="New or changed rows of the item table.")
    add("--out", type=Path, required=True, metavar="RUN", help="The new run folder. It may be --run itself.")
    add("--overwrite", action="store_true", help="Replace the run in --out, once the new one is whole.")

    add = command(backtest, DataOptions, ValidationSettings, Resources, without=NOT_FOR_BACKTESTS)
    _add_training_flags(add, several_models=True)
    add("--every", required=True, metavar="DURATION", help="The time between updates, such as 1h or 7d.")
    add("--out", type=Path, metavar="DIR", help="A folder for the results and a report. It replaces an earlier one.")

    add = command(recommend, DataOptions)
    add("--run", type=Path, required=True, help="A run folder.")
    add("--accelerator", help=help_of(Resources)["accelerator"])
    add("--history", metavar="A,B,C", help="Item ids, oldest first, in place of --data.")
    add("--k", type=int, help="Items for each query. Default: 10, or what the contest's format takes.")
    add("--allowed", type=Path, metavar="FILE", help="Recommend only the items in this list.")
    add("--excluded", type=Path, metavar="FILE", help="Never recommend the items in this list.")
    add("--format", default="long", help="long (sequence_id,rank,item_id,score), or a contest's: booking, kdd.")
    add("--out", type=Path, metavar="FILE", help="A CSV or .parquet file. Default: standard output.")

    add = command(evaluate, DataOptions)
    add(
        "--run",
        dest="runs",
        type=Path,
        action="append",
        metavar="RUN",
        help="A run folder, to score on --data. Repeat it to compare runs.",
    )
    add("--accelerator", help=help_of(Resources)["accelerator"])
    add("--skip-trained", action="store_true", help="Leave out the targets that a run trained on.")
    add("--recommendations", type=Path, metavar="FILE", help="In any format that `recommend` writes.")
    add(
        "--truth", type=Path, metavar="FILE", help="Each sequence's next items, a row each, or a contest's answer file."
    )
    add("--metric", help="A further metric to show first, such as mrr@5.")
    add("--out", type=Path, metavar="FILE", help="Write the scores there as JSON.")

    add = command(blend)
    add("--runs", type=Path, nargs="+", required=True, metavar="RUN", help="Two or more run folders.")
    add("--weights", type=float, nargs="+", help="One for each run. Default: learned on their held-out scores.")
    add("--out", type=Path, required=True, metavar="RUN", help="The new run folder.")
    add("--overwrite", action="store_true", help="Replace the run in --out.")

    add = command(sweep, DataOptions, ValidationSettings, Resources)
    _add_training_flags(add)
    add("--trials", type=int, required=True, help="The study's total, earlier trials included.")
    add("--out", type=Path, required=True, metavar="DIR", help="The study's folder.")
    add("--workers", type=int, default=1, help="Processes that run trials side by side.")
    add("--storage", metavar="URL", help="A PostgreSQL database for several machines. Default: NEXTSTOP_STORAGE.")
    add("--no-pruning", dest="prune", action="store_false", help="Let every trial run to its end.")

    add = command(report)
    add("--runs", type=Path, nargs="+", required=True, metavar="RUN", help="Folders of runs, sweeps or backtests.")
    add("--out", type=Path, required=True, metavar="FILE.html")

    add = command(serve)
    add("--run", type=Path, required=True, help="A run folder.")
    add("--accelerator", help=help_of(Resources)["accelerator"])
    add("--events", type=Path, metavar="FILE", help="Take events at POST /events, and keep them in this SQLite file.")
    add("--host", default="127.0.0.1", help="Default: this machine only. Anyone who reaches it may ask for lists.")
    add("--port", type=int, default=8000, help="0 takes any free port.")
    add("--threads", type=int, default=1, help="CPU threads. More pay off only for large batches.")

    add = command(export)
    add("--run", type=Path, required=True, help="A run folder.")
    add("--out", type=Path, required=True, metavar="FILE.parquet")

    add = command(inspect, DataOptions)
    add("--items", type=Path, metavar="PATH", help="Attributes, text or vectors of the items.")

    command(doctor)
    return parser


def parse(argv: list[str] | None) -> argparse.Namespace:
    """Parses a command line. KEY=VALUE overrides may stand anywhere between the flags."""
    parser = build_parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest:
        has_unknown_flag = any(word.startswith("-") for word in rest)
        if has_unknown_flag or "overrides" not in arguments:
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        arguments.overrides += rest
    return arguments


def execute(arguments: argparse.Namespace) -> None:
    """Checks that --out replaces no input, loads the plugins, and runs the command."""
    options = vars(arguments).copy()
    action = options.pop("action")
    if action in (recommend, evaluate, export, report) and options["out"]:
        from datamodules.results.output_files import check_output
        from nextstop.runs.input_files import files_of

        check_output(options["out"], files_of(_input_paths(options)))
    plugins = options.pop("plugin")
    if plugins:
        from nextstop.plugins import load_plugins

        load_plugins(plugins)
    action(**options)


def main(argv: list[str] | None = None) -> int:
    """Runs a command line and returns the exit status: 2 for a user's mistake, 1 for a failure."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    tune_process()
    try:
        execute(parse(argv))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _fail("Interrupted.", 128 + signal.SIGINT)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # 128 + SIGPIPE
    except (ChildProcessError, DeviceFault) as error:
        return _fail(f"Error: {error}", 1)
    except (UsageError, OSError) as error:
        return _fail(f"Error: {error}", 2)
    except Exception as error:
        if is_out_of_memory(error):
            return _fail("Error: out of memory. Try a smaller batch_size or width.", 1)
        raise
    gc.freeze()  # skips the slow garbage collection at exit
    return 0


class _Parser(argparse.ArgumentParser):
    """Raises `UsageError` where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def _add_group(parser: argparse.ArgumentParser, group: type[Options], without: Collection[str]) -> None:
    """Adds a flag for each field of the group, but for those in `without`.

    Values stay text, or None if not given. `parse_flags` checks them once they are merged with a spec's `run` section.
    """
    section = parser.add_argument_group(HELP_SECTIONS[group])
    if group is DataOptions:
        meaning = "A file, a folder or a glob: a table, lines of items, or a contest's data. May be repeated."
        section.add_argument("--data", type=Path, action="append", metavar="PATH", help=meaning)
    for name, field in group.model_fields.items():
        if name in without:
            continue
        action = "append" if field.default_factory is list else "store"
        escaped_help = help_of(group)[name].replace("%", "%%")
        section.add_argument(flag_name(name), action=action, help=escaped_help)


def _add_training_flags(add: Callable[..., Any], several_models: bool = False) -> None:
    action, meaning = ("append", "See `models`. May be repeated.") if several_models else ("store", "See `models`.")
    add("--model", required=True, action=action, metavar="NAME|SPEC.yaml", help=meaning)
    add("--items", metavar="PATH", help="Attributes, text or vectors of the items.")
    add("--epochs", type=int, help="Train every network for so many epochs. Default: stop early.")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="Changes to the spec, such as train.learning_rate=0.001.")


def _split_history(history: str) -> list[str]:
    """The item ids in `A,B,C`. An id that holds a comma is quoted, as in CSV."""
    cells = next(csv.reader([history], skipinitialspace=True))
    return [cell.strip() for cell in cells if cell]


def _input_paths(options: dict[str, Any]) -> list[Path]:
    """Every path on the command line except --out."""
    values = []
    for name, value in options.items():
        if name != "out":
            values += value if isinstance(value, list) else [value]
    return [value for value in values if isinstance(value, Path)]


def _checked_spec(model: str, overrides: list[str], **options: Any) -> "Spec":
    """Loads the spec and checks the settings, so that a mistake is reported before the slow imports."""
    from nextstop.specs import load_spec

    spec = load_spec(model, overrides)
    parse_flags(Settings, spec.run, {name: options[name] for name in Settings.model_fields})
    return spec


def _show_run(run: "Run") -> None:
    show(text.leaderboard(run.metrics))
    say(f"Saved the run in {run.path}")


def _fail(message: str, status: int) -> int:
    say(message)
    return status


if __name__ == "__main__":
    sys.exit(main())
