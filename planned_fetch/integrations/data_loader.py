"""torch's `DataLoader`, by signature and defaults, over a planner and our loader."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.context import BaseContext
from typing import Any, Generic, TypeVar

import attrs
import torch
from torch.utils import data

from planned_fetch.arguments import integer_in
from planned_fetch.checkpoint import Checkpoint
from planned_fetch.identity.datasets import length_of
from planned_fetch.integrations.distributed import draw_seed
from planned_fetch.integrations.samplers import AlsoSetsEpoch, Translation, translate
from planned_fetch.loader.loader import PlannedSampleLoader
from planned_fetch.loader.ranks import Ranks, whole_job
from planned_fetch.loader.sampler import SamplerStandIn
from planned_fetch.planning.planner import Planner, replanned

_Sample = TypeVar("_Sample", covariant=True)


class DataLoader(PlannedSampleLoader, Generic[_Sample]):
    """A stand-in for torch's `DataLoader` that resumes exactly. `batch_size` is for each rank.

    It takes the further options of `PlannedSampleLoader`. It is no subclass of torch's, which trainers would
    rebuild as a stock loader.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        replication: int = 1,
        **options: Any,
    ) -> None:
        if batch_sampler is not None:
            if batch_size != 1 or shuffle or sampler is not None or drop_last:
                raise ValueError("batch_sampler excludes batch_size, shuffle, sampler and drop_last.")
            sampler, batch_size, drop_last = _unwrapped(batch_sampler)
        if sampler is not None and shuffle:
            raise ValueError("sampler excludes shuffle=True: the sampler decides the order.")
        if batch_size is None and drop_last:
            raise ValueError("batch_size=None makes no batches, so it excludes drop_last.")
        length = length_of(dataset)
        order = Translation(bool(shuffle)) if sampler is None else translate(sampler, length, drop_last)
        if isinstance(sampler, data.DistributedSampler):
            if process_group is not None or (rank, world_size) not in [
                (None, None),
                (sampler.rank, sampler.num_replicas),
            ]:
                raise ValueError("The DistributedSampler already gives the ranks. Leave the loader's out.")
            rank, world_size, seed = sampler.rank, sampler.num_replicas, sampler.seed if seed is None else seed
        ranks = Ranks.checked(rank, world_size, process_group, replication)

        self.batch_size = None if batch_size is None else integer_in(batch_size, "batch_size", 1)
        self.drop_last, self.generator = bool(drop_last), generator
        self.num_workers, self.pin_memory = num_workers, pin_memory
        self.collate_fn = collate_fn or (data.default_convert if batch_size is None else data.default_collate)
        self._has_seed = seed is not None
        self._awaits_ranks = not ranks.are_given
        self._step_size = (self.batch_size or 1) * integer_in(options.get("micro_batches", 1), "micro_batches", 1)
        self._replication = ranks.replication
        planner = Planner(
            dataset,
            global_batch_size=self._step_size * (ranks.resolve().world_size if ranks.are_given else 1),
            seed=draw_seed(order.generator or generator) if seed is None else seed,
            shuffle=order.shuffle,  # type: ignore[arg-type]
            drop_last=bool(drop_last),
        )
        super().__init__(
            dataset,
            planner,
            num_workers=num_workers,
            collate_fn=functools.partial(_only, self.collate_fn) if batch_size is None else collate_fn,
            pin_memory=bool(pin_memory),
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            prefetch_factor=prefetch_factor,
            persistent_workers=bool(persistent_workers),
            world_size=1,
            **options,
        )
        if ranks.are_given:
            self._run.ranks = ranks
        self._run.seed_is_free = not self._has_seed
        self._run.cursor.restarts_after_break = not planner.shuffle
        if isinstance(sampler, data.DistributedSampler):
            self._follow(sampler)

    def __iter__(self) -> Iterator[Any]:
        self._warn_if_unsharded()
        return super().__iter__()

    def endless(self) -> Iterator[Any]:
        self._warn_if_unsharded()
        return super().endless()

    def _warn_if_unsharded(self) -> None:
        if self._awaits_ranks and self._run.required_planner().shuffle and (peers := whole_job()):
            warnings.warn(
                f"This DataLoader shuffles but is not sharded, so each of the {len(peers.ranks)} ranks reads every "
                "sample. Give it a DistributedSampler or process_group=, or world_size=1 if that is meant.",
                stacklevel=3,
            )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As for `PlannedSampleLoader`, but a loader that was given no seed adopts the checkpoint's."""
        if not self._has_seed:
            saved, run = Checkpoint.from_state(state), self._run
            saved.require_same_run(attrs.evolve(run.checkpoint(), seed=saved.seed))
            run.cursor.require_valid(saved.step, saved.epoch)
            run.replan(replanned(run.required_planner(), seed=saved.seed))
            run.seed_is_free = False
        super().load_state_dict(state)

    def _shard(self, ranks: Ranks) -> None:
        if not self._awaits_ranks:
            return
        ranks = Ranks.checked(ranks.rank, ranks.world_size, ranks.group, self._replication)
        planner = self._run.required_planner()
        self._run.replan(replanned(planner, global_batch_size=self._step_size * ranks.resolve().world_size))
        self._run.ranks, self._awaits_ranks = ranks, False

    def _follow(self, sampler: "data.DistributedSampler[Any]") -> None:
        stand_in = SamplerStandIn(self._run.cursor)
        stand_in.set_epoch(sampler.epoch)
        vars(sampler)["set_epoch"] = AlsoSetsEpoch(sampler.set_epoch, stand_in.set_epoch)
        self.sampler = sampler


def _unwrapped(batch_sampler: Any) -> tuple[Any, int, bool]:
    if type(batch_sampler) is not data.BatchSampler:
        raise TypeError(
            f"The batch_sampler {type(batch_sampler).__name__} cannot be planned, so it could not be resumed "
            "exactly. Use batch_size and sampler; or keep it and read its indices with "
            "PlannedSampleLoader.fetch_samples."
        )
    return batch_sampler.sampler, batch_sampler.batch_size, batch_sampler.drop_last


def _only(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    return convert(samples[0])
