import collections
import dataclasses
import threading

import pytest
import torch

from tests.datasets import QUICK_EXECUTIONS, Numbers, OwnRandomness, frozen, make_loader, wait_until
from tests.workers.test_arena import Filled

HAS_CUDA = torch.cuda.is_available()
Pair = collections.namedtuple("Pair", "left right")
MOVES = []


@dataclasses.dataclass(frozen=True)
class Record:
    tensor: torch.Tensor


class Movable:
    def __init__(self, samples):
        self.samples = samples

    def to(self, device):
        MOVES.append((self.samples, threading.current_thread() is threading.main_thread()))
        return self


@pytest.mark.parametrize("execution", QUICK_EXECUTIONS)
def test_every_tensor_reaches_the_device_in_its_structure(execution):
    def nested(samples):
        tensor = torch.tensor(samples)
        return {"list": [tensor, "text"], "pair": Pair(tensor, (tensor,)), "record": Record(tensor)}

    with make_loader(Numbers(6), collate_fn=nested, device="meta", **execution) as loader:
        _, batch = loader
    tensors = [batch["list"][0], batch["pair"].left, batch["pair"].right[0], batch["record"].tensor]
    assert ([(t.device.type, len(t)) for t in tensors], batch["list"][1]) == ([("meta", 2)] * 4, "text")


def test_the_next_batch_is_moved_off_the_trainers_thread_before_it_is_asked_for():
    MOVES.clear()
    with make_loader(Numbers(100), 1, shuffle=False, collate_fn=Movable, device="meta", threads_per_worker=2) as loader:
        batches = iter(loader)
        next(batches)
        while len(MOVES) == loader.step:  # Until a delivery has found the batch after it ready.
            threading.Event().wait(0.02)
            if len(MOVES) == loader.step:
                next(batches)
        wait_until(lambda: len(MOVES) == loader.step + 1)
        assert [batch.samples for batch in batches][-1] == [99]
    assert MOVES[:100] == [([index], False) for index in range(100)]


@pytest.mark.skipif(torch.accelerator.is_available(), reason="There is an accelerator.")
@pytest.mark.parametrize("option", [{"pin_memory": True}, {"device": "cuda"}, {"device": "cuda:1", "pin_memory": True}])
def test_without_an_accelerator_batches_stay_on_the_cpu_with_one_warning(option):
    with pytest.warns(UserWarning, match=r"not available|no effect") as caught:
        batches = list(make_loader(OwnRandomness(6), **option))
    assert (len(caught), frozen(batches)) == (1, frozen(list(make_loader(OwnRandomness(6), device="cpu"))))


@pytest.mark.skipif(not HAS_CUDA, reason="It needs a CUDA device.")
@pytest.mark.parametrize("option", [{"pin_memory": True}, {"device": "cuda"}])
def test_on_cuda_batches_arrive_intact_while_the_device_is_busy(option):
    sums = []
    with make_loader(Filled(400, 2**18), shuffle=False, num_workers=2, **option) as loader:
        for batch in loader:
            assert batch.is_cuda if "device" in option else batch.is_pinned()
            torch.cuda._sleep(10**6)
            sums.append(batch.cuda(non_blocking=True).amax(dim=1))
    assert torch.cat(sums).tolist() == list(range(400))
