"""The manual's pages that need Ray or Lance.

examples/train_ray.py runs as a script. Its worker then follows Ray's page, which saves starting a second one.
"""

import importlib.util
import os
import re
import runpy
import subprocess
import sys
import tempfile
from unittest import mock

import pytest
import ray.train.torch
import torch

from examples import train_ray as example
from planned_fetch import DataLoader
from tests.docs.pages import ROOT, following
from tests.scripts import python_path


def follow_the_page(folder):
    # Waits until Ray has taken note of the example's last checkpoint.
    ray.train.get_all_reported_checkpoints()
    batches = []
    with following("docs/guides/ray.md", folder) as page:
        page.run(dataset=example.NoisyLine(3000), batch_size=60, epochs=2, train_on=batches.append)
        page["train_on_worker"]()
    torch.save(batches, folder / "batches.pt")


@pytest.mark.timeout(900)
def test_the_guide_goes_on_from_the_examples_checkpoint(tmp_path, capsys):
    stock_trainer = ray.train.torch.TorchTrainer

    def longer_trainer(loop, **options):
        return stock_trainer(lambda config: (loop(config), follow_the_page(tmp_path)), **options)

    with (
        # Not under pytest's folder, whose path is too long for Ray's sockets.
        tempfile.TemporaryDirectory() as sockets,
        mock.patch.dict(
            os.environ, PYTHONPATH=python_path(), RAY_TMPDIR=sockets, RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.1"
        ),
        mock.patch.object(sys, "argv", ["", str(tmp_path / "run"), "--workers=1", "--epochs=1"]),
        mock.patch.object(ray.train.torch, "TorchTrainer", longer_trainer),
    ):
        runpy.run_path(str(ROOT / "examples" / "train_ray.py"), run_name="__main__")

    slope = re.search(r"Finished at step 50, with a slope of (\S+)\.", capsys.readouterr().out)[1]
    assert float(slope) == pytest.approx(3, abs=0.3)
    seed = torch.load(next(tmp_path.glob("run/*/state.pt")))["loader"]["seed"]
    loader = DataLoader(example.NoisyLine(3000), 60, shuffle=True, seed=seed)
    loader.set_epoch(1)
    torch.testing.assert_close(torch.load(tmp_path / "batches.pt"), list(loader), rtol=0, atol=0)


@pytest.mark.skipif(
    not importlib.util.find_spec("lance") and "pylance" not in (ROOT / "pyproject.toml").read_text(),
    reason="pylance is neither installed nor required.",
)
def test_the_guide_to_sources(tmp_path):
    command = [sys.executable, "-m", "tests.new_arrow.sources_page", str(tmp_path)]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": python_path()}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
