"""The six keys of a checkpoint, and the comparison that explains a refusal."""

from collections.abc import Mapping
from typing import Any

import attrs

from planned_fetch.arguments import integer_in, seed_from
from planned_fetch.identity.description import Description

VERSION = 1
_KEYS = ("version", "step", "epoch", "seed", "dataset", "plan")
_MAX_TEXT_LENGTH = 2**20

# What a field of the dataset's identity is called in a refusal, where its stored name would not do.
_LABELS = {
    "anchors": "anchor_row_ids",
    "keys": "group_key and order_key",
    "offsets": "window offsets",
    "rows": "rows selected by the filter",
    "subset": "subset indices",
    "uuid": "snapshot uuid",
    "where": "filter (where=)",
}


class CheckpointMismatch(ValueError):
    """A checkpoint was refused: it is damaged, too new, or was made with other data or settings."""


@attrs.frozen(kw_only=True)
class Checkpoint:
    """A position, and what it is a position in."""

    step: int
    epoch: int
    seed: int
    dataset: Description
    plan: Description

    @classmethod
    def from_state(cls, state: Any) -> "Checkpoint":
        if not isinstance(state, Mapping):
            raise CheckpointMismatch(
                f"A checkpoint is the dict that state_dict() returned, not {type(state).__name__}."
            )
        try:
            # The version first: a newer checkpoint need not have our keys.
            version = integer_in(state["version"], "version", 1) if "version" in state else VERSION
            if version <= VERSION:
                return cls._parse(state)
        except (TypeError, ValueError) as error:
            raise CheckpointMismatch(
                f"The checkpoint is damaged: {str(error).rstrip('.')}. "
                "Pass the dict that state_dict() returned, unchanged."
            ) from None
        raise CheckpointMismatch(
            f"The checkpoint has version {version}, which is newer than the version {VERSION} that this "
            "release reads. Upgrade planned_fetch."
        )

    @classmethod
    def _parse(cls, state: Mapping[Any, Any]) -> "Checkpoint":
        if missing := [key for key in _KEYS if key not in state]:
            raise ValueError(f"it lacks the keys {missing}, and has {list(state)!r:.200}")
        if unknown := [key for key in state if key not in _KEYS]:
            raise ValueError(f"it has the unknown keys {unknown!r:.200}")
        return cls(
            step=integer_in(state["step"], "step", 0),
            epoch=integer_in(state["epoch"], "epoch", 0),
            seed=seed_from(state["seed"]),
            dataset=_description(state, "dataset"),
            plan=_description(state, "plan"),
        )

    def to_state(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "step": self.step,
            "epoch": self.epoch,
            "seed": self.seed,
            "dataset": str(self.dataset),
            "plan": str(self.plan),
        }

    def require_same_run(self, current: "Checkpoint") -> None:
        """Raise `CheckpointMismatch` unless this position means the same samples in the `current` run."""
        settings = self.plan.including(seed=self.seed).differences(current.plan.including(seed=current.seed))
        data = self.dataset.differences(current.dataset)
        if not settings and not data:
            return
        lines = [
            f"  {_LABELS.get(name, name)}: {saved or 'not set'} in the checkpoint, {found or 'not set'} now"
            for name, (saved, found) in (data | settings).items()
        ]
        remedies = [self._dataset_remedy(data), self._settings_remedy(settings)]
        raise CheckpointMismatch(
            "\n".join(
                [
                    "The checkpoint stands for other samples than this loader's.",
                    *lines,
                    *filter(None, remedies),
                ]
            )
        )

    def _dataset_remedy(self, differing: Mapping[str, object]) -> str:
        snapshot, schema = self.dataset.get("snapshot"), self.dataset.get("schema")
        if snapshot and ("snapshot" in differing or "schema" in differing):
            return f"Open the table with snapshot_id={snapshot}, schema_id={schema}; snapshot_of(state) gives both."
        if snapshot and "uuid" in differing:
            return (
                f"This snapshot {snapshot} is not the one that was read: it is another table's, or a rollback "
                "reused its id. Open the original table, or start without the checkpoint."
            )
        return "Open the dataset as it was then, or start without the checkpoint." if differing else ""

    def _settings_remedy(self, differing: Mapping[str, tuple[str | None, str | None]]) -> str:
        if "planner" in differing and self.plan.get("planner"):
            return "It was saved by a loader without a planner: pass planner=None."
        arguments = ", ".join(f"{name}={saved}" for name, (saved, _) in differing.items() if saved)
        return f"Build the {'loader' if self.plan.get('planner') else 'planner'} with {arguments}." if differing else ""


def _description(state: Mapping[Any, Any], key: str) -> Description:
    text = state[key]
    if not isinstance(text, str):
        raise TypeError(f"{key} must be a string, not {type(text).__name__}")
    if len(text) > _MAX_TEXT_LENGTH:
        raise ValueError(f"{key} is over the limit of {_MAX_TEXT_LENGTH} characters")
    try:
        return Description.parse(text)
    except ValueError as error:
        raise ValueError(f"its {key} {error}") from None


def snapshot_of(state: Mapping[str, Any] | None) -> dict[str, int]:
    """The keywords that reopen a checkpoint's Paimon snapshot: `PaimonRows(table, **snapshot_of(state))`.

    They are `snapshot_id` and `schema_id`. Without a checkpoint there are none, which opens the latest.
    """
    if state is None:
        return {}
    dataset = Checkpoint.from_state(state).dataset
    snapshot, schema = dataset.get("snapshot") or "", dataset.get("schema") or ""
    if not (snapshot.isdigit() and schema.isdigit()):
        raise CheckpointMismatch(f"The checkpoint's dataset is not one Paimon snapshot: it is {dataset}.")
    return {"snapshot_id": int(snapshot), "schema_id": int(schema)}
