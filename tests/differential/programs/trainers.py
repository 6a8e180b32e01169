"""Short runs of Hugging Face's Trainer and of Lightning, on tiny models that are built here."""

import lightning
import torch
import transformers
from observe import mlp, next_window, note, public_functions, watch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

programs = public_functions(globals())
transformers.logging.disable_progress_bar()


class _Noting(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        next_window()
        note(f"step {state.global_step}", model.state_dict())


def _gpt2():
    sizes = {"vocab_size": 50, "n_positions": 12, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def _trainer(folder, **options):
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=2, max_steps=3, use_cpu=True, disable_tqdm=True, **options
    )
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50, (8, 12))]
    trainer = Trainer(_gpt2(), arguments, train_dataset=rows, eval_dataset=rows[:4], callbacks=[_Noting()])
    trainer.remove_callback(transformers.PrinterCallback)  # it prints times
    return trainer


def trainer_accumulates_and_evaluates():
    trainer = _trainer(
        "plain", gradient_accumulation_steps=2, gradient_checkpointing=True, save_strategy="no"
    )
    note("loss", trainer.train().training_loss)
    note("evaluation", trainer.evaluate()["eval_loss"])
    watch(trainer=trainer, model=trainer.model)


def trainer_saves_and_resumes():
    _trainer("saved", save_steps=2).train()
    trainer = _trainer("saved", save_strategy="no")
    note("loss", trainer.train(resume_from_checkpoint="saved/checkpoint-2").training_loss)
    watch(trainer=trainer, model=trainer.model)


def transformers_generates():
    model = _gpt2().eval()
    prompt = torch.randint(1, 50, (2, 4))
    note("tokens", model.generate(prompt, max_new_tokens=4, do_sample=True, pad_token_id=0))
    watch(model=model)


class _Regression(lightning.LightningModule):
    def __init__(self, rate=0.1):
        super().__init__()
        self.save_hyperparameters()  # which reads the callers' frames
        self.net = mlp()

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.log("validation", self.net(batch).mean())

    def on_train_batch_end(self, *_):
        next_window()
        note(f"step {self.global_step}", self.state_dict())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class _TwoOptimizers(_Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.net(batch).square().mean())
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[index].parameters(), lr=0.1) for index in (0, 2)]


def _fit(model, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet, **options)
    loader = torch.utils.data.DataLoader(torch.randn(4, 4), batch_size=2)
    trainer.fit(model, loader, loader)
    note("results", (dict(model.hparams), trainer.callback_metrics))
    watch(trainer=trainer, model=model)
    return trainer


def lightning_fits_and_reloads():
    _fit(_Regression(0.05), gradient_clip_val=1, accumulate_grad_batches=2).save_checkpoint("last.ckpt")
    note("reloaded", _Regression.load_from_checkpoint("last.ckpt").state_dict())


def lightning_steps_by_hand():
    _fit(_TwoOptimizers())
