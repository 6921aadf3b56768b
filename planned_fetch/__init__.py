"""A plan-aware, ahead-of-fetch sample loader for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from planned_fetch.checkpoint import CheckpointMismatch, snapshot_of
from planned_fetch.planning.keys import SampleKey
from planned_fetch.planning.plan import StepPlan
from planned_fetch.planning.planner import Planner

if TYPE_CHECKING:
    from planned_fetch.loader.loader import PlannedSampleLoader
    from planned_fetch.sources.paimon import PaimonRows, PaimonWindows
    from planned_fetch.workers.errors import FetchError
    from planned_fetch.workers.seeding import rng

__all__ = [
    "CheckpointMismatch",
    "FetchError",
    "PaimonRows",
    "PaimonWindows",
    "PlannedSampleLoader",
    "Planner",
    "SampleKey",
    "StepPlan",
    "rng",
    "snapshot_of",
]

# Imported on first use, so that planning and reading checkpoints load neither torch nor pyarrow.
_HEAVY = {
    "FetchError": "workers.errors",
    "PaimonRows": "sources.paimon",
    "PaimonWindows": "sources.paimon",
    "PlannedSampleLoader": "loader.loader",
    "rng": "workers.seeding",
}


def __getattr__(name: str) -> Any:
    if name not in _HEAVY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HEAVY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
