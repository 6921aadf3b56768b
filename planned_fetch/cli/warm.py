"""The `warm` command: fill each source's `cache_dir` with the samples that some ranks read in some steps."""

import functools
import math
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import click
import numpy as np

from planned_fetch.checkpoint.state import Checkpoint
from planned_fetch.cli.factory import dataset_and_planner, planner_to_come, require_fixed_seed, world_size_of
from planned_fetch.cli.output import Refusal, Report
from planned_fetch.datasets.wrappers import leaves, sources_in
from planned_fetch.io.cache import Cache
from planned_fetch.io.disk_cache import CacheItem, DiskCache, bytes_of
from planned_fetch.io.progress import mapped, with_progress
from planned_fetch.planning.lookahead import Lookahead, lookaheads_for
from planned_fetch.planning.planner import Planner
from planned_fetch.planning.resume import listed_timeline_of
from planned_fetch.planning.settings import sources_of
from planned_fetch.tables.budget import USABLE_SHARE
from planned_fetch.tables.ranges import RangeSource, reader_of
from planned_fetch.tables.rows import TableSource, table_of, warming_of
from planned_fetch.tables.warmed import MAX_INDEXES, Warming
from planned_fetch.util import MAX_INT64, Indices, size_text

_MAX_SAMPLES = 2**27
_SAMPLES_AT_ONCE = 2**18
# Each has a decoded block in memory, and sends many requests at once.
_THREADS = 4
# What a file has beyond its columns.
_FILE_BYTES = 256


def _parse_ranks(text: str | None, world_size: int) -> list[int]:
    """Return the ranks that `--ranks` lists, as in `0-3,8`."""
    ranks = set(range(world_size) if text is None else ())
    for part in text.split(",") if text is not None else ():
        match = re.fullmatch(r" *([0-9]{1,9})(?:-([0-9]{1,9}))? *", part)
        if not match or not int(match[1]) <= (last := int(match[2] or match[1])) < world_size:
            raise Refusal(f"--ranks takes numbers such as 3 or 0-7,16 below --world-size {world_size}, not {text!r}.")
        ranks.update(range(int(match[1]), last + 1))
    return sorted(ranks)


def warm_steps(
    saved: Checkpoint | None,
    made: Any,
    given_world_size: int | None,
    listed_ranks: str | None,
    *,
    start: int | None,
    steps: int,
    dry_run: bool,
) -> Report:
    """Say what these steps need, refuse if that does not fit, and fetch what is not there yet."""
    dataset, planner = dataset_and_planner(made)
    if dataset is None or (planner is None and saved is None):
        raise Refusal("The factory must return the run's loader, or its dataset if a STATE is given.")
    known_world_size = given_world_size or world_size_of(made)
    ranks = _parse_ranks(listed_ranks, world_size := known_world_size or 1)
    _require_own_list(planner, world_size, ranks)
    planner = planner_to_come(saved, made, known_world_size)
    if saved is None:
        require_fixed_seed(made)
    start = (saved.step if saved else 0) if start is None else start
    if start + steps > MAX_INT64:
        raise Refusal(f"Steps are below 2**63, and {steps} from {start} are not.")
    wanted = range(start, start + steps)
    lookaheads = {id(source): each for source, each in lookaheads_for(dataset, "", planner, 1, 0, world_size)}
    members = {id(leaf): (name, leaf) for name, member in sources_of(dataset).items() for leaf in leaves(member)}
    warmers = {number: _warmer_of(name, leaf) for number, (name, leaf) in members.items()}
    if all(isinstance(warmer, str) for warmer in warmers.values()):
        name, leaf = next(iter(members.values()))
        raise Refusal(f"There is nothing to warm: {_label(name, leaf)} {warmers[id(leaf)]}.")

    folders: dict[str, _Folder] = {}
    rows = []
    for number, (name, leaf) in members.items():
        row: dict[str, Any] = {"source": name, "dataset": type(leaf).__name__, "samples": None, "left_out": None}
        if isinstance(warmer := warmers[number], str):
            row["left_out"] = f"It {warmer}."
        else:
            indices = _indices_read(lookaheads[number], wanted, ranks)
            row["samples"] = len(indices)
            if len(indices):
                warming = warmer.plan(indices)
                folders.setdefault(os.path.realpath(warmer.disk.path), _Folder(wanted, len(ranks))).add(
                    warming, warmer.disk
                )
                if warming.left_out:
                    row["left_out"] = f"The values of {', '.join(warming.left_out)} are read in place."
        rows.append(row)

    for folder in folders.values():
        folder.require_room()
    for folder in folders.values():
        click.echo(f"{folder.need()}, which has room for {size_text(folder.room_bytes)}.", err=True)
    for folder in () if dry_run else folders.values():
        folder.fill()
    facts = {"first_step": start, "steps": steps, "world_size": world_size, "ranks": len(ranks), "filled": not dry_run}
    tables = {"caches": [folder.row() for folder in folders.values()], "sources": rows}
    return Report(facts | tables, json_only=() if rows[0]["source"] else ["source"])


