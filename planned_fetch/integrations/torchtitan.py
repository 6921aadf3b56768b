"""The torchtitan integration: its loader interface over a planned loader, for any data-parallel degree.

torchtitan 0.3 takes rows of tokens, and 0.4 one flat sequence. Workers make rows for both.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch

from planned_fetch.datasets.blocks import BlockShuffle
from planned_fetch.integrations.trainers import require_supported, token_columns_of
from planned_fetch.loader.loader import PlannedSampleLoader
from planned_fetch.packs import PackCollator
from planned_fetch.planning.planner import Planner
from planned_fetch.planning.settings import is_packed
from planned_fetch.util import integer_in, needing_extra

try:
    with needing_extra("torchtitan", "The torchtitan integration"):
        _IS_FLAT = require_supported("torchtitan") >= [0, 4]
        if _IS_FLAT:
            from torchtitan.components.data import DatasetBuildContext, TextCollator, TextSequence
            from torchtitan.components.data.loader import BaseDataLoader
        else:
            from torchtitan.components.dataloader import BaseDataLoader
except ImportError as error:
    # torchtitan does not tell pip which torch it needs.
    if (error.name or "").partition(".")[0] != "torch":
        raise
    raise ImportError(
        f"This torchtitan needs a newer torch than {torch.__version__}, and 0.4 needs 2.15. "
        "Upgrade torch, or: pip install 'torchtitan<0.4'"
    ) from error.__cause__

__all__ = ["PlannedDataLoader"]

_IGNORED_LABEL = -100


class PlannedDataLoader(BaseDataLoader):  # type: ignore[misc]
    """A torchtitan data loader that resumes exactly, at any data-parallel degree. The trainer builds it from `Config`.

    Attributes:
        loader: The `PlannedSampleLoader` inside, for its `stats()` and `last_plan`.
    """

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        """What to read, as the `dataloader` of a trainer's or a validator's config.

        Attributes:
            open_dataset: Takes the tokenizer and the sequence length, and returns the dataset. Each of its samples,
                or of its packs, becomes one sequence.
            global_batch_size: The sequences in an optimizer step, on all ranks together.
            seed: Decides the order and the samples' randomness.
            shuffle: As for `Planner`.
            amend: Takes the planner, and returns it with its amendments.
            options: Further options of `PlannedSampleLoader`, such as `num_workers`.
        """

        open_dataset: Callable[[Any, int], Any]
        global_batch_size: int
        seed: int = 42
        shuffle: bool | BlockShuffle = True
        amend: Callable[[Planner], Planner] | None = None
        options: dict[str, Any] = dataclasses.field(default_factory=dict)
        # A validator clears the first in 0.3 and the second in 0.4, to ask for one epoch.
        infinite: bool = True
        repeat: bool = True

    def __init__(self, config: Config, *, dp_world_size: int, dp_rank: int, tokenizer: Any, **sizes: Any) -> None:
        if _IS_FLAT:
            length, token_count = sizes["max_context_length"], sizes["num_tokens_per_microbatch"]
            if token_count % length:
                raise ValueError(
                    f"A micro-batch of {token_count} tokens is no whole number of sequences of {length}. Make "
                    "num_tokens_per_microbatch_per_dp_rank a multiple of max_context_length."
                )
            row_count, self.max_num_documents = token_count // length, config.max_num_documents
            context = DatasetBuildContext(
                tokenizer=tokenizer,
                max_context_length=length,
                num_tokens_per_microbatch=token_count,
                read_options=None,
                num_mtp_layers=config.num_mtp_layers,
            )
            self._flat_collator = TextCollator.Config().build(context=context)
        else:
            length, row_count = sizes["seq_len"], sizes["local_batch_size"]
        size = integer_in(config.global_batch_size, "global_batch_size", 1)
        if size % (row_count * dp_world_size):
            raise ValueError(
                f"The loader's global_batch_size of {size} cannot be divided into micro-batches of {row_count} "
                f"sequences on each of {dp_world_size} ranks. Make it a multiple of {row_count * dp_world_size}."
            )
        dataset = config.open_dataset(tokenizer, length)
        if len(columns := token_columns_of(dataset)) > 1:
            raise ValueError(f"The sources keep their tokens in different columns, {columns}. Give all the same one.")
        planner = Planner(dataset, global_batch_size=size, seed=config.seed, shuffle=config.shuffle, drop_last=True)
        self._is_endless, self._row_count = config.infinite and config.repeat, row_count
        self.loader = PlannedSampleLoader(
            dataset,
            config.amend(planner) if config.amend else planner,
            collate_fn=_RowCollator(length, columns[0], is_packed(dataset)),
            rank=dp_rank,
            world_size=dp_world_size,
            micro_batches=size // (row_count * dp_world_size),
            **config.options,
        )

    def __iter__(self) -> Iterator[Any]:
        return map(self._micro_batch, self.loader.endless() if self._is_endless else self.loader)

    def _micro_batch(self, rows: dict[str, torch.Tensor]) -> Any:
        if len(rows["input_ids"]) != self._row_count:
            raise ValueError(
                f"The plan gives a micro-batch {len(rows['input_ids'])} sequences, but torchtitan takes "
                f"{self._row_count}. To change the batch size, set global_batch_size in the config, with "
                'options={"on_mismatch": "amend"}, and not in an amendment.'
            )
        if not _IS_FLAT:
            return {"input": rows["input_ids"], "positions": rows["positions"]}, rows["labels"]
        limit, count = self.max_num_documents, int(((rows["positions"] == 0) & ~rows["padding_mask"]).sum())
        if limit is not None and count > limit:
            raise ValueError(f"A micro-batch has {count} documents, but max_num_documents is {limit}. Raise it.")
        # Here and not in a worker, since it pins memory.
        return self._flat_collator([TextSequence(**{name: values.flatten() for name, values in rows.items()})])

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's state, which is the same on every rank."""
        if (plan := self.loader.last_plan) is not None and not plan.is_last_micro_batch:
            raise ValueError(
                f"torchtitan saves inside the loader's step {plan.step}, so a resume would repeat samples. Set the "
                "loader's global_batch_size to the number of sequences in one of the trainer's optimizer steps."
            )
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go to a checkpoint's position, whatever the data-parallel degree was then."""
        self.loader.load_state_dict(state_dict)

    def close(self) -> None:
        """End the workers."""
        self.loader.close()


