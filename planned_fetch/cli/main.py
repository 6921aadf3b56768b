"""The commands and their options. Those that need torch import their work only when they are run."""

import contextlib
import functools
import importlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from planned_fetch.cli.factory import Factory, call_factory, rebuild_planner, require_same_shares
from planned_fetch.cli.output import Refusal, Report
from planned_fetch.cli.questions import ChosenRanks, diff_states, inspect_state, locate_samples, show_step
from planned_fetch.cli.states import read_state
from planned_fetch.util import MAX_INT64

_SUFFIXES = {"sheet": (".png", ".jpg", ".jpeg"), "plot": (".png", ".svg", ".pdf")}
_STDOUT, _STDERR = 1, 2
# The module and the name of each format's `Format`.
_FORMATS = {
    "parquet": ("parquet.storage", "PARQUET"),
    "tokens": ("tokens.files", "TOKENS"),
    "jsonl": ("jsonl", "JSONL"),
    "webdataset": ("webdataset", "WEBDATASET"),
    "mds": ("mds", "MDS"),
}


class _WholeNumber(click.IntRange):
    """An integer in a range, with a plainer name in click's errors."""

    name = "whole number"


_NUMBER = _WholeNumber(0, MAX_INT64)
_POSITIVE = _WholeNumber(1, MAX_INT64)
# Whether it can be read is found by reading it, which refuses in one line.
_INPUT = click.Path(path_type=Path, readable=False)
_OUTPUT = click.Path(path_type=Path, dir_okay=False, writable=True)


def _number_option(name: str, kind: _WholeNumber, help: str, **settings: Any) -> Callable[[Any], Any]:
    """Make an option for an integer. Its help leaves out the range, whose bound may have nineteen digits."""
    return click.option(name, type=lambda text: kind(text), metavar="N", help=help, **settings)


