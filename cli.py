"""The command line: parse arguments, call one function, print. Each command imports only what it needs."""

import argparse
import csv
import gc
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from datamodules.errors import UsageError
from datamodules.options import DataOptions, Options
from datamodules.utils.terminal import say, show
from datamodules.utils.threads import using_threads
from nextstop import __version__
from nextstop.output import text as display
from nextstop.parallel.memory import is_out_of_memory, tune_process
from nextstop.settings import Resources, Settings, ValidationSettings, parse_flags

if TYPE_CHECKING:
    from nextstop.runs.run import Run
    from nextstop.specs import Spec

Arguments = argparse.Namespace


def models(arguments: Arguments) -> None:
    """List the models, or one model's options."""
    from nextstop import specs

    if arguments.name:
        rows = specs.describe_options(specs.load_spec(arguments.name).config)
        show(display.table([(f"{key}={'null' if value is None else value}", text) for key, value, text in rows]))
    else:
        show(display.table(list(specs.descriptions().items())))


def fit(arguments: Arguments) -> None:
    """Validate a model, refit it on all events and save the run."""
    spec = _checked_spec(arguments)

    from nextstop.commands import fit as fitting
    from nextstop.runs import folder

    out = arguments.out or folder.free_name(spec.name, arguments.resume, arguments.overwrite)
    given = _given(arguments, "items", "overrides", "epochs", "resume", "overwrite", Settings)
    _show_run(fitting.fit(arguments.model, arguments.data, out=out, **given))


def recommend(arguments: Arguments) -> None:
    """Recommend what comes after each sequence, or after one history."""
    from datamodules.layout import submissions
    from datamodules.logs.log import SYNTHETIC_TRIPS
    from nextstop.runs.run import load

    run, data = load(arguments.run), arguments.data
    if arguments.history is not None and data is not None:
        raise UsageError("Pass --data or --history, not both.")
    if arguments.history is not None:
        data = [
            [item.strip() for row in csv.reader([arguments.history], skipinitialspace=True) for item in row if item]
        ]
    elif data is None and run.metrics["data"] != SYNTHETIC_TRIPS:
        raise UsageError("Pass --data PATH or --history A,B,C.")
    submission = submissions().get(arguments.format)
    default_k = submission.width if submission else 10
    k = default_k if arguments.k is None else arguments.k
    run.top_lists(data, k, **_given(arguments, "allowed", "excluded", DataOptions)).write(
        arguments.out, arguments.format
    )


def evaluate(arguments: Arguments) -> None:
    """Score a run on the last event of each sequence, or a file of recommendations against the answers."""
    from datamodules.results.output_files import write_text

    if arguments.run and arguments.data and not (arguments.recommendations or arguments.truth):
        from nextstop.runs.run import load

        scores = load(arguments.run).evaluate(
            arguments.data, **_given(arguments, "metric", "skip_trained", DataOptions)
        )
    elif arguments.recommendations and arguments.truth and not (arguments.run or arguments.data):
        from nextstop.commands.evaluate import evaluate_files

        for name in (name for name, value in _given(arguments, "skip_trained", DataOptions).items() if value):
            raise UsageError(f"--{name.replace('_', '-')} is for --run and --data, not for --recommendations.")
        scores = evaluate_files(arguments.recommendations, arguments.truth, arguments.metric)
    else:
        raise UsageError("Pass either --run and --data, or --recommendations and --truth.")
    if arguments.out:
        write_text(arguments.out, display.as_json(scores))
    else:
        show(display.evaluation(scores))


def blend(arguments: Arguments) -> None:
    """Blend finished runs that share their data and folds."""
    from nextstop.commands import blend as blending

    _show_run(blending.blend(arguments.runs, **_given(arguments, "out", "weights", "overwrite")))


def sweep(arguments: Arguments) -> None:
    """Search a spec's space with Optuna. The same command resumes the study."""
    _checked_spec(arguments)

    from nextstop.commands import sweep as sweeping

    names = ("trials", "out", "workers", "storage", "prune", "items", "overrides", "epochs")
    given = _given(arguments, *names, Settings)
    show(display.sweep(sweeping.sweep(arguments.model, arguments.data, **given)))
    say(f"Saved the winner as {arguments.out / 'best.yaml'}")


