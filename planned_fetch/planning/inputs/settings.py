"""All that is in force from one step on."""

import functools

import attrs

from planned_fetch.identity.description import Description
from planned_fetch.planning.inputs.blocks import BlockShuffle
from planned_fetch.planning.inputs.inventory import Inventory
from planned_fetch.planning.inputs.sampling import Sampling

# The most units that are computed at once, for a step or a group that cannot be planned one share at a time.
MAX_UNITS_AT_ONCE = 2**24


@attrs.frozen(kw_only=True, eq=False)
class Settings:
    inventory: Inventory
    global_batch_size: int
    seed: int
    shuffle: bool | BlockShuffle
    drop_last: bool
    group_by_length: int | None = None
    sampling: Sampling | None = None

    def __attrs_post_init__(self) -> None:
        part, is_mixed = self.inventory.any_part, self.inventory.weights is not None
        if self.sampling and (is_mixed or part.rule):
            raise ValueError("A Mixture or a Packed dataset decides its own order, so it excludes this sampler.")
        if self.group_by_length and part.rule:
            raise ValueError("group_by_length is for padded batches. Packs are all of about one length already.")
        if self.group_by_length and part.lengths is None:
            raise ValueError("group_by_length needs lengths=: an array, a .npy file or the name of a column.")
        at_once = self.global_batch_size * (self.group_by_length or 1)
        if (is_mixed or self.needs_whole_steps) and at_once > MAX_UNITS_AT_ONCE:
            what = "global_batch_size" + (" times group_by_length" if self.group_by_length else "")
            raise ValueError(f"With these settings {what} must be at most 2**24, but it is {at_once}.")
        if isinstance(self.shuffle, BlockShuffle) and self.shuffle.block_size is None:
            for each in self.inventory.parts.values():
                if each.blocks is None:
                    raise ValueError(
                        f"BlockShuffle needs blocks, and {each.label} has none of its own. Pass "
                        "BlockShuffle(block_size=...), the number of consecutive samples that are stored together."
                    )

    @functools.cached_property
    def needs_whole_steps(self) -> bool:
        """Whether a share of a step, or its token count, depends on the step's other keys."""
        part = self.inventory.any_part
        return bool(part.lengths or part.costs) or isinstance(self.shuffle, BlockShuffle)

    @property
    def keys_per_step(self) -> int:
        """An estimate, where steps hold packs."""
        return self.global_batch_size * max(part.keys_per_unit for part in self.inventory.parts.values())

    @functools.cached_property
    def description(self) -> Description:
        blocks = self.shuffle if isinstance(self.shuffle, BlockShuffle) else None
        return (self.sampling.description if self.sampling else self.inventory.settings).including(
            global_batch_size=self.global_batch_size,
            shuffle="blocks" if blocks else bool(self.shuffle),
            window_blocks=blocks.window_blocks if blocks else None,
            block_size=blocks.block_size if blocks else None,
            drop_last=self.drop_last,
            group_by_length=self.group_by_length,
        )
