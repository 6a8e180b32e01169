"""Hugging Face: Transformers, Accelerate, Datasets, Tokenizers and Safetensors."""

from opprofd.analysis.classify.rules import PACKAGE, Activity, Fallback, Mark, Phase, Rule

RULES = (
    Rule(Mark.LIBRARY, PACKAGE, "transformers|accelerate|datasets"),
    Rule(Mark.LIBRARY, "src/(transformers|accelerate)/.*"),
    Rule(Phase.CHECKPOINT, r"safetensors/\w+\.py"),
    Rule(Phase.CHECKPOINT, r"transformers/trainer\.py", "_save_checkpoint|save_model|_load_from_checkpoint"),
    Rule(Phase.CHECKPOINT, r"transformers/modeling_utils\.py", "save_pretrained"),
    Rule(Phase.CHECKPOINT, r"accelerate/accelerator\.py", "save_state|load_state|save_model"),
    Rule(Phase.EVALUATION, r"transformers/trainer(_seq2seq)?\.py", "evaluate"),
    Rule(Phase.DATA, r"accelerate/data_loader\.py|datasets/(arrow|iterable)_dataset\.py"),
    Rule(Phase.DATA, r"transformers/trainer\.py", "get_batch_samples|_prepare_inputs"),
    Rule(Phase.BACKWARD, r"accelerate/accelerator\.py", "backward"),
    Rule(Fallback(Phase.OPTIMIZER), r"accelerate/(optimizer|scheduler)\.py"),
    Rule(Fallback(Phase.FORWARD), r"transformers/trainer\.py", "compute_loss"),
    Rule(
        Mark.PLUMBING, r"transformers/(utils/.*|modeling_layers\.py)|accelerate/(utils/operations|hooks)\.py"
    ),
    Rule(Activity.LOADING, "(datasets/|tokenizers/|transformers/tokenization_).*"),
)