def report(arguments: Arguments) -> None:
    """Write one HTML file on runs or sweeps, which opens offline."""
    from nextstop.reports.page import report

    report(arguments.runs, arguments.out)


def serve(arguments: Arguments) -> None:
    """Answer recommendations over HTTP."""
    from nextstop.runs.run import load

    try:
        from nextstop.commands.serve import serve
    except ImportError:
        raise UsageError('Serving needs the extra `serve`: pip install ".[serve]"') from None
    with using_threads(arguments.threads):
        serve(load(arguments.run), arguments.host, arguments.port)


def export(arguments: Arguments) -> None:
    """Write a run's item vectors as Parquet, for a vector index."""
    from datamodules.results.output_files import write_parquet
    from nextstop.runs.run import load

    write_parquet(arguments.out, load(arguments.run).item_vectors())


def inspect(arguments: Arguments) -> None:
    """Show how a log is understood, and what matters for modelling it."""
    from datamodules.reading import read_log
    from nextstop.commands.inspect import audit

    log = read_log(arguments.data, parse_flags(DataOptions, _given(arguments, DataOptions)), items=arguments.items)
    show(display.table(list(audit(log).items())))


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="nextstop", description="Predict what comes next in a sequence.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(action: Callable[[Arguments], None], *groups: type[Options]) -> Callable[..., Any]:
        sub = commands.add_parser(action.__name__, help=action.__doc__, description=action.__doc__)
        sub.set_defaults(action=action)
        sub.add_argument(
            "--plugin", type=Path, action="append", default=[], metavar="FILE.py", help="Your own models or features."
        )
        for group in groups:
            _add_flags(sub, group)
        return sub.add_argument

    add = command(models)
    add("name", nargs="?", help="A model or spec file whose options to list.")

    add = command(fit, DataOptions, ValidationSettings, Resources)
    _add_training(add)
    add("--out", type=Path, metavar="RUN", help="The run folder. Default: runs/MODEL.")
    add("--resume", action="store_true", help="Go on from where an interrupted fit stopped.")
    add("--overwrite", action="store_true", help="Replace the run in --out, reusing the stages that are unchanged.")

    add = command(recommend, DataOptions)
    add("--run", type=Path, required=True, help="A run folder.")
    add("--history", metavar="A,B,C", help="Item ids, oldest first, in place of --data.")
    add("--k", type=int, help="Items for each query. Default: 10, or what the contest's format takes.")
    add("--allowed", type=Path, metavar="FILE", help="Recommend only the items in this list.")
    add("--excluded", type=Path, metavar="FILE", help="Never recommend the items in this list.")
    add("--format", choices=["long", "booking", "kdd"], default="long", help="long is sequence_id,rank,item_id,score.")
    add("--out", type=Path, metavar="FILE", help="A CSV or .parquet file. Default: standard output.")

    add = command(evaluate, DataOptions)
    add("--run", type=Path, help="A run folder, to score on --data.")
    add("--skip-trained", action="store_true", help="Leave out the targets that the run trained on.")
    add("--recommendations", type=Path, metavar="FILE", help="In any format that `recommend` writes.")
    add("--truth", type=Path, metavar="FILE", help="Each sequence's next item, or a contest's answer file.")
    add("--metric", help="A further metric to show first, such as mrr@5.")
    add("--out", type=Path, metavar="FILE", help="Write the scores there as JSON.")

    add = command(blend)
    add("--runs", type=Path, nargs="+", required=True, metavar="RUN", help="Two or more run folders.")
    add("--weights", type=float, nargs="+", help="One for each run. Default: learned on their held-out scores.")
    add("--out", type=Path, required=True, metavar="RUN", help="The new run folder.")
    add("--overwrite", action="store_true", help="Replace the run in --out.")

    add = command(sweep, DataOptions, ValidationSettings, Resources)
    _add_training(add)
    add("--trials", type=int, required=True, help="The study's total, earlier trials included.")
    add("--out", type=Path, required=True, metavar="DIR", help="The study's folder.")
    add("--workers", type=int, default=1, help="Processes that run trials side by side.")
    add("--storage", metavar="URL", help="A PostgreSQL database for several machines. Default: NEXTSTOP_STORAGE.")
    add("--no-pruning", dest="prune", action="store_false", help="Let every trial run to its end.")

    add = command(report)
    add("--runs", type=Path, nargs="+", required=True, metavar="RUN", help="Folders of runs or sweeps.")
    add("--out", type=Path, required=True, metavar="FILE.html")

    add = command(serve)
    add("--run", type=Path, required=True, help="A run folder.")
    add("--host", default="127.0.0.1", help="Default: this machine only. The server has no login.")
    add("--port", type=int, default=8000, help="0 takes any free port.")
    add("--threads", type=int, default=1, help="CPU threads. More pay off only for large batches.")

    add = command(export)
    add("--run", type=Path, required=True, help="A run folder.")
    add("--out", type=Path, required=True, metavar="FILE.parquet")

    add = command(inspect, DataOptions)
    add("--items", type=Path, metavar="PATH", help="Attributes, text or vectors of the items.")
    return parser


