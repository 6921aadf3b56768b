import importlib
import json
import re

import pytest
import torch

from tests.examples.running import EXAMPLES, run_python


def test_the_demo_is_killed_in_mid_epoch_and_ends_as_an_uninterrupted_run(tmp_path):
    output = run_python(EXAMPLES / "demo.py", TMPDIR=str(tmp_path))

    checkpoint = json.loads(re.search(r"\{.*\}", output)[0])
    killed_at = int(re.search(r"SIGKILL after (\d+) steps", output)[1])
    steps_per_epoch = 45
    assert checkpoint["step"] < killed_at
    assert checkpoint["step"] % steps_per_epoch
    assert killed_at % steps_per_epoch
    assert f"Resuming at step {checkpoint['step']} " in output
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1]) > 95
    assert f"Losses: all {10 * steps_per_epoch} equal" in output
    assert re.search(r"Weights: all [\d,]+ equal", output)
    assert not list(tmp_path.glob("planned-fetch-demo-*"))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"killed": {0: 3.0, 1: 2.5}}, "losses differ .* step 1"),
        ({"resumed": {1: 2.5, 2: 1.0}}, "losses differ .* step 1"),
        ({"resumed": {1: 2.0}}, "losses differ .* step 2"),
        ({"weights": {"bias": torch.tensor([1 + 2**-23])}}, "weights differ .* bias"),
    ],
)
def test_the_demo_fails_on_any_difference(monkeypatch, change, complaint):
    monkeypatch.syspath_prepend(EXAMPLES)
    require_exact = importlib.import_module("demo").require_exact
    runs = {
        "killed": {0: 3.0, 1: 2.0},
        "resumed": {1: 2.0, 2: 1.0},
        "undisturbed": {0: 3.0, 1: 2.0, 2: 1.0},
        "weights": {"bias": torch.ones(1)},
        "undisturbed_weights": {"bias": torch.ones(1)},
    }
    require_exact(**runs)
    with pytest.raises(SystemExit, match=complaint):
        require_exact(**runs | change)
