"""The public loader, and the checks of its options."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from multiprocessing.context import BaseContext
from typing import Any, Literal, NoReturn, TypeVar, overload

import attrs
import torch

from planned_fetch.checkpoint.state import Checkpoint
from planned_fetch.datasets.identity import describe, length_of
from planned_fetch.datasets.mixture import Mixture
from planned_fetch.datasets.wrappers import members, refuse_nesting
from planned_fetch.loader.device import DevicePrefetcher, DeviceTransform, Placement
from planned_fetch.loader.distributed import Ranks
from planned_fetch.loader.fetch import KeyRequest
from planned_fetch.loader.prefetch import Depth, Prefetcher
from planned_fetch.loader.session import EpochIterator, Session
from planned_fetch.loader.stats import LoaderStats, StatsCounter
from planned_fetch.packs import default_pack_collator
from planned_fetch.planning.keys import SampleKey
from planned_fetch.planning.micro_batches import Division
from planned_fetch.planning.plan import StepPlan
from planned_fetch.planning.planner import Planner, dataset_identity_of, units_per_epoch
from planned_fetch.planning.resume import listed_timeline_of, require_made_for
from planned_fetch.planning.settings import sources_of, unpacked
from planned_fetch.util import flag, integer_in, is_chosen, number_in, require_executor, seed_from, warn
from planned_fetch.workers.inspection import hidden_source, with_private_state
from planned_fetch.workers.process.executor import choose_context
from planned_fetch.workers.tasks import MAX_WORKERS, Cluster, ResetFn, WorkerConfig

logger = logging.getLogger("planned_fetch")

_MAX_THREADS = 1024

_Self = TypeVar("_Self", bound="PlannedSampleLoader")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class PlannedSampleLoader:
    """Iterates this rank's batches of a planner's steps, or fetches the samples of given keys.

    `for batch in loader` goes from the loader's position to the end of that epoch. `state_dict()` is that position, and
    `load_state_dict()` goes on from it, with any number of workers and ranks. Options that torch's `DataLoader` has
    keep their meaning.

    Args:
        dataset: A map-style dataset, a `Source`, a `Mixture` or a `Packed` dataset.
        planner: Says which samples each step holds. Without one, the loader only serves `fetch_samples`.
        num_workers: The worker processes. With 0, this process reads.
        executor: In place of `num_workers`, workers on other machines: `integrations.ray.RayWorkers(count)`.
        threads_per_worker: How many threads read in each worker, for a dataset that waits on a network. With
            more than one, only `planned_fetch.rng()` resumes exactly.
        collate_fn: Makes a batch of a list of samples, or of packs. The default gives what torch's does.
        transform: Called on each sample, with seeds of its own.
        rank: This process's rank. Give it with `world_size`. By default both come from `torch.distributed` or torchrun.
        world_size: The number of ranks that share each step. 1 makes the loader local.
        process_group: In place of those two, a process group or a dimension of a `DeviceMesh`.
        replication: How many consecutive ranks get the same batches, as under tensor parallelism.
        micro_batches: The batches that a rank's share of a step is delivered in, for gradient accumulation.
        micro_batch_size: In place of that, the most samples, or packs, in one batch. The number of micro-batches then
            follows each step's size and the ranks, and `last_plan.micro_batches` has it.
        agreement_timeout: The seconds to wait for the other ranks before the first batch, when all check that they
            have the same position. By default the process group's timeout, up to 300.
        seed: Decides the samples' randomness if there is no planner.
        identity: Replaces the dataset's own in checkpoints. It should change whenever an index means another sample.
        on_mismatch: With `"amend"`, a checkpoint of another batch size, mixture or grown table amends the plan, and
            is not refused.
        prefetch_factor: The batches in flight for each worker. By default it adapts.
        prefetch_bytes: The bound on all batches in flight. By default 256 MiB a worker.
        persistent_workers: Whether workers outlast a pass. If not, each pass sees the dataset as it then is.
        multiprocessing_context: How workers start: `"fork"`, `"forkserver"`, `"spawn"` or a context.
        worker_init_fn: Called with the worker's number, once in each worker process.
        worker_reset_fn: One function or a list, called in each worker as `f(dataset, epoch, generator)` before it
            reads an epoch.
        timeout: The seconds that one read may take before its worker is replaced. 0 is no limit.
        io_retries: How often a read is tried again after an `OSError` that may be transient.
        on_error: With `"replace"`, a sample that fails is replaced by another, which follows from its key.
        max_replaced_rate: The share of samples that may be replaced before that is an error too.
        own_generators: What to do about generators that the dataset and transforms hold, as those of albumentations and
            MONAI do: `"warn"` when one is drawn from, `"seed"` them for each sample, or `"ignore"` them.
        seed_globals: The global generators to seed for each sample. Naming fewer gives the same batches sooner, and a
            draw from one that is left out is an error.
        pin_memory: Whether batches are copied to pinned memory.
        device: Where batches are copied to, ahead of the trainer.
        device_transform: Called on `device` as `f(batch, generator)`, with seeds that follow from the step.
        device_prefetch: How many batches are on their way to the device. By default 2, and 0 without workers.
        device_copy: With `"direct"`, copies to a CUDA device start from the workers' shared memory.
    """

    # Only so that code which rebuilds torch's loaders gets as far as `batch_sampler`, which explains its refusal.
    prefetch_factor: int | None = None

    def __init__(
        self,
        dataset: Any,
        planner: Planner | None = None,
        *,
        num_workers: int = 0,
        executor: Cluster | None = None,
        threads_per_worker: int = 1,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        transform: Callable[[Any], Any] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        replication: int = 1,
        micro_batches: int = 1,
        micro_batch_size: int | None = None,
        agreement_timeout: float | None = None,
        seed: int | None = None,
        identity: Any = None,
        on_mismatch: Literal["raise", "amend"] = "raise",
        prefetch_factor: int | None = None,
        prefetch_bytes: int | None = None,
        persistent_workers: bool = True,
        multiprocessing_context: BaseContext | str | None = None,
        worker_init_fn: Callable[[int], object] | None = None,
        worker_reset_fn: ResetFn | Sequence[ResetFn] | None = None,
        timeout: float | None = 0,
        io_retries: int = 3,
        on_error: Literal["raise", "replace"] = "raise",
        max_replaced_rate: float = 0.01,
        own_generators: Literal["warn", "seed", "ignore"] = "warn",
        seed_globals: Iterable[str] = ("python", "numpy", "torch"),
        pin_memory: bool = False,
        device: torch.device | str | None = None,
        device_transform: DeviceTransform | None = None,
        device_prefetch: int | None = None,
        device_copy: Literal["pinned", "direct"] = "pinned",
    ) -> None:
        length = readable_length(dataset, identity)
        described = describe(dataset, identity)
        if planner is not None:
            if not isinstance(planner, Planner):
                raise TypeError(f"planner must be a Planner or None, not {type(planner).__name__}.")
            # A planner from a checkpoint has the identity that was given here; one from the dataset has its own.
            is_own = identity is not None and dataset_identity_of(planner) != described
            require_made_for(planner, dataset, lambda: describe(dataset) if is_own else described)
        is_fork_safe = all(getattr(member, "fork_safe", True) for member in members(dataset))
        config = WorkerConfig(
            dataset=dataset,
            length=length,
            identity=str(described),
            seed=_seed_of(planner, seed),
            transform=_function_or_none(transform, "transform"),
            collate_fn=_function_or_none(collate_fn, "collate_fn") or default_pack_collator(dataset),
            init_fn=_function_or_none(worker_init_fn, "worker_init_fn"),
            reset_fns=_reset_functions(worker_reset_fn),
            io_retries=integer_in(io_retries, "io_retries", 0, 100),
            replaces_errors=is_chosen(on_error, "on_error", "replace"),
            process_count=_process_count(num_workers, executor),
            cluster=executor,
            threads=integer_in(threads_per_worker, "threads_per_worker", 1, _MAX_THREADS),
            context=choose_context(multiprocessing_context, fork_safe=is_fork_safe),
            timeout_s=number_in(timeout or 0, "timeout", 0) or None,
            is_persistent=flag(persistent_workers, "persistent_workers"),
            own_generators=own_generators,
            seed_globals=seed_globals,
        )
        if config.timeout_s and config.is_inline:
            raise ValueError(
                "timeout needs num_workers > 0 or threads_per_worker > 1: a read on the trainer's own "
                "thread cannot be given up."
            )
        depth = Depth(
            worker_count=config.worker_count,
            thread_count=config.thread_count,
            prefetch_factor=_positive_or_none(prefetch_factor, "prefetch_factor"),
            prefetch_bytes=_positive_or_none(prefetch_bytes, "prefetch_bytes"),
        )
        device_transform = _function_or_none(device_transform, "device_transform")
        place = Placement.choose(device, flag(pin_memory, "pin_memory"), device_transform, device_prefetch, device_copy)
        stats = StatsCounter(number_in(max_replaced_rate, "max_replaced_rate", 0, 1))
        if agreement_timeout is not None:
            agreement_timeout = number_in(agreement_timeout, "agreement_timeout", 0)
        division = Division.checked(1, micro_batches, micro_batch_size)
        if micro_batch_size is not None and listed_timeline_of(planner):
            raise ValueError(
                "A sampler of your own decides the batches, so it excludes micro_batch_size. Use micro_batches."
            )
        self._session = Session(
            planner=planner,
            prefetcher=DevicePrefetcher(config, depth, stats, place) if place else Prefetcher(config, depth, stats),
            identity=described,
            given_ranks=Ranks.checked(rank, world_size, process_group, replication),
            amends_to_fit=is_chosen(on_mismatch, "on_mismatch", "amend"),
            micro_batches=division.micro_batches,
            micro_batch_size=division.micro_batch_size,
            agreement_timeout_s=agreement_timeout,
        )
        self.batch_sampler = BatchSamplerStandIn(self._session)
        self.sampler: Any = self.batch_sampler.sampler
        _warn_of_what_is_held(config)

    @property
    def dataset(self) -> Any:
        """The dataset that the loader was given."""
        return self._session.config.dataset

    @property
    def planner(self) -> Planner | None:
        """The planner in force, which a checkpoint may have amended."""
        return self._session.planner

    @property
    def step(self) -> int:
        """The first step not yet delivered. Prefetching never advances it."""
        return self._session.cursor.step

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next pass."""
        return self._session.cursor.epoch

    @property
    def last_plan(self) -> StepPlan | None:
        """The plan of the batch just delivered."""
        return self._session.last_plan

    def __len__(self) -> int:
        """The batches in the whole of `epoch`, wherever in it the cursor is."""
        self._session.config.require_same_length()
        return self._session.length()

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """One pass, to the end of an epoch. Its position is bound at the first `next()`."""
        _ = self._session.required_planner
        return EpochIterator(self._session)

    def endless(self) -> Iterator[Any]:
        """One pass after another, for trainers that count steps."""
        _ = self._session.required_planner
        return itertools.chain.from_iterable(map(EpochIterator, itertools.repeat(self._session)))

    def fetch_samples(self, keys: Iterable[SampleKey], *, advance: bool = True) -> dict[SampleKey, Any]:
        """The samples of these keys, transformed but not collated, in the keys' order.

        Outside a pass, fetching exactly the cursor's step (whole, or this rank's share) delivers that step,
        unless `advance` is false. Any other keys leave the cursor where it is.
        """
        request = KeyRequest.checked(keys, self.dataset)
        return dict(zip(request.keys, self._session.fetch(request, flag(advance, "advance")), strict=True))

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, but keep a restored or sought position in it that is not used yet."""
        self._session.cursor.set_epoch(epoch)
        self._session.follow_cursor()

    def seek(self, step: int) -> None:
        """Make `step` the next one delivered, forwards or backwards. Nothing in between is read."""
        self._session.cursor.seek(integer_in(step, "step", 0))
        self._session.follow_cursor()

    def reshard(
        self,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        micro_batches: int | None = None,
    ) -> None:
        """Go on with other ranks from `loader.step`, with the same global batches, workers and pass.

        A step of which only some micro-batches were delivered comes again from its start. To repeat one that was
        delivered whole, call `seek` too. Nothing is communicated until the next batch, when the ranks check that they
        agree. If the ranks are refused, nothing changes.

        Args:
            rank: This process's new rank. Give it with `world_size`. By default both come from `torch.distributed`.
            world_size: The number of ranks that now share each step.
            process_group: In place of those two, a process group or a dimension of a `DeviceMesh`.
            micro_batches: The batches that a rank's share is now delivered in. By default, as many as before.
        """
        session = self._session
        ranks = session.given_ranks.changed_to(rank, world_size, process_group)
        count = session.micro_batches if micro_batches is None else micro_batches
        self._reshard(ranks, Division.checked(1, count, session.micro_batch_size).micro_batches)

    def _reshard(self, ranks: Ranks, micro_batches: int) -> None:
        self._session.reshard(ranks, micro_batches)

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """The loader's position, as six ints and strings. Any rank's state resumes all ranks.

        Args:
            step: Gives the state as it was before this step instead, for a wrapper that holds batches ahead of the
                trainer. It counts from the start of the run, as `loader.step` does. The loader does not move.
        """
        if step is not None:
            if (step := integer_in(step, "step", 0)) > self.step:
                logger.warning("A resume from step %d passes over the undelivered steps from %d on.", step, self.step)
            return self._session.checkpoint(step).to_state()
        if self._session.has_left_cursor_behind:
            warn(
                f"Samples were fetched, but the cursor never moved from step {self.step}, so a resume will start "
                "there. Outside a pass, fetch exactly planner.plan(loader.step).keys; or call loader.seek(step)."
            )
        return self._session.checkpoint().to_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint. One that stands for other samples is refused, and nothing changes."""
        self._session.restore(Checkpoint.from_state(state))

    @overload
    def stats(self, *, since_last_call: Literal[False] = False) -> LoaderStats: ...
    @overload
    def stats(self, *, since_last_call: Literal[True]) -> dict[str, Any]: ...
    def stats(self, *, since_last_call: bool = False) -> LoaderStats | dict[str, Any]:
        """Figures since the first batch was asked for: speed, waiting, memory, restarts and bytes read.

        With `since_last_call`, they cover the time since the last such call, and come as a plain dict for a logger. It
        also has the seconds spent reading, transforming, collating and moving, and the slowest keys.
        """
        prefetcher = self._session.prefetcher
        return prefetcher.stats_since_last_call() if flag(since_last_call, "since_last_call") else prefetcher.stats()

    def close(self) -> None:
        """Stop the workers. Delivered batches and the position stay, and further use starts new workers."""
        self._session.prefetcher.close_when_idle()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def session_of(loader: PlannedSampleLoader) -> Session:
    """The loader's state, for integrations and tools, which need more of it than users do."""
    return loader._session  # noqa: SLF001


