"""Small runs that combine the stages at random."""

import attrs
import numpy as np
from hypothesis import strategies as st

from planned_fetch import BlockShuffle, Mixture, Packed, Planner
from tests.datasets import Numbers

CAPACITY = 16


def lengths_of(name, count):
    """Long-tailed, with some empty and some oversized. Those of a longer source begin with those of a shorter."""
    return np.random.default_rng(list(name.encode())).lognormal(1.2, 1, count).astype(int)


@attrs.frozen
class Run:
    sizes: dict
    weights: dict | None
    oversized: str | None
    mixture_options: dict
    planner_options: dict
    has_costs: bool

    def dataset(self):
        sources = {name: Numbers(size) for name, size in self.sizes.items()}
        if self.oversized:
            sources = {
                name: Packed(own, lengths_of(name, len(own)), CAPACITY, oversized=self.oversized)
                for name, own in sources.items()
            }
        return Mixture(sources, self.weights, **self.mixture_options) if self.weights else sources[""]

    def measures(self):
        lengths = {name: lengths_of(name, size) for name, size in self.sizes.items()}
        needs_lengths = not self.oversized and (self.has_costs or self.planner_options["group_by_length"])
        return {
            "lengths": (lengths if self.weights else lengths[""]) if needs_lengths else None,
            "costs": (lambda length: length**2) if self.has_costs else None,
        }

    def planner(self):
        return Planner(self.dataset(), **self.planner_options, **self.measures())

    def pieces(self, name):
        """Every (index, piece) that one epoch of this source holds."""
        lengths = lengths_of(name, self.sizes[name]).tolist()
        counts = [max(-(-length // CAPACITY), 1) if self.oversized == "split" else 1 for length in lengths]
        return [(index, piece) for index, count in enumerate(counts) for piece in range(count)]

    def length_of(self, key):
        whole = int(lengths_of(key.source, key.dataset_index + 1)[-1])
        return whole if self.oversized in (None, "alone") else min(whole - key.piece * CAPACITY, CAPACITY)


def weights_for(names):
    return st.fixed_dictionaries({name: st.sampled_from([0.5, 1, 1, 3]) for name in names})


@st.composite
def runs(draw):
    names = draw(st.sampled_from([[""], [""], ["a"], ["a", "b/é"], ["a", "b/é", "c"]]))
    oversized = draw(st.sampled_from([None, None, None, "truncate", "alone", "split"]))
    blocks = st.builds(BlockShuffle, window_blocks=st.integers(1, 4), block_size=st.integers(1, 20))
    return Run(
        sizes={name: draw(st.integers(30, 60)) for name in names},
        weights=None if "" in names else draw(weights_for(names)),
        oversized=oversized,
        mixture_options={
            "epoch_size": draw(st.none() | st.integers(8, 50)),
            "one_source_per_step": draw(st.booleans()),
        },
        planner_options={
            "global_batch_size": draw(st.integers(1, 5)),
            "seed": draw(st.integers(0, 2**64 - 1)),
            "shuffle": draw(st.booleans() | blocks),
            "drop_last": draw(st.booleans()),
            "group_by_length": not oversized and draw(st.sampled_from([False, False, 2, 5])),
        },
        has_costs=draw(st.booleans()),
    )


def keys_of(planner, steps):
    return [list(planner.plan(step).keys) for step in steps]
