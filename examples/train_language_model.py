"""A tiny language model on Python's own sources and documentation, mixed, packed and balanced.

Stop it on two ranks, and go on with three:

torchrun --master-addr=127.0.0.1 --nproc-per-node=2 examples/train_language_model.py --steps 100
torchrun --master-addr=127.0.0.1 --nproc-per-node=3 examples/train_language_model.py --steps 200
"""

import argparse
import hashlib
import itertools
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from planned_fetch import Mixture, PackCollator, Packed, PlannedSampleLoader, Planner

CONTEXT, WIDTH, HEADS = 256, 64, 4


class Paragraphs:
    """The tokens of each are its bytes."""

    def __init__(self, texts):
        self.paragraphs = [paragraph for text in texts for paragraph in text.split(b"\n\n") if paragraph]
        # So that a checkpoint made with another Python's texts is refused.
        self.identity = hashlib.sha256(b"\0".join(self.paragraphs)).hexdigest()[:16]

    def __len__(self):
        return len(self.paragraphs)

    def __getitem__(self, index):
        return self.paragraphs[index]


def packed(texts):
    dataset = Paragraphs(texts)
    return Packed(dataset, [len(paragraph) for paragraph in dataset.paragraphs], CONTEXT, oversized="split")


def make_loader():
    code = packed(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    prose = packed(topics[name].encode() for name in sorted(topics))
    dataset = Mixture({"code": code, "prose": prose}, weights={"code": 0.7, "prose": 0.3})
    # A step is 12 packs. A sample's cost is linear in the dense layers, and quadratic in attention.
    planner = Planner(dataset, global_batch_size=12, seed=7, costs=lambda length: length * (6 * WIDTH + length))
    return PlannedSampleLoader(dataset, planner, collate_fn=PackCollator(flatten=True))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.attention_out = nn.Linear(WIDTH, WIDTH)
        self.dense = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, states, lengths):
        projected = self.attention_in(states).view(len(states), 3, HEADS, -1).permute(1, 2, 0, 3)
        # Each sample attends only to itself. On a GPU, give cu_seqlens to a variable-length kernel instead.
        samples = projected.split(lengths, dim=2)
        attended = torch.cat([nn.functional.scaled_dot_product_attention(*own, is_causal=True) for own in samples], 1)
        states = states + self.attention_out(attended.transpose(0, 1).flatten(1))
        return states + self.dense(states)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, batch):
        """The mean loss over the tokens that are predicted: all but the first of each sample."""
        states = self.tokens(batch["input_ids"].flatten()) + self.positions(batch["position_ids"].flatten())
        for block in self.blocks:
            states = block(states, batch["cu_seqlens"].diff().tolist())
        targets = batch["labels"].flatten()[1:]
        total = nn.functional.cross_entropy(self.head(states[:-1]), targets, reduction="sum")
        return total / (targets != -100).sum().clamp(min=1)


def train(loader, checkpoint, steps, save_every_steps=25):
    torch.manual_seed(0)
    model = DistributedDataParallel(LanguageModel())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts = {"model": model.module, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)
        report(f"Resuming at step {loader.step} with a world size of {dist.get_world_size()}.")

    for batch in itertools.islice(loader.endless(), max(steps - loader.step, 0)):
        # With the weight, the mean over the ranks is the mean over the step's tokens, however they are divided.
        loss = model(batch) * loader.last_plan.loss_weight
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if loader.step % save_every_steps == 0 or loader.step == steps:
            save(parts, checkpoint)
            dist.all_reduce(loss := loss.detach() / dist.get_world_size())
            report(f"step {loader.step}  tokens {loader.last_plan.token_count}  loss {loss:.4f}")


def save(parts, checkpoint):
    """All ranks have the same states. Renamed into place, so that a kill at any moment leaves a whole file."""
    if dist.get_rank() == 0:
        checkpoint.parent.mkdir(parents=True, exist_ok=True)
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint.with_suffix(".unfinished"))
        checkpoint.with_suffix(".unfinished").replace(checkpoint)


def report(line):
    if dist.get_rank() == 0:
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default="runs/language_model", help="for the checkpoint")
    parser.add_argument("--steps", type=int, default=200, help="the step to stop at")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    with make_loader() as loader:
        train(loader, arguments.folder / "checkpoint.pt", arguments.steps)
    dist.destroy_process_group()