@attrs.frozen(eq=False)
class SamplerStandIn:
    """What trainers find as `loader.sampler`. It has a length, and passes `set_epoch` on.

    It refuses to be iterated, since a loader of torch's that was built on it would lose our seeds and position.
    """

    _session: Session

    def set_epoch(self, epoch: int) -> None:
        self._session.cursor.set_epoch(epoch)

    def __len__(self) -> int:
        """A rank's samples in an epoch, rounded up."""
        session = self._session
        session.config.require_same_length()
        return -(-units_per_epoch(session.required_planner, session.cursor.step) // session.ranks.resolve().world_size)

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "A planned_fetch loader cannot be rebuilt from its sampler, as skip_first_batches() and some trainers "
            "do: the copy would lose its seeds and its position. Iterate the loader itself, after "
            "load_state_dict() or seek()."
        )


class BatchSamplerStandIn(SamplerStandIn):
    """What trainers find as `loader.batch_sampler`."""

    @property
    def sampler(self) -> SamplerStandIn:
        return SamplerStandIn(self._session)

    @property
    def batch_size(self) -> int:
        """The largest batch that any rank gets from a full step. Lightning reads it for DeepSpeed."""
        return self._session.largest_batch_size(self._session.cursor.step)

    @property
    def drop_last(self) -> bool:
        return self._session.required_planner.drop_last

    def __len__(self) -> int:
        self._session.config.require_same_length()
        return self._session.length()


