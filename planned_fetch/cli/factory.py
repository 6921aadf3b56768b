"""Call the user's factory, and rebuild a checkpoint's planner with what the factory made.

A factory returns a loader, a dataset or a planner, which is called `made` throughout. A checkpoint has only digests
of bulky inputs, such as lengths, so those must come from there.
"""

import contextlib
import importlib
import inspect
import os
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import click

from planned_fetch.checkpoint.mismatch import contrast, label_of_field, with_current_identities
from planned_fetch.checkpoint.state import Checkpoint, CheckpointMismatch
from planned_fetch.cli.output import Refusal
from planned_fetch.datasets.description import is_digest, split_field_name
from planned_fetch.datasets.identity import describe
from planned_fetch.planning.planner import Planner, dataset_identity_of, describe_settings
from planned_fetch.planning.resume import as_saved, epoch_for, listed_timeline_of, planner_for, replanned
from planned_fetch.planning.settings import is_packed

if TYPE_CHECKING:
    from planned_fetch.loader.loader import PlannedSampleLoader

# The settings that a checkpoint has only a digest of, and what users call them.
_BULKY = {"lengths": "lengths", "blocks": "blocks", "num_samples": "sampler"}


@attrs.frozen
class Factory:
    """The user's function, named as `module:function` or `file.py:function`.

    If it has a parameter named `state`, it is given the checkpoint. Whatever it raises becomes a `Refusal`.
    """

    reference: str
    state: dict[str, Any] | None = None

    def __call__(self) -> Any:
        where, _, name = self.reference.rpartition(":")
        if not (where and name.isidentifier()):
            raise Refusal(f"A factory is named as module:function or file.py:function, not {self.reference!r}.")
        try:
            function: Any = getattr(_import(where), name, None)
            if not callable(function):
                raise Refusal(f"{where} has no function {name!r}.")
            return function(state=self.state) if "state" in inspect.signature(function).parameters else function()
        except Refusal:
            raise
        except SystemExit as error:
            raise Refusal(
                f"{self.reference} exited with {error.code}. Keep a script's own work, such as parsing its arguments, "
                'out of the factory and under `if __name__ == "__main__":`.'
            ) from error
        except Exception as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename[0] != "<"]
            own = [frame for frame in frames if frame.filename not in (__file__, importlib.__file__)]
            location = f" at {own[0].filename}:{own[0].lineno}" if own else ""
            raise Refusal(f"{self.reference} raised {type(error).__name__}{location}: {error}") from error


def call_factory(reference: str | None, saved: Checkpoint | None) -> Any:
    """Return what the factory makes, or None if none was named."""
    if reference is None:
        return None
    if (made := Factory(reference, saved.to_state() if saved else None)()) is None:
        raise Refusal(f"{reference} returned None, not a loader, a dataset or a planner.")
    return made


def as_loader(made: Any) -> "PlannedSampleLoader | None":
    """Return `made` if it is a loader. It cannot be one unless torch is imported, so this never imports torch."""
    if "torch" not in sys.modules:
        return None
    from planned_fetch.loader.loader import PlannedSampleLoader

    return made if isinstance(made, PlannedSampleLoader) else None


def require_fixed_seed(made: Any) -> None:
    """Refuse a shuffled loader that drew its seed, since its steps are not those of the run."""
    if loader := as_loader(made):
        from planned_fetch.loader.loader import session_of

        if (session := session_of(loader)).seed_is_drawn and session.required_planner.shuffle:
            raise Refusal(
                "This DataLoader draws its seed, so the run would have another order. Give it seed=, or a STATE."
            )


def world_size_of(made: Any) -> int | None:
    """Return the number of distinct shares that the factory's loader was given, if it was given several ranks.

    One rank says nothing of the run, since a factory may take its ranks from a job that has not started.
    """
    if loader := as_loader(made):
        from planned_fetch.loader.loader import session_of

        if (ranks := session_of(loader).given_ranks).world_size and ranks.world_size > 1:
            return ranks.world_size // ranks.replication
    return None


def dataset_and_planner(made: Any) -> tuple[Any, Planner | None]:
    """Return the dataset and the planner in what a factory made. Either may be None."""
    if isinstance(made, Planner):
        return None, made
    if loader := as_loader(made):
        return loader.dataset, loader.planner
    return made, None


def missing_inputs(saved: Checkpoint) -> list[str]:
    """List the inputs that the steps depend on, and that the checkpoint does not hold."""
    changes = saved.history.all
    stored = {name for change in changes for name, _ in change.settings.fields}
    names = {split_field_name(name)[1] for name in stored}
    has_long_exclusions = any(is_digest(text) for change in changes for _, text in change.exclude)
    return [label for name, label in _BULKY.items() if name in names] + ["exclusions"] * has_long_exclusions


def rebuild_planner(saved: Checkpoint, made: Any = None) -> Planner:
    """Return the checkpoint's planner. Bulky inputs come from `made`, but settings and amendments never do."""
    dataset, own = dataset_and_planner(made)
    given = ["lengths"] * is_packed(dataset) + ["blocks"] * (dataset is not None)
    if own is not None:
        planner = as_saved(own, saved)
    elif missing := [name for name in missing_inputs(saved) if name not in given]:
        raise Refusal(
            f"The checkpoint has only a digest of its plan's {' and '.join(missing)}. "
            "Pass a --factory that returns the run's loader or planner."
        )
    else:
        planner = Planner.from_state(saved.to_state(), dataset=dataset)
    # Refuses a step that is not in the epoch.
    epoch_for(saved, planner)
    return planner


