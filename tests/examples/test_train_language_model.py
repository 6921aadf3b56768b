import itertools
import json
import re

import attrs
import pytest
import torch

from examples.train_language_model import CONTEXT, LanguageModel, make_loader
from planned_fetch import PackCollator
from tests.examples import recording
from tests.examples.running import EXAMPLES
from tests.integrations.torchrun import forking_torchrun


def run_until(step, folder, rank_count):
    """What it printed. What its ranks were given is added to the folder's records."""
    script = EXAMPLES / "train_language_model.py"
    job = forking_torchrun(rank_count, recording.__file__, folder / "records", script, folder, f"--steps={step}")
    assert job.returncode == 0, job.stdout
    return job.stdout


def test_stopped_on_two_ranks_it_goes_on_with_three_as_one_process_that_never_stopped(tmp_path):
    torch.manual_seed(0)
    model, loader, samples = LanguageModel(), make_loader(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step, batch in enumerate(itertools.islice(loader, 12)):
        optimizer.zero_grad()
        (loss := model(batch)).backward()
        optimizer.step()
        fetched = loader.fetch_samples(loader.last_plan.keys)
        samples += [[step, list(attrs.astuple(key)), sample.hex()] for key, sample in fetched.items()]
    assert loss < 4.5, "Guessing gives 5.5."

    run_until(5, tmp_path, 2)
    output = run_until(12, tmp_path, 3)

    assert "Resuming at step 5 with a world size of 3." in output
    assert sorted(map(json.loads, (tmp_path / "records").read_text().splitlines())) == sorted(samples)
    assert float(re.findall(r"loss (\S+)", output)[-1]) == pytest.approx(loss.item(), abs=2e-4)
    saved = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    torch.testing.assert_close(saved["model"], model.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("collate", [PackCollator(flatten=True), PackCollator(width=CONTEXT)], ids=["flat", "padded"])
def test_the_loss_of_packs_is_that_of_their_samples_one_by_one(collate):
    torch.manual_seed(0)
    model, loader = LanguageModel().double(), make_loader()
    plan = loader.planner.plan(3)
    samples = loader.fetch_samples(plan.keys)
    assert len(samples) > len(plan.packs)
    assert {key.source for key in samples} == {"code", "prose"}

    def summed_loss(sample):
        tokens, positions = torch.tensor(list(sample)), torch.arange(len(sample))
        bounds = torch.tensor([0, len(sample)])
        alone = {"input_ids": tokens, "labels": tokens, "position_ids": positions, "cu_seqlens": bounds}
        return model(alone).item() * (len(sample) - 1)

    packed_loss = model(collate([[samples[key] for key in pack] for pack in plan.packs])).item()
    assert packed_loss == pytest.approx(sum(map(summed_loss, samples.values())) / plan.target_count, rel=1e-12)