def _function_or_none(value: _Function | None, name: str) -> _Function | None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}.")
    return value


def _process_count(num_workers: int, executor: Cluster | None) -> int:
    count = integer_in(num_workers, "num_workers", 0, MAX_WORKERS)
    require_executor(executor, Cluster)
    if executor is None:
        return count
    if count not in (0, executor.count):
        raise ValueError(f"num_workers is {count}, but executor has {executor.count} workers. Leave num_workers out.")
    return executor.count


def _positive_or_none(value: int | None, name: str) -> int | None:
    return None if value is None else integer_in(value, name, 1)


def _reset_functions(value: ResetFn | Sequence[ResetFn] | None) -> tuple[ResetFn, ...]:
    functions = () if value is None else tuple(value) if isinstance(value, Sequence) else (value,)
    if not all(map(callable, functions)):
        raise TypeError(f"worker_reset_fn must be a function or a list of functions, not {value!r:.80}.")
    return functions


def readable_length(dataset: Any, identity: Any) -> int:
    """The dataset's length. Refuses what cannot be read, such as the bare lengths that a planner takes for sources."""
    if isinstance(dataset, Mixture) and identity is not None:
        raise ValueError("A Mixture is known by its sources. Give each of those an identity attribute instead.")
    for source in sources_of(dataset).values():
        length_of(unpacked(source))
        refuse_nesting(unpacked(source))
    return length_of(dataset)


def _seed_of(planner: Planner | None, seed: int | None) -> int:
    if planner is None:
        return seed_from(0 if seed is None else seed)
    if seed is not None and seed_from(seed) != planner.seed:
        raise ValueError(f"seed is {seed}, but the planner's is {planner.seed}. Give the seed to the planner only.")
    return planner.seed


def _warn_of_what_is_held(config: WorkerConfig) -> None:
    """Warn of private state, which a resume loses, and of sources that a wrapper hides from the loader."""
    if names := with_private_state(config.dataset, config.functions):
        warn(
            f"The private state of {' and '.join(names)} (its state_dict) is not saved in the loader's checkpoint, "
            "and each worker has its own copy. If that state is randomness, draw from planned_fetch.rng() "
            "instead, which needs no saving."
        )
    if hidden := hidden_source(config.dataset):
        warn(
            f"{hidden}. So it is read without bulk reads, and perhaps without its read-ahead, blocks and "
            "identity. To apply a function to each sample, use planned_fetch.Map(dataset, function), which keeps "
            "them all. To choose or join samples, use torch's Subset, ConcatDataset or StackDataset."
        )
