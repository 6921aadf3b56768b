"""The settings of a run and their amendments, as a checkpoint holds them. A stored format.

`plan` has the first settings. An amendment adds, under `@step:`, the settings that it changed, and under `@step:was:`
the fields that it changed of the dataset's identity, since `dataset` is always the latest. An empty value is none.
"""

import itertools
import re
from collections import Counter, defaultdict

import attrs

from planned_fetch.checkpoint.exclusions import MAX_EXCLUDED, parse_runs
from planned_fetch.identity.description import Description, field_name, split_field_name

MAX_AMENDMENTS = 1000
# Each amendment is held with all its settings, so many of them over many sources are refused.
_MAX_FIELDS = 2**22
_AMENDED = re.compile(r"@(\d{1,19})(?:\.(\d{1,4}))?:(was:)?([^:@]+)")
_AMENDABLE = frozenset({"global_batch_size", "weight", "epoch_size", "lengths", "blocks"})


@attrs.frozen(kw_only=True)
class Change:
    """All that is in force from a step on, and what else happened there."""

    at_step: int
    settings: Description
    dataset: Description
    skip_steps: int = 0
    # Pairs of a source and its indices, as text.
    exclude: tuple[tuple[str, str], ...] = ()

    def can_become(self, later: "Change") -> bool:
        """Whether an amendment could make the difference in settings. Sources may come and go."""
        both = {""} | (self.dataset.sources().keys() & later.dataset.sources().keys())
        differing = map(split_field_name, self.settings.differences(later.settings))
        are_alike = bool(self.dataset.sources()) == bool(later.dataset.sources())
        return are_alike and all(name in _AMENDABLE or source not in both for source, name in differing)


@attrs.frozen
class History:
    start: Change
    changes: tuple[Change, ...] = ()

    @classmethod
    def parse(cls, dataset: Description, plan: Description) -> "History":
        """Raises `ValueError` if it is not one. Costs are left out: they change no step."""
        amended: defaultdict[tuple[int, int], tuple[dict[str, str], dict[str, str]]] = defaultdict(lambda: ({}, {}))
        for name, value in plan.fields:
            if match := _AMENDED.fullmatch(name):
                amended[int(match[1]), int(match[2] or 0)][bool(match[3])][match[4]] = value
            elif "@" in name or ":" in name:
                raise ValueError(f"its plan has the unknown field {name!r:.60}")
        if len(amended) > MAX_AMENDMENTS or len(amended) * (len(plan.fields) + len(dataset.fields)) > 4 * _MAX_FIELDS:
            raise ValueError(f"its plan has {len(amended)} amendments, which is over the limit")
        places, datasets = sorted(amended), [dataset]
        for place in reversed(places):
            datasets.append(datasets[-1].patched(amended[place][1]))
        settings = Description(tuple(field for field in plan.fields if field[0][0] != "@")).without("costs")
        found = [Change(at_step=0, settings=settings, dataset=datasets.pop())]
        for place in places:
            found.append(_change(place[0], amended[place][0], found[-1].settings, datasets.pop()))
        texts = [text for change in found for _, text in change.exclude if not text.startswith("#")]
        if sum(len(run) for text in texts for run in parse_runs(text)) > MAX_EXCLUDED:
            raise ValueError("its plan excludes more than 2**24 samples")
        return cls(found[0], tuple(found[1:]))

    @property
    def all(self) -> tuple[Change, ...]:
        return (self.start, *self.changes)

    def as_plan(self) -> Description:
        fields, seen = dict(self.start.settings.fields), Counter[int]()
        for before, change in itertools.pairwise(self.all):
            own = {name: now or "" for name, (_, now) in before.settings.differences(change.settings).items()}
            own |= {f"was:{name}": was or "" for name, (was, _) in before.dataset.differences(change.dataset).items()}
            own |= {field_name(source, "exclude"): text for source, text in change.exclude}
            own |= {"skip_steps": str(change.skip_steps)} if change.skip_steps else {}
            place = f"@{change.at_step}" + (f".{seen[change.at_step]}" if seen[change.at_step] else "")
            fields |= {f"{place}:{name}": value for name, value in own.items()}
            seen[change.at_step] += 1
        return Description(tuple(sorted(fields.items())))

    def before(self, step: int) -> "History":
        """All that the steps before this one depend on."""
        return History(self.start, tuple(change for change in self.changes if change.at_step < step))

    def continued_by(self, other: "History", step: int) -> "History":
        """Our past, and from `step` on the other's settings, exclusions and amendments."""
        past, theirs = self.before(step), other.before(step)
        last, target = past.all[-1], attrs.evolve(theirs.all[-1], at_step=step, skip_steps=0, exclude=())
        bridge = [] if (last.settings, last.dataset) == (target.settings, target.dataset) else [target]
        excluded = {change.exclude for change in past.all}
        bridge += [attrs.evolve(target, exclude=own.exclude) for own in theirs.changes if own.exclude not in excluded]
        return History(past.start, (*past.changes, *bridge, *other.changes[len(theirs.changes) :]))

    def can_be_continued_by(self, other: "History", step: int) -> bool:
        past, theirs = self.before(step), other.before(step)
        skips = [
            {(change.at_step, change.skip_steps) for change in each.all if change.skip_steps} for each in (past, theirs)
        ]
        return past.all[-1].can_become(theirs.all[-1]) and skips[1] <= skips[0]


def _change(at_step: int, fields: dict[str, str], settings: Description, dataset: Description) -> Change:
    skip_steps = fields.pop("skip_steps", "0")
    if not (skip_steps.isdigit() and len(skip_steps) < 20 and max(at_step, int(skip_steps)) < 2**63):
        raise ValueError(f"its amendment at step {at_step} has a step that is out of range, or no number")
    names = [name for name in fields if split_field_name(name)[1] == "exclude"]
    exclude = tuple(sorted((split_field_name(name)[0], fields.pop(name)) for name in names))
    after = settings.patched(fields)
    return Change(at_step=at_step, settings=after, dataset=dataset, skip_steps=int(skip_steps), exclude=exclude)
