import numpy as np
import pytest
import torch

from planned_fetch import (
    CheckpointMismatch,
    FetchError,
    Mixture,
    PackCollator,
    Packed,
    PlannedSampleLoader,
    Planner,
    SampleKey,
    rng,
)
from tests.datasets import FORKSERVER, QUICK_EXECUTIONS, Numbers, frozen, make_loader

LENGTHS = [3, 7, 20, 1, 0, 5, 8, 2, 2, 11]


class Named(Numbers):
    epoch = None

    def __init__(self, length, name, broken=()):
        super().__init__(length)
        self.identity, self.broken = name, broken

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        if index in self.broken:
            raise ValueError("broken")
        return {"source": self.identity, "index": index, "noise": rng().random(), "epoch": self.epoch}


class Documents(Numbers):
    """A token tells its document and its place."""

    def __init__(self, lengths, broken=()):
        super().__init__(len(lengths))
        self.lengths, self.broken = lengths, broken

    def __getitem__(self, index):
        if index in self.broken:
            raise ValueError("broken")
        tokens = 100 * (index + 1) + np.arange(self.lengths[index])
        return {"input_ids": tokens, "weights": tokens.tolist(), "title": "x" * len(tokens), "noise": rng().random()}


def mixture(b=None, weight=1):
    return Mixture({"a": Named(9, "a"), "b": b or Named(4, "b")}, {"a": 2, "b": weight})


def packed(lengths=LENGTHS, oversized="split", **options):
    return Packed(Documents(LENGTHS, **options), lengths, 8, oversized=oversized)


@pytest.mark.parametrize("execution", [*QUICK_EXECUTIONS, FORKSERVER])
def test_each_key_is_read_from_its_source_with_its_own_seeds_and_the_same_when_fetched(execution):
    with make_loader(mixture(), collate_fn=list, **execution) as loader:
        passes = [list(zip(loader.last_plan.keys, batch, strict=True)) for _ in range(3) for batch in loader]
        delivered = dict(pair for pairs in passes for pair in pairs)
        assert all((key.source, key.dataset_index) == (own["source"], own["index"]) for key, own in delivered.items())
        assert len({sample["noise"] for sample in delivered.values()}) == 39
        assert loader.fetch_samples(list(delivered)[::-1]) == delivered


@pytest.mark.parametrize("execution", QUICK_EXECUTIONS)
@pytest.mark.parametrize("oversized", ["truncate", "alone", "split"])
def test_a_collate_fn_gets_packs_of_pieces(execution, oversized):
    with make_loader(packed(oversized=oversized), 2, collate_fn=list, **execution) as loader:
        pieces = {}
        for batch in loader:
            assert list(map(len, batch)) == list(map(len, loader.last_plan.packs))
            pieces |= zip(loader.last_plan.keys, [sample for pack in batch for sample in pack], strict=True)
        assert frozen(loader.fetch_samples(pieces)) == frozen(pieces)
    for index, length in enumerate(LENGTHS):
        own = [pieces[key] for key in sorted(pieces) if key.dataset_index == index]
        expected = list(100 * (index + 1) + np.arange(min(length, 8) if oversized == "truncate" else length))
        assert [token for piece in own for token in piece["input_ids"]] == expected
        assert [weight for piece in own for weight in piece["weights"]] == expected
        assert len({(piece["title"], piece["noise"]) for piece in own}) == 1


class ShuffledInBulk(Numbers):
    def __getitems__(self, indices):
        return [100 * index + rng().permutation(LENGTHS[index]) for index in indices]


def test_the_pieces_of_a_sample_are_of_one_reading_of_it_under_getitems_too():
    loader = make_loader(Packed(ShuffledInBulk(len(LENGTHS)), LENGTHS, 8, oversized="split"), 2, collate_fn=list)
    tokens = np.concatenate([sample for batch in loader for pack in batch for sample in pack])
    assert sorted(tokens) == [100 * index + place for index, length in enumerate(LENGTHS) for place in range(length)]