@attrs.frozen
class _RowCollator:
    """Makes a row of each sample or pack, with each token's label being the token after it."""

    _length: int
    _column: str
    _is_packed: bool

    def __call__(self, units: Sequence[Any]) -> dict[str, torch.Tensor]:
        shape = len(units), self._length
        rows = {name: np.zeros(shape, np.int64) for name in ("input_ids", "positions")}
        rows |= {"labels": np.full(shape, _IGNORED_LABEL), "padding_mask": np.zeros(shape, bool)}
        collate = PackCollator(column=self._column, flatten=True, shift=True)
        for row, unit in enumerate(units):
            flat = collate([unit if self._is_packed else [unit]])
            tokens, labels, positions = (flat[name][0] for name in ("input_ids", "targets", "position_ids"))
            if (end := len(tokens)) > self._length:
                raise ValueError(
                    f"A sequence has {end} tokens, but the trainer's length is {self._length}. Give the dataset the "
                    "length that open_dataset gets, as its sequence length or its capacity."
                )
            rows["input_ids"][row, :end], rows["labels"][row, :end] = tokens, labels
            # Padding is a document of its own, so that nothing attends to it.
            rows["positions"][row] = np.concatenate([positions, np.arange(self._length - end)])
            rows["padding_mask"][row, end:] = True
        return {name: torch.from_numpy(values) for name, values in rows.items()}
