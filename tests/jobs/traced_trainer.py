"""A tiny GPT-2 in Hugging Face's Trainer, with two micro-batches in each step."""

import os

import harness
import torch
import transformers


class Obey(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2:
            harness.ready()
        control.should_training_stop = not harness.running()


def main():
    transformers.logging.set_verbosity_error()
    config = transformers.GPT2Config(vocab_size=50, n_positions=12, n_embd=16, n_layer=2, n_head=2)
    arguments = transformers.TrainingArguments(
        os.environ["JOB_FOLDER"],
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_steps=10**6,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        logging_strategy="no",
        save_strategy="no",
    )
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50, (512, 12))]
    model = transformers.GPT2LMHeadModel(config)
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Obey()]).train()


main()