def test_the_collator_marks_the_boundaries():
    packs = [[[1, 2, 3], {"input_ids": torch.tensor([4, 5]), "labels": [4, -100]}], [[], b"\x06\x07"]]
    rows = PackCollator(width=6, pad_id=9)(packs)
    assert rows["input_ids"].tolist() == [[1, 2, 3, 4, 5, 9], [6, 7, 9, 9, 9, 9]]
    assert rows["labels"].tolist() == [[-100, 2, 3, -100, -100, -100], [-100, 7, -100, -100, -100, -100]]
    assert rows["position_ids"].tolist() == [[0, 1, 2, 0, 1, 0], [0, 1, 0, 1, 2, 3]]
    assert (rows["cu_seqlens"].tolist(), rows["cu_seqlens"].dtype, rows["max_seqlen"]) == (
        [0, 3, 5, 6, 8, 12],
        torch.int32,
        4,
    )
    flat = PackCollator(flatten=True)(packs)
    assert (flat["input_ids"].tolist(), flat["cu_seqlens"].tolist()) == ([[1, 2, 3, 4, 5, 6, 7]], [0, 3, 5, 7])
    with pytest.raises(TypeError, match="integers"):
        PackCollator()([[[0.5]]])


MASKS = ["completion_mask", "assistant_masks", "loss_mask"]


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize(
    "form",
    [
        list,
        bytes,
        lambda bits: list(map(bool, bits)),
        lambda bits: np.array(bits, np.float32),
        lambda bits: torch.tensor(bits, dtype=torch.bool),
        lambda bits: torch.tensor(bits, dtype=torch.bfloat16),
    ],
)
def test_masked_tokens_have_no_label_in_any_piece(name, form):
    tokens = list(range(10, 20))
    sample = {"input_ids": tokens, name: form([0, 0, 1, 1, 1, 0, 1, 1, 0, 1])}
    (batch,) = make_loader(Packed([sample], [10], 4, oversized="split"), 3)
    rows = sorted(zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True))
    assert [labels for _, labels in rows] == [[-100, -100, 12, 13], [-100, -100, 16, 17], [-100, 19, -100, -100]]
    assert tokens == list(range(10, 20))


def test_a_token_is_trained_on_only_if_its_labels_and_all_its_masks_say_so():
    labels = np.array([11, 12, 13, 14, -100, 16])
    masks = {name: np.arange(6) != number for number, name in enumerate(MASKS, 1)}
    pack = [{"input_ids": [1, 2, 3, 4, 5, 6], "labels": labels, **masks}, {"input_ids": [7, 8], "loss_mask": None}]
    assert PackCollator()([pack])["labels"].tolist() == [[-100, -100, -100, -100, -100, 16, -100, 8]]
    assert labels.tolist() == [11, 12, 13, 14, -100, 16]


def test_a_samples_own_padding_is_neither_trained_on_nor_attended_to():
    left = {"input_ids": [0, 0, 3, 4], "attention_mask": [0, 0, 1, 1]}
    right = {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}
    batch = PackCollator()([[left, right]])
    assert batch["labels"].tolist() == [[-100, -100, -100, 4, -100, 6, -100]]
    assert batch["position_ids"].tolist() == [[0, 1, 0, 1, 0, 1, 2]]
    assert batch["cu_seqlens"].tolist() == [0, 2, 4, 7]


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"completion_mask": [0, 1]}, ValueError, "3 tokens, but its completion_mask has 2 values"),
        ({"loss_mask": [0, 0.5, 1]}, ValueError, "only 0s and 1s, but it has 0.5"),
        ({"loss_mask": [0, np.nan, 1]}, ValueError, "it has nan"),
        ({"assistant_masks": [[1], [1], [1]]}, TypeError, "flat sequence"),
        ({"assistant_masks": torch.tensor(1)}, TypeError, "for each token"),
        ({"attention_mask": [1, 0, 1]}, ValueError, "a 0 between 1s"),
    ],
)
def test_a_mask_that_cannot_be_honoured_is_refused(fields, error, message):
    with pytest.raises(error, match=message):
        PackCollator()([[{"input_ids": [1, 2, 3], **fields}]])


@pytest.mark.parametrize("name", [*MASKS, "labels"])
def test_what_is_as_long_as_one_piece_is_not_applied_to_every_piece(name):
    sample = {"input_ids": list(range(8)), name: [0, 0, 1, 1]}
    with pytest.raises(FetchError, match="has 8 tokens, but"):
        list(make_loader(Packed([sample], [8], 4, oversized="split")))


def test_the_plan_counts_the_labels_of_all_ranks():
    dataset = Mixture({"a": packed(), "b": packed()}, {"a": 1, "b": 2})
    loaders = [make_loader(dataset, 5, rank=rank, world_size=3, micro_batches=1) for rank in range(3)]
    for batches in zip(*loaders, strict=True):
        plans = [loader.last_plan for loader in loaders]
        counts = [
            0 if any(plan.padding) else int((batch["labels"] != -100).sum())
            for batch, plan in zip(batches, plans, strict=True)
        ]
        assert {batch["input_ids"].shape[1] for batch in batches} == {8}
        assert {plan.target_count for plan in plans} == {sum(counts)}
        assert [plan.loss_weight for plan in plans] == pytest.approx([3 * count / sum(counts) for count in counts])