_state = click.argument("state", type=_INPUT)
_step = click.argument("step", type=_NUMBER)
_key = click.option("--key", metavar="A.B", help="Which state, if the file holds several.")
_FACTORY_HELP = "A function that returns the run's loader, dataset or planner."
_factory = functools.partial(click.option, "--factory", metavar="MODULE:FUNCTION", help=_FACTORY_HELP)
_RANK_COUNT = _WholeNumber(1, 2**16)
_world_size = _number_option("--world-size", _RANK_COUNT, "Divide steps among N ranks.", default=1)
_runs_world_size = _number_option("--world-size", _RANK_COUNT, "The run's. Default: the loader's own, or 1.")
_ray = click.option("--ray", metavar="ADDRESS", help="Use --workers on this Ray cluster, such as auto or host:6379.")
_rank = _number_option("--rank", _NUMBER, "Only this rank's share.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="planned-fetch")
def main() -> None:
    """Ask what a run has seen and will see, and try a dataset out.

    A STATE is a JSON, torch.save or Lightning file that holds a loader's state, or a checkpoint folder.
    """


def _command(work: Callable[..., Report]) -> click.Command:
    """Make a command of a function that returns a `Report`. It gets `--json`, and any error becomes a `Refusal`."""

    @functools.wraps(work)
    def run(as_json: bool, **options: Any) -> None:
        try:
            with _stdout_to_stderr():
                report = work(**options)
        except Refusal:
            raise
        except (ImportError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise Refusal(str(error)) from error
        except (Exception, SystemExit) as error:
            # The user's code may raise anything, and a status of 0 or 1 would be taken for an answer.
            raise Refusal(f"{type(error).__name__}: {error}") from error
        if as_json:
            report.print_json()
        else:
            report.print_tables()
        sys.exit(report.exit_code)

    command = main.command()(run)
    command.params.append(click.Option(["--json", "as_json"], is_flag=True, help="Answer in JSON."))
    return command


@_command
@_state
@_key
def inspect(state: Path, key: str | None) -> Report:
    """Describe a checkpoint's position, dataset and plan."""
    return inspect_state(*read_state(state, key))


@_command
@click.argument("first", type=_INPUT)
@click.argument("second", type=_INPUT)
@click.option("--key", "keys", metavar="A.B", multiple=True, help="Which state: once for both files, or once for each.")
def diff(first: Path, second: Path, keys: tuple[str | None, ...]) -> Report:
    """Compare two checkpoints. Exits with 1 if they differ."""
    if len(keys) > 2:
        raise Refusal(f"--key is given once for both files, or once for each, not {len(keys)} times.")
    keys = keys or (None,)
    (first_saved, _), (second_saved, _) = read_state(first, keys[0]), read_state(second, keys[-1])
    return diff_states(first_saved, second_saved)


@_command
@_state
@_step
@_world_size
@_rank
@_factory()
@_key
def show(state: Path, step: int, world_size: int, rank: int | None, factory: str | None, key: str | None) -> Report:
    """List the samples of a step, whole or by rank."""
    saved, _ = read_state(state, key)
    chosen = ChosenRanks(world_size, rank)
    planner = rebuild_planner(saved, call_factory(factory, saved))
    require_same_shares(saved, planner, world_size)
    return show_step(saved, planner, step, chosen)


@_command
@_state
@click.argument("samples", nargs=-1, required=True)
@_number_option("--epoch", _NUMBER, "Look in this epoch; in a mixture, the source's own. Repeatable.", multiple=True)
@_factory()
@_key
def locate(
    state: Path, samples: tuple[str, ...], epoch: tuple[int, ...], factory: str | None, key: str | None
) -> Report:
    """Find the steps that hold samples, given as 17 or as web:17."""
    saved, _ = read_state(state, key)
    return locate_samples(saved, rebuild_planner(saved, call_factory(factory, saved)), samples, epoch)


@_command
@_state
@_step
@_factory(required=True, help="A function that returns the run's loader, or its dataset.")
@click.option("--out", type=_OUTPUT, required=True, help="Where torch.save writes the batches.")
@click.option("--sheet", type=_OUTPUT, help="Also draw the samples' images, as a .png or .jpg.")
@_world_size
@_rank
@_key
def replay(
    state: Path,
    step: int,
    factory: str,
    out: Path,
    sheet: Path | None,
    world_size: int,
    rank: int | None,
    key: str | None,
) -> Report:
    """Load a step's batch again, exactly, and save it."""
    saved, _ = read_state(state, key)
    chosen = ChosenRanks(world_size, rank)
    _require_writable(state, out=out, sheet=sheet)
    from planned_fetch.cli.replay import replay_step

    return replay_step(saved, call_factory(factory, saved), step, chosen, out, sheet)


@_command
@click.argument("state", type=_INPUT, required=False)
@_factory()
@_number_option("--start", _NUMBER, "The first step. Default: 0.", default=0)
@_number_option("--steps", _POSITIVE, "How many. Default: an epoch's, up to 10,000.")
@_world_size
@click.option("--plot", type=_OUTPUT, help="Also draw the figures by step, as a .png, .svg or .pdf.")
@_key
def simulate(
    state: Path | None,
    factory: str | None,
    start: int,
    steps: int | None,
    world_size: int,
    plot: Path | None,
    key: str | None,
) -> Report:
    """Measure a run's plan without reading any data."""
    from planned_fetch.cli.simulate import simulate_steps

    saved = read_state(state, key)[0] if state else None
    _require_writable(state, plot=plot)
    return simulate_steps(saved, call_factory(factory, saved), start, steps, world_size, plot)


@_command
@click.argument("state", type=_INPUT, required=False)
@_factory()
@_number_option("--start", _NUMBER, "The first step. Default: the checkpoint's, or 0.")
@_number_option("--steps", _POSITIVE, "How many. Default: the rest of that epoch.")
@_runs_world_size
@_number_option("--micro-batches", _WholeNumber(1, 2**16), "Of each rank's share. Default: the loader's, or 1.")
@_number_option("--count", _WholeNumber(1, 1024), "How many steps to list for each measure. Default: 3.", default=3)
@_key
def preflight(state: Path | None, factory: str | None, key: str | None, **options: Any) -> Report:
    """Find a run's heaviest batches and its distinct shapes, without reading any data."""
    from planned_fetch.cli.preflight import preflight_steps

    saved = read_state(state, key)[0] if state else None
    return preflight_steps(saved, call_factory(factory, saved), **options)


@_command
@click.argument("factory")
@_number_option("--steps", _WholeNumber(2, 10_000), "How many steps to compare. Default: 8.", default=8)
def check(factory: str, steps: int) -> Report:
    """Check that a dataset resumes exactly. Exits with 1 if it does not.

    FACTORY is module:function or file.py:function, and returns your dataset or loader.
    """
    from planned_fetch.testing.resume import run_checks

    results = run_checks(Factory(factory), steps)
    has_failed = any(result.passed is False for result in results)
    rows = [{"check": each.name, "passed": each.passed, "detail": each.detail} for each in results]
    return Report({"exact": not has_failed, "checks": rows}, exit_code=int(has_failed))


@_command
@click.argument("factory")
@_number_option("--batch-size", _POSITIVE, "One rank's. Default: the loader's global one, or 32.")
@_number_option("--max-workers", _WholeNumber(0, 1024), "Default: the number of CPUs.")
@click.option("--seconds", type=click.FloatRange(0.01, 3600), default=2.0, help="For each trial. Default: 2.")
def tune(factory: str, batch_size: int | None, max_workers: int | None, seconds: float) -> Report:
    """Find the fastest workers and threads, beside torch's loader.

    FACTORY is module:function or file.py:function, and returns your dataset or loader.
    """
    if math.isnan(seconds):
        raise Refusal("--seconds must be a number from 0.01 to 3600, not nan.")
    from planned_fetch.cli.tune import tune_loader

    return tune_loader(call_factory(factory, None), batch_size, max_workers, seconds)


@_command
@click.argument("paths", nargs=-1, required=True)
@click.option("--out", metavar="FILE", required=True, help="The manifest's path or URL. An earlier one is replaced.")
@click.option("--format", "name", type=click.Choice(list(_FORMATS)), default="parquet", help="Default: parquet.")
@_ray
@_number_option("--workers", _WholeNumber(1, 1024), "With --ray, how many files are indexed at once.")
def manifest(paths: tuple[str, ...], out: str, name: str, ray: str | None, workers: int | None) -> Report:
    """Open a dataset's files once, and write a manifest for manifest=.

    PATHS are the dataset's paths=, with a glob or a brace pattern in quotes.
    """
    from planned_fetch.io.client import DEFAULT_CONCURRENT_REQUESTS
    from planned_fetch.io.manifest import open_dataset

    if workers and not ray:
        raise Refusal("--workers needs --ray. On this machine, files are indexed in threads.")
    executor, (module, constant) = _ray_workers(ray, workers), _FORMATS[name]
    kind = getattr(importlib.import_module(f"planned_fetch.formats.{module}"), constant)
    records = open_dataset(kind, paths, None, DEFAULT_CONCURRENT_REQUESTS, out, rewrite=True, executor=executor).records
    sizes = [record.size for record in records]
    return Report({"manifest": out, "format": name, "files": len(sizes), "data_bytes": sum(sizes)})


@_command
@click.argument("paths", nargs=-1)
@click.option("--out", type=click.Path(path_type=Path, file_okay=False), required=True, help="The shards' folder.")
@click.option(
    "--tokenizer",
    "tokenizer_name",
    metavar="NAME",
    required=True,
    help="A tokenizer.json, a folder that has one, or a model on the Hugging Face Hub.",
)
@click.option("--column", default="text", help="The column of text. Default: text.")
@click.option("--where", metavar="SQL", help="Only the rows that pass this filter.")
@click.option("--format", type=click.Choice(["parquet", "jsonl", "paimon"]), help="Default: as the paths look.")
@_factory(help="In place of PATHS, a function that returns any dataset of texts.")
@click.option("--eos", metavar="TOKEN", help="The token to end each document with. Default: the tokenizer's usual one.")
@click.option("--no-eos", is_flag=True, help="Append no token.")
@click.option("--skip-bad-rows", is_flag=True, help="Make an empty document of a row that has no text, and go on.")
@_number_option("--shard-tokens", _POSITIVE, "The tokens after which a shard ends. Default: 2**30.", default=2**30)
@_number_option("--workers", _WholeNumber(0, 1024), "Default: the number of CPUs.")
@_ray
def tokenize(ray: str | None, **options: Any) -> Report:
    """Tokenize a column of text into Megatron's .bin and .idx files.

    PATHS are Parquet or JSON lines files, folders or globs, or a Paimon table's folder. To go on after a kill, run the
    same command again.
    """
    from planned_fetch.cli.tokenize import tokenize_texts

    return tokenize_texts(executor=_ray_workers(ray, options["workers"]), **options)


def _ray_workers(address: str | None, count: int | None) -> Any:
    if address is None:
        return None
    if not count:
        raise Refusal("--ray needs --workers, the number of the cluster's CPUs to use.")
    from planned_fetch.integrations.ray import RayWorkers

    return RayWorkers(count, address=address)


@_command
@click.argument("state", type=_INPUT, required=False)
@_factory(required=True, help="A function that returns the run's loader, or with a STATE its dataset.")
@_number_option("--start", _NUMBER, "The first step. Default: the STATE's next, or 0.")
@_number_option("--steps", _POSITIVE, "How many.", required=True)
@_runs_world_size
@click.option("--ranks", metavar="A-B,C", help="The ranks that use this machine's cache. Default: all.")
@click.option("--dry-run", is_flag=True, help="Only say how many bytes are needed, and whether they fit.")
@_key
def warm(
    state: Path | None, factory: str, world_size: int | None, ranks: str | None, key: str | None, **options: Any
) -> Report:
    """Fill cache_dir with what some steps will read.

    To go on after a kill, run the same command again.
    """
    from planned_fetch.cli.warm import warm_steps

    saved = read_state(state, key)[0] if state else None
    return warm_steps(saved, call_factory(factory, saved), world_size, ranks, **options)


def _require_writable(state: Path | None, **options: Path | None) -> None:
    """Refuse an output file that cannot or must not be written, before any work. Each is named as its option."""
    paths = {option: path for option, path in options.items() if path}
    if len(set(map(os.path.realpath, paths.values()))) < len(paths):
        raise Refusal(f"--{' and --'.join(paths)} name the same file. Give each its own.")
    for option, path in paths.items():
        if not path.parent.is_dir():
            raise Refusal(f"--{option} is {path}, but there is no folder {path.parent}.")
        if (suffixes := _SUFFIXES.get(option)) and path.suffix.lower() not in suffixes:
            raise Refusal(f"--{option} is {path}, but must end in one of {', '.join(suffixes)}.")
        if state and path.exists() and any(each.samefile(state) for each in (path, path.resolve().parent)):
            raise Refusal(f"{path} belongs to the checkpoint, and would be overwritten. Write to another file.")


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep what the user's code prints out of the answer. C libraries and child processes write to the descriptor."""
    original = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, _STDOUT)
        os.close(original)
