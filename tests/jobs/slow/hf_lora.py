"""Hugging Face's Trainer with LoRA and 4 micro-batches a step. The collator tokenises whole documents."""

import random
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from steplog import FIXED, log, step_ended
from transformers import (
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

tok = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tok.pad_token = tok.eos_token
random.seed(0)
words = ["".join(random.choices("etaoinshrdlu", k=random.randint(2, 9))) for _ in range(5000)]
docs = [{"text": " ".join(random.choices(words, k=9000))} for _ in range(32)]


def collate(rows):
    if FIXED:
        ids = torch.tensor([r["ids"] for r in rows])
    else:
        ids = tok([r["text"] for r in rows], truncation=True, max_length=64, return_tensors="pt")[
            "input_ids"
        ]  # the fault
    ids = ids % 4096
    return {"input_ids": ids, "labels": ids.clone()}


if FIXED:
    docs = [{"ids": tok(d["text"], truncation=True, max_length=64)["input_ids"]} for d in docs]
model = GPT2LMHeadModel(
    GPT2Config(
        vocab_size=4096, n_embd=192, n_layer=3, n_head=4, n_positions=64, bos_token_id=0, eos_token_id=0
    )
)
model = get_peft_model(
    model, LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
)


class Log(TrainerCallback):
    def on_substep_end(self, *args, **kwargs):
        log("pass")

    def on_step_end(self, *args, **kwargs):
        log("pass")
        step_ended()


folder = tempfile.TemporaryDirectory()
args = TrainingArguments(
    folder.name,
    per_device_train_batch_size=4,
    per_device_eval_batch_size=4,
    gradient_accumulation_steps=4,
    max_steps=100000,
    eval_strategy="steps",
    eval_steps=10,
    save_steps=20,
    save_total_limit=1,
    logging_steps=10,
    report_to=[],
    remove_unused_columns=False,
    disable_tqdm=True,
    use_cpu=True,
)
Trainer(
    model, args, data_collator=collate, train_dataset=docs * 100, eval_dataset=docs[:8], callbacks=[Log()]
).train()
