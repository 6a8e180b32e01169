"""Hugging Face's Trainer evaluates a large set every 4 steps, for about two thirds of the time."""

import tempfile

import torch
from steplog import FIXED, step_ended
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

rows = [{"input_ids": x, "labels": x} for x in torch.randint(4096, (2000, 64))]
model = GPT2LMHeadModel(
    GPT2Config(
        vocab_size=4096, n_embd=192, n_layer=3, n_head=4, n_positions=64, bos_token_id=0, eos_token_id=0
    )
)


class Log(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        step_ended()


folder = tempfile.TemporaryDirectory()
args = TrainingArguments(
    folder.name,
    per_device_train_batch_size=8,
    max_steps=100000,
    eval_strategy="steps",
    eval_steps=10000 if FIXED else 4,  # the fault
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    use_cpu=True,
)
Trainer(model, args, train_dataset=rows, eval_dataset=rows[:200], callbacks=[Log()]).train()
