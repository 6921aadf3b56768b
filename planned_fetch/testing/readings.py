"""Reading a few steps of a subject: in this process, or in a new one."""

import itertools
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from planned_fetch.loader.loader import PlannedSampleLoader
from planned_fetch.testing.contents import digests_of
from planned_fetch.testing.subject import Subject

_BATCH_SIZE = 8
_CHILD = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as own; own.serve(sys.argv[1])"

# By step, the digests of its batch.
Reading = dict[int, dict[str, str]]


def small_loader(subject: Subject, **options: Any) -> PlannedSampleLoader:
    batch_size = min(subject.global_batch_size or _BATCH_SIZE, _BATCH_SIZE)
    # A dataset that came without its loader may need a collate_fn that we do not have.
    collation = {} if subject.options else {"collate_fn": _uncollated}
    return subject.loader(subject.planner_with(batch_size), **collation, **options)


def read_on(loader: PlannedSampleLoader, steps: range) -> Reading:
    """The loader stands at the first of these steps."""
    return dict(zip(steps, map(digests_of, itertools.islice(loader.endless(), len(steps))), strict=True))


def read(subject: Subject, steps: range, **options: Any) -> Reading:
    with small_loader(subject, **options) as loader:
        loader.seek(steps.start)
        return read_on(loader, steps)


def can_travel(factory: Callable[[], Any]) -> bool:
    try:
        return b"__main__" not in pickle.dumps(factory)
    except (AttributeError, TypeError, pickle.PicklingError):
        return False


def read_in_new_process(factory: Callable[[], Any], steps: range) -> Reading:
    """With another hash seed, as after a real restart, so that a set of strings has another order."""
    hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange")
        exchange.write_bytes(pickle.dumps((factory, steps)))
        command = [sys.executable, "-c", _CHILD, str(exchange), *map(str, sys.path)]
        child = subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": hash_seed}, capture_output=True)
        if child.returncode:
            last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise RuntimeError(f"The new process ended with {child.returncode}: {last_words}")
        reading: Reading = pickle.loads(exchange.read_bytes())
    return reading


def serve(path: str) -> None:
    """The new process's side."""
    warnings.simplefilter("ignore")
    factory, steps = pickle.loads(Path(path).read_bytes())
    Path(path).write_bytes(pickle.dumps(read(Subject.of(factory()), steps)))


def _uncollated(samples: Any) -> Any:
    return samples