def choose_planner(saved: Checkpoint | None, made: Any, world_size: int) -> Planner:
    """Return the checkpoint's planner, or else the factory's as it would be on `world_size` ranks."""
    dataset, planner = dataset_and_planner(made)
    if saved:
        if dataset is not None:
            require_same_dataset(saved, made)
        planner = rebuild_planner(saved, made)
        require_same_shares(saved, planner, world_size)
    elif planner is None:
        raise Refusal("There is no plan. Pass a STATE, or a --factory that returns a loader or a planner.")
    elif world_size > 1 and (loader := as_loader(made)):
        from planned_fetch.loader.loader import session_of

        # A DataLoader's batch size is one rank's, so its steps grow with the number of ranks.
        if per_rank := session_of(loader).step_size_per_rank:
            _require_same_epochs(loader, world_size)
            planner = replanned(planner, global_batch_size=per_rank * world_size)
    return planner


def _require_same_epochs(loader: Any, world_size: int) -> None:
    """Refuse a DataLoader whose sampler would cut its epochs elsewhere on `world_size` ranks."""
    from torch.utils.data import DistributedSampler

    sampler, kind = loader.sampler, type(loader.sampler)
    if kind is DistributedSampler and sampler.drop_last and not loader.drop_last:
        length = len(sampler.dataset)
        if sampler.total_size != length - length % world_size:
            raise Refusal(
                "With drop_last=True, a DistributedSampler's epochs depend on its num_replicas, which is "
                f"{sampler.num_replicas} here. Give it the run's, num_replicas={world_size}."
            )


def planner_to_come(saved: Checkpoint | None, made: Any, world_size: int | None) -> Planner:
    """Return the planner that the factory's run will follow, from the checkpoint on or else from its start.

    That run may have amendments which the checkpoint lacks. If it would refuse the checkpoint, the latter's plan holds.
    """
    if saved and (own := dataset_and_planner(made)[1]) and not listed_timeline_of(own):
        with contextlib.suppress(CheckpointMismatch):
            if planner := _resumed_planner(saved, made, world_size):
                require_same_shares(saved, planner, world_size or 1)
                return planner
    return choose_planner(saved, made, world_size or 1)


def _resumed_planner(saved: Checkpoint, made: Any, world_size: int | None) -> Planner | None:
    """Return what the factory's loader, or one with its planner, would have after `load_state_dict`."""
    planner = choose_planner(None, made, world_size or 1)
    dataset, identity, amends = None, dataset_identity_of(planner), False
    if loader := as_loader(made):
        from planned_fetch.loader.loader import session_of

        session = session_of(loader)
        dataset, identity, amends = loader.dataset, session.identity, session.amends_to_fit
        if amends and world_size is None and session.step_size_per_rank is not None:
            amends = False
            click.echo(
                "This DataLoader's global batch size depends on its ranks, so the checkpoint's is assumed. "
                'To follow on_mismatch="amend", give the run\'s --world-size.',
                err=True,
            )
        if session.seed_is_drawn:
            planner = replanned(planner, seed=saved.seed)
    current = attrs.evolve(saved, seed=planner.seed, dataset=identity, plan=describe_settings(planner))
    resumed = planner_for(saved, current, planner, dataset, amends)
    epoch_for(saved, resumed)
    return resumed


def require_same_dataset(saved: Checkpoint, made: Any) -> None:
    """Refuse a loader or dataset whose identity is not the checkpoint's."""
    loader = as_loader(made)
    identity = Checkpoint.from_state(loader.state_dict()).dataset if loader else describe(made)
    saved = with_current_identities(saved, attrs.evolve(saved, dataset=identity))
    if differing := saved.dataset.differences(identity):
        listing = "; ".join(f"{label_of_field(name)} is {contrast(*values)}" for name, values in differing.items())
        raise Refusal(f"The factory's dataset is not the checkpoint's: {listing}. Open it as it was then.")


def require_same_shares(saved: Checkpoint, planner: Planner, batches_per_step: int) -> None:
    """Refuse other costs than the checkpoint's if a step is divided, since they decide who gets which key."""
    was, now = saved.plan.get("costs"), describe_settings(planner).get("costs")
    if batches_per_step > 1 and was != now:
        raise Refusal(
            f"Costs decide the ranks' shares, and their digest is {contrast(was, now)}. Pass a --factory that "
            "returns the run's loader or planner with the costs that it had, or ask for whole steps."
        )


def _import(where: str) -> Any:
    """Import a module or a file. A file too is imported by name, so that worker processes can find its classes."""
    file = Path(where).absolute() if where.endswith(".py") else None
    if file and not file.is_file():
        raise Refusal(f"There is no file {where}.")
    if (folder := str(file.parent) if file else os.getcwd()) not in sys.path:
        sys.path.insert(0, folder)
    module = importlib.import_module(file.stem if file else where)
    if file and not (module.__file__ and file.samefile(module.__file__)):
        raise Refusal(f"{where} has the name of another module, {module.__name__}. Rename it.")
    return module
