"""Teaches a tiny GPT-2 to count under Transformers' Trainer. Stop it and run it again: it ends with the same loss."""

import argparse
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments

from planned_fetch.integrations.transformers import PlannedTrainer

VOCABULARY_SIZE, TEXT_LENGTH = 32, 12


class Counting:
    def __init__(self, length):
        self.length = length
        self.identity = "counting"

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        # The loader seeds the global generators for each sample, so the stride is the same after a resume.
        stride = torch.randint(1, 3, ())
        tokens = (index + stride * torch.arange(TEXT_LENGTH)) % VOCABULARY_SIZE
        return {"input_ids": tokens, "labels": tokens}


class StopsAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_train_begin(self, args, state, control, **_):
        print(f"Training from step {state.global_step}")

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the checkpoints are kept")
    parser.add_argument("--stop-at", type=int, metavar="STEP")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=VOCABULARY_SIZE, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    trainer = PlannedTrainer(
        GPT2LMHeadModel(config),
        TrainingArguments(
            str(arguments.folder),
            num_train_epochs=3,
            per_device_train_batch_size=16,
            gradient_accumulation_steps=2,
            learning_rate=0.01,
            save_steps=5,
            save_total_limit=2,
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
        ),
        train_dataset=Counting(250),
        eval_dataset=Counting(37),
        callbacks=[StopsAt(arguments.stop_at)],
    )
    trainer.train(resume_from_checkpoint=any(arguments.folder.glob("checkpoint-*")))
    print(f"Evaluation loss {trainer.evaluate()['eval_loss']:.6f}")


if __name__ == "__main__":
    main()
