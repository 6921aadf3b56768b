"""Trains on a Paimon table, kills the trainer in mid-epoch, resumes it, and compares with an undisturbed run.

The images are scikit-learn's copy of the test set of "Optical Recognition of Handwritten Digits", by E. Alpaydin
and C. Kaynak (1998), from the UCI Machine Learning Repository:
https://archive.ics.uci.edu/ml/datasets/Optical+Recognition+of+Handwritten+Digits
"""

import io
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import demo_trainer
import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from pypaimon.multimodal import connect
from sklearn.datasets import load_digits
from tqdm import tqdm

# Inside an epoch and between two checkpoints, so the kill costs work that must be done again.
KILL_AFTER_STEPS = 213


def write_digits(warehouse):
    digits = load_digits()
    rows = pa.table(
        {
            "image": pa.array(map(as_png, digits.images), pa.large_binary()),
            "label": digits.target,
            "split": ["test" if number % 5 == 0 else "train" for number in range(len(digits.target))],
        }
    )
    connect(options={"warehouse": str(warehouse)}).create_table("digits", schema=rows.schema).add(rows)
    return len(rows)


def as_png(pixels):
    file = io.BytesIO()
    Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(file, "PNG")
    return file.getvalue()


def train(warehouse, checkpoint, *, workers, kill_after_steps=None):
    """Run the trainer in a new process, under a progress bar. Returns the loss of each step that it took."""
    command = [sys.executable, demo_trainer.__file__, warehouse, checkpoint, f"--workers={workers}"]
    if kill_after_steps:
        command.append(f"--pause-after-steps={kill_after_steps}")
    losses = {}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as trainer:
        reports = map(json.loads, trainer.stdout)
        with tqdm(**next(reports, {}), unit="step", ncols=100) as bar:
            for step, loss in reports:
                losses[step] = loss
                bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
                bar.update()
                if step + 1 == kill_after_steps:
                    trainer.send_signal(signal.SIGKILL)
                    break
    if trainer.returncode != (-signal.SIGKILL if kill_after_steps else 0):
        sys.exit(f"The trainer failed, with exit code {trainer.returncode}.")
    return losses


def require_exact(killed, resumed, undisturbed, weights, undisturbed_weights):
    """Exit with an error unless every loss and every weight is the undisturbed run's, bit for bit."""
    # The steps between the checkpoint and the kill were taken twice, and both must agree.
    if differing := (killed.items() | resumed.items()) ^ undisturbed.items():
        sys.exit(f"FAILED: the losses differ from the uninterrupted run's, first at step {min(differing)[0]}.")
    if differing := [name for name, tensor in undisturbed_weights.items() if not torch.equal(weights[name], tensor)]:
        sys.exit(f"FAILED: the weights differ from the uninterrupted run's, in {', '.join(differing)}.")
    print(f"   Losses: all {len(undisturbed)} equal the uninterrupted run's, bit for bit.")
    print(f"   Weights: all {sum(map(torch.numel, weights.values())):,} equal the uninterrupted run's, bit for bit.")


def main(folder):
    warehouse, checkpoint, reference = folder / "warehouse", folder / "interrupted.pt", folder / "undisturbed.pt"
    print(f"1. Wrote {write_digits(warehouse):,} handwritten digits to a Paimon table, as PNG BLOBs.")
    print("   They are by E. Alpaydin and C. Kaynak, from the UCI repository by way of scikit-learn.")

    print("\n2. Training with dropout and random augmentation, on 2 workers.")
    killed = train(warehouse, checkpoint, workers=2, kill_after_steps=KILL_AFTER_STEPS)
    position = torch.load(checkpoint, weights_only=True)["loader"]
    text = json.dumps(position)
    print(f"   SIGKILL after {len(killed)} steps, in mid-epoch. The loader's last checkpoint, {len(text)} bytes:")
    print(f"   {text}")

    print(f"\n3. Resuming at step {position['step']} in a new process, on 1 worker.")
    resumed = train(warehouse, checkpoint, workers=1)

    print("\n4. Training again from the start, uninterrupted and with no workers.")
    undisturbed = train(warehouse, reference, workers=0)

    print("\n5. The killed and resumed run:")
    weights, undisturbed_weights = (torch.load(path, weights_only=True)["model"] for path in (checkpoint, reference))
    print(f"   Held-out accuracy: {demo_trainer.held_out_accuracy(warehouse, weights):.1%}")
    require_exact(killed, resumed, undisturbed, weights, undisturbed_weights)


if __name__ == "__main__":
    # Keeps the text in order with the progress bars when both go to one pipe.
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(prefix="planned-fetch-demo-") as temporary:
        main(Path(temporary))
