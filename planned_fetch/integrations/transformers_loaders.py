"""The loaders of a `PlannedTrainer`, made from its datasets and arguments."""

import sys
from typing import Any

import attrs
from transformers import DataCollatorWithPadding, PreTrainedConfig, Trainer, default_data_collator

from planned_fetch.integrations.accelerate import PreparedLoader
from planned_fetch.integrations.data_loader import DataLoader
from planned_fetch.integrations.harness import Harness
from planned_fetch.loader.loader import PlannedSampleLoader
from planned_fetch.loader.options import pack_collator
from planned_fetch.planning.inputs.inventory import is_packed
from planned_fetch.sources.packs import PackCollator


class _MadeByTrainer(DataLoader[Any]):
    def _remedy_without_planner(self) -> str:
        return (
            "PlannedTrainer makes its own planner, from data_seed, train_sampling_strategy and dataloader_drop_last, "
            "with a global_batch_size of per_device_train_batch_size * gradient_accumulation_steps * devices, now "
            f'{self._batch_factors}. PlannedTrainer(..., on_mismatch="amend") takes over a checkpoint\'s amendments '
            "and goes on at its own batch size. To call amend() yourself, pass a PlannedSampleLoader as train_dataset."
        )


def prepared_loader(
    trainer: Trainer, dataset: Any, description: str, batch_size: int, *, is_training: bool
) -> PreparedLoader:
    is_ready = isinstance(dataset, PlannedSampleLoader)
    loader = dataset if is_ready else _loader_for(trainer, dataset, description, batch_size, is_training)
    accumulated = trainer.args.gradient_accumulation_steps
    prepared = PreparedLoader(trainer.accelerator, loader, accumulated, evaluation=not is_training)
    harness = Harness(loader)
    if not is_training and (found := harness.full_batch_size) != batch_size:
        raise ValueError(
            f"The evaluation loader's batches have {found} samples, but Trainer weighs their losses as if they "
            f"had {batch_size}. Set per_device_eval_batch_size={found}."
        )
    if isinstance(collator := harness.sample_options["collate_fn"], PackCollator):
        _require_samples_kept_apart(trainer, collator)
    return prepared


def _loader_for(
    trainer: Trainer, dataset: Any, description: str, batch_size: int, is_training: bool
) -> DataLoader[Any]:
    args, collate_fn = trainer.args, trainer.data_collator
    if is_packed(dataset):
        collate_fn = _collator_of_packs(trainer, dataset)
    elif _is_hugging_face_dataset(dataset):
        dataset = trainer._remove_unused_columns(dataset, description=description)
    else:
        collate_fn = trainer._get_collator_with_removed_columns(collate_fn, description=description)
    return _MadeByTrainer(
        dataset,
        batch_size,
        sampler=trainer._get_train_sampler(dataset) if is_training else None,
        collate_fn=collate_fn,
        drop_last=args.dataloader_drop_last,
        seed=args.seed if args.data_seed is None else args.data_seed,
        # A planned step is then an optimizer step, whichever way processes and accumulation divide it.
        micro_batches=args.gradient_accumulation_steps if is_training else 1,
        replication=trainer.get_tp_size() * trainer.get_cp_size(),
        agreement_timeout=args.ddp_timeout,
        num_workers=args.dataloader_num_workers,
        prefetch_factor=args.dataloader_prefetch_factor,
        persistent_workers=args.dataloader_persistent_workers and is_training,
        multiprocessing_context=args.dataloader_multiprocessing_context,
        pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
    )


def _collator_of_packs(trainer: Trainer, dataset: Any) -> Any:
    given: Any = trainer.data_collator
    # These two are what `Trainer` chooses when it is given none.
    if given is default_data_collator or type(given) is DataCollatorWithPadding:
        collator = pack_collator(dataset)
        assert collator is not None
        return attrs.evolve(collator, flatten=_uses_flash_attention(trainer))
    if type(given).__module__.startswith("transformers."):
        raise TypeError(
            f"{type(given).__name__} collates samples, but a Packed dataset gives packs. Leave data_collator out, "
            "or pass a PackCollator or a function of a list of packs."
        )
    return given


def _require_samples_kept_apart(trainer: Trainer, collator: PackCollator) -> None:
    """A model finds the samples of a row by their `position_ids`, but not in these cases."""
    trainer._set_signature_columns_if_needed()
    parameters = set[str](trainer._signature_columns or ())
    # A model of the user's own may read the batch in any way.
    if _text_config(trainer) is not None and parameters.isdisjoint({"position_ids", "cu_seqlens"}):
        raise ValueError(
            f"{type(trainer.model).__name__} takes no position_ids, so packed samples would see each other. "
            "Train it on the dataset without Packed."
        )
    if getattr(_text_config(trainer), "use_cache", False):
        raise ValueError(
            "With use_cache, the model lets packed samples attend to each other. Leave use_cache=False in the "
            "TrainingArguments, and set model.config.get_text_config().use_cache = False."
        )
    if _uses_flash_attention(trainer) and not collator.flatten:
        raise ValueError(
            "Flash Attention keeps packed samples apart only in a batch of one row. Use PackCollator(flatten=True)."
        )


def _uses_flash_attention(trainer: Trainer) -> bool:
    return "flash" in str(getattr(_text_config(trainer), "_attn_implementation", ""))


def _text_config(trainer: Trainer) -> Any:
    config: Any = getattr(trainer.model, "config", None)
    return config.get_text_config() if isinstance(config, PreTrainedConfig) else None


def _is_hugging_face_dataset(dataset: Any) -> bool:
    datasets = sys.modules.get("datasets")
    return isinstance(dataset, getattr(datasets, "Dataset", ()))
