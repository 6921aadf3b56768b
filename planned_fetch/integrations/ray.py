"""Ray Train: a loader takes its rank from the worker's context."""

from typing import TypeVar

from planned_fetch.loader.loader import PlannedSampleLoader
from planned_fetch.loader.ranks import Ranks

try:
    import ray.train
except ImportError as error:
    raise ImportError(
        "This integration needs Ray Train, from the extra `ray`: pip install 'planned-fetch[ray]'", name="ray"
    ) from error

__all__ = ["prepare_loader"]

_Loader = TypeVar("_Loader", bound=PlannedSampleLoader)


def prepare_loader(loader: _Loader) -> _Loader:
    """Shard a loader among the training workers, unless it was given ranks. Call it before `load_state_dict`.

    It takes the place of Ray's `prepare_data_loader`, which rebuilds a loader or reads a batch ahead of the trainer.
    """
    if not isinstance(loader, PlannedSampleLoader):
        raise TypeError(
            f"prepare_loader takes a planned_fetch loader, not {type(loader).__module__}.{type(loader).__name__}. "
            "Use planned_fetch.DataLoader, or give this one to Ray's prepare_data_loader."
        )
    context = ray.train.get_context()
    loader._shard(Ranks(rank=context.get_world_rank(), world_size=context.get_world_size()))
    return loader