def parse(argv: list[str] | None) -> Arguments:
    parser = build_parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # overrides may stand between flags
        arguments.overrides += rest
    return arguments


def execute(arguments: Arguments) -> None:
    if arguments.action in (recommend, evaluate, export, report) and arguments.out:
        from datamodules.results.output_files import check_output
        from nextstop.runs.input_files import files_of

        check_output(arguments.out, files_of(_inputs(arguments)))
    if arguments.plugin:
        from nextstop.plugins import load_plugins

        load_plugins(arguments.plugin)
    arguments.action(arguments)


def main(argv: list[str] | None = None) -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    tune_process()
    try:
        execute(parse(argv))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _fail("Interrupted.", 128 + signal.SIGINT)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, OSError) as error:
        return _fail(f"Error: {error}", 1 if isinstance(error, ChildProcessError) else 2)
    except Exception as error:
        if is_out_of_memory(error):
            return _fail("Error: out of memory. Try a smaller batch_size or width.", 1)
        raise
    gc.freeze()  # spares the interpreter a last sweep over all those objects
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def _add_flags(parser: argparse.ArgumentParser, group: type[Options]) -> None:
    """A flag for each field. The field's type checks the value later, for the command line and Python alike."""
    section = parser.add_argument_group(
        {DataOptions: "data", ValidationSettings: "validation", Resources: "resources"}[group]
    )
    if group is DataOptions:
        section.add_argument(
            "--data", type=Path, metavar="PATH", help="A table, a file of lines, or a contest's folder."
        )
    for name, field in group.model_fields.items():
        action = "append" if field.default_factory is list else "store"
        section.add_argument(
            f"--{name.replace('_', '-')}", action=action, help=str(field.description).replace("%", "%%")
        )


def _add_training(add: Callable[..., Any]) -> None:
    add("--model", required=True, metavar="NAME|SPEC.yaml", help="See `models`.")
    add("--items", metavar="PATH", help="Attributes, text or vectors of the items.")
    add("--epochs", type=int, help="Train every network for so many epochs. Default: stop early.")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="Changes to the spec, such as train.learning_rate=0.001.")


def _given(arguments: Arguments, *wanted: str | type[Options]) -> dict[str, Any]:
    names = [name for entry in wanted for name in ([entry] if isinstance(entry, str) else entry.model_fields)]
    return {name: getattr(arguments, name) for name in names}


def _inputs(arguments: Arguments) -> list[Path]:
    """Every path on the command line but --out."""
    given = [value for name, value in vars(arguments).items() if name != "out"]
    values = [value for entry in given for value in (entry if isinstance(entry, list) else [entry])]
    return [value for value in values if isinstance(value, Path)]


def _checked_spec(arguments: Arguments) -> "Spec":
    """A slip in the spec or the flags is reported before anything heavy loads."""
    from nextstop.specs import load_spec

    spec = load_spec(arguments.model, arguments.overrides)
    parse_flags(Settings, spec.run, _given(arguments, Settings))
    return spec


def _show_run(run: "Run") -> None:
    show(display.leaderboard(run.metrics))
    say(f"Saved the run in {run.path}")


def _fail(message: str, status: int) -> int:
    say(message)
    return status


if __name__ == "__main__":
    sys.exit(main())