def _require_own_list(planner: Planner | None, world_size: int, ranks: Sequence[int]) -> None:
    """Refuse other ranks than the one that a per-rank sampler lists for, since their samples are not known here."""
    owner = (timeline := listed_timeline_of(planner)) and timeline.owner
    if owner and (list(ranks), world_size) != ([owner.rank], owner.world_size):
        raise Refusal(
            f"The factory's sampler lists only the samples of rank {owner.rank} of {owner.world_size}, which is "
            f"--world-size {owner.world_size} --ranks {owner.rank}. Warm each rank with a factory that has its sampler."
        )


class _Warmer(NamedTuple):
    """A source's disk cache, and the function that says what it needs for some samples."""

    disk: DiskCache
    plan: Callable[[Indices], Warming]


def _warmer_of(name: str, leaf: Any) -> _Warmer | str:
    """Return how to warm a dataset, or else the end of a sentence that says why it is left out."""
    cache: Cache
    plan: Callable[[Indices], Warming]
    if not (isinstance(leaf, TableSource | RangeSource) and sources_in(leaf)):
        return "is not one of planned_fetch's datasets. If it wraps one, use Map in its place"
    if isinstance(leaf, TableSource):
        blocks = table_of(leaf).blocks
        cache, is_remote, plan = blocks.cache, blocks.storage.is_remote, functools.partial(warming_of, leaf)
    elif (reader := reader_of(leaf)) is None or reader.is_direct:
        return "reads local files in place"
    else:
        cache, is_remote, plan = reader.cache, reader.is_remote, reader.warming
    if cache.disk is not None:
        return _Warmer(cache.disk, plan)
    if is_remote:
        raise Refusal(f"{_label(name, leaf)} has no cache_dir= to fill. Give it one, in the factory and in the run.")
    return "is local, and has no cache_dir= for what it decodes"


def _label(name: str, leaf: Any) -> str:
    return type(leaf).__name__ + (f" in {name!r}" if name else "")