@pytest.mark.parametrize("execution", QUICK_EXECUTIONS)
def test_a_wrong_length_is_a_fetch_error(execution):
    wrong = packed([*LENGTHS[:2], 19, *LENGTHS[3:]])
    with (
        make_loader(wrong, **execution) as loader,
        pytest.raises(FetchError, match=r"length 20, but.*has 19") as caught,
    ):
        list(loader)
    assert caught.value.key.dataset_index == 2


def test_the_length_is_that_after_the_transform():
    loader = make_loader(Packed(["a b", "c d e"], [2, 3], 5), transform=lambda text: list(map(ord, text.split())))
    assert next(iter(loader))["input_ids"].tolist() == [[99, 100, 101, 97, 98]]


def test_a_substitute_is_of_the_same_source_and_fits_the_pack():
    loader = make_loader(mixture(Named(4, "b", broken={1})), collate_fn=list, on_error="replace")
    sample = loader.fetch_samples([SampleKey(1, 0, "b")])[SampleKey(1, 0, "b")]
    assert (sample["source"], sample["index"] in (0, 2, 3)) == ("b", True)
    loader = make_loader(packed(broken={2, 3}), on_error="replace")
    assert {batch["input_ids"].shape[1] for _ in range(2) for batch in loader} == {8}
    assert loader.stats().replacements == 8


def test_a_failure_names_the_source():
    with pytest.raises(FetchError) as caught:
        list(make_loader(mixture(Named(4, "b", broken={1})), num_workers=1))
    assert caught.value.key == SampleKey(1, 0, "b")


def test_fetching_by_hand_delivers_steps():
    loader = make_loader(Mixture({"a": packed(), "b": packed()}, {"a": 1, "b": 1}), num_workers=1)
    for step in range(6):
        keys = loader.planner.plan(step).keys
        assert list(loader.fetch_samples(keys if step % 2 else list(keys))) == list(keys)
    assert loader.step == 6
    for key, message in [
        (SampleKey(0), "none of this loader's sources"),
        (SampleKey(10, 0, "a"), "out of range"),
        (SampleKey(2, 0, "a", 3), "of 3 pieces"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader.fetch_samples([key])
    loader.close()


@pytest.mark.parametrize(
    ("saved", "now", "message"),
    [
        (mixture(), mixture(Named(5, "b")), "length of the source 'b': 4 in the checkpoint, 5 now"),
        (mixture(), mixture(Named(4, "c")), "identity of the source 'b': b in the checkpoint, c now"),
        (mixture(), mixture(weight=3), "weight of the source 'b': 0.33+ in the checkpoint, 0.6 now"),
        (packed(), packed(LENGTHS[::-1]), "lengths: #"),
        (packed(), packed(oversized="alone"), "oversized: split in the checkpoint, alone now"),
        (packed(), Packed(Documents(LENGTHS), LENGTHS, 8, oversized="split", column="weights"), "column: not set"),
        (packed(), Documents(LENGTHS), "capacity: 8 in the checkpoint, not set now"),
    ],
)
def test_other_data_is_refused_by_checkpoints_and_by_loaders(saved, now, message):
    state = make_loader(saved).state_dict()
    assert list(state) == ["version", "step", "epoch", "seed", "dataset", "plan"]
    make_loader(saved).load_state_dict(state)
    with pytest.raises(CheckpointMismatch, match=message):
        make_loader(now).load_state_dict(state)
    for planned, given in (saved, now), (now, saved):
        with pytest.raises(ValueError, match="made for another dataset"):
            PlannedSampleLoader(given, Planner(planned, global_batch_size=2))


def test_bare_lengths_can_be_planned_but_not_read():
    lengths = Mixture({"a": 9, "b": 4}, {"a": 2, "b": 1})
    assert len(list(PlannedSampleLoader(mixture(), Planner(lengths, global_batch_size=4)))) == 4
    with pytest.raises(TypeError, match="map-style"):
        make_loader(lengths)
    with pytest.raises(ValueError, match="list of sources"):
        PlannedSampleLoader(mixture(), Planner(13, global_batch_size=4))