def _indices_read(lookahead: Lookahead, steps: range, ranks: Sequence[int]) -> Indices:
    """Return the source's indices that these ranks read, in the order of their steps."""
    step_size = lookahead.between_amendments(steps.start).share_size * len(ranks)
    if step_size * len(steps) > _MAX_SAMPLES:
        raise Refusal(f"At most 2**27 samples are warmed at once, which here is --steps {_MAX_SAMPLES // step_size}.")
    is_all = len(ranks) == lookahead.world_size
    readers = [lookahead.of_all_ranks()] if is_all else [attrs.evolve(lookahead, rank=rank) for rank in ranks]
    count = max(_SAMPLES_AT_ONCE // step_size, 1)
    pieces = []
    chunks = (steps[first : first + count] for first in range(0, len(steps), count))
    for own in with_progress(chunks, "Planning: {} steps", len(steps), len):
        indices, numbers = map(np.concatenate, zip(*(reader.reads(own) for reader in readers), strict=True))
        pieces.append(indices[numbers.argsort(kind="stable")])
    return np.concatenate(pieces)


class _Folder:
    """What goes into one `cache_dir`. An item's size is an estimate until it is there."""

    def __init__(self, steps: range, rank_count: int) -> None:
        self._steps, self._rank_count, self._lock = steps, rank_count, threading.Lock()
        self._warmings: list[Warming] = []
        self._sizes: dict[str, int] = {}
        self._openings = Counter[str]()
        self._needed_bytes = self._found_bytes = 0

    def add(self, warming: Warming, disk: DiskCache) -> None:
        # Sources that name one folder may give it different bounds, and each evicts down to its own.
        if not self._warmings or disk.budget_bytes < self._disk.budget_bytes:
            self._disk: DiskCache = disk
        self._warmings.append(warming)
        self._openings[key := warming.warmed.list_key()] += 1
        if self._openings[key] > MAX_INDEXES:
            raise Refusal(
                f"The factory opens the same files more than {MAX_INDEXES} times with the cache_dir "
                f"{disk.path.parent}, and no more can be warmed. Open them once, and use that dataset in each place."
            )
        sizes = dict.fromkeys(warming.kept_keys, 0.0) | {item.key: size for own in warming.stages for item, size in own}
        for key in (key for key in sizes if key not in self._sizes):
            found = disk.size_of(key)
            self._sizes[key] = found or math.ceil(sizes[key]) + _FILE_BYTES
            self._needed_bytes += self._sizes[key]
            self._found_bytes += found

    @functools.cached_property
    def room_bytes(self) -> int:
        """The bytes that can be put in without evicting any of them."""
        return int(USABLE_SHARE * self._disk.capacity_bytes())

    def need(self) -> str:
        steps = f"Steps {self._steps[0]} to {self._steps[-1]}"
        return f"{steps} need about {size_text(self._needed_bytes)} in {self._disk.path.parent}"

    def require_room(self) -> None:
        if self._needed_bytes <= self.room_bytes:
            return
        enough = math.ceil(self._needed_bytes / USABLE_SHARE**2)
        is_disk_full = self._disk.capacity_bytes() < self._disk.budget_bytes
        more = "free some of its disk" if is_disk_full else f"raise the dataset's cache_bytes to {enough:_}"
        fewer = int(USABLE_SHARE * len(self._steps) * self.room_bytes / self._needed_bytes)
        remedies = [f"warm about --steps {fewer}"] * (fewer > 0) + ["warm fewer --ranks"] * (self._rank_count > 1)
        remedy = ", or ".join([*remedies, more]).capitalize()
        raise Refusal(f"{self.need()}, which has room for {size_text(self.room_bytes)}. {remedy}.")

    def fill(self) -> None:
        # So that room is made by evicting anything else.
        self._disk.prefer(list(self._sizes))
        for depth in range(max(len(warming.stages) for warming in self._warmings)):
            loads = [
                functools.partial(self._load, warming.warmed.cache, item)
                for warming in self._warmings
                for stage in warming.stages[depth : depth + 1]
                for item, _ in stage
                if item.key not in self._disk
            ]
            mapped(lambda load: load(), loads, "Warming: {} parts", _THREADS)
        for warming in self._warmings:
            warming.finish()
        if not all(item.key in self._disk for each in self._warmings for stage in each.stages for item, _ in stage):
            raise Refusal(
                f"Something else has evicted warmed rows from {self._disk.path.parent}. Run this again alone."
            )

    def row(self) -> dict[str, Any]:
        sizes = {"needed_bytes": self._needed_bytes, "found_bytes": self._found_bytes, "room_bytes": self.room_bytes}
        return {"cache_dir": str(self._disk.path.parent), **sizes}

    def _load(self, cache: Cache, item: CacheItem) -> None:
        entry = cache.get_once(item)
        size = self._disk.size_of(item.key)
        with self._lock:
            self._needed_bytes += (size or bytes_of(entry)) - self._sizes[item.key]
        self.require_room()
        if not size:
            raise Refusal(f"{self._disk.path.parent} cannot be written to. Free some of its disk, or choose another.")
