"""Lightning and Fabric, under their old and new package names."""

from opprofd.analysis.classify.rules import PACKAGE, Fallback, Mark, Phase, Rule

_ROOT = "(lightning/(pytorch|fabric)|pytorch_lightning|lightning_fabric)"
_STRATEGY = rf"{_ROOT}/strategies/strategy\.py"
RULES = (
    Rule(Mark.LIBRARY, PACKAGE, r"lightning|lightning_\w+|pytorch_lightning"),
    Rule(Mark.LIBRARY, "src/(lightning|pytorch_lightning)/.*"),
    Rule(Phase.CHECKPOINT, rf"{_ROOT}/(trainer/trainer|fabric)\.py", "save_checkpoint|save"),
    Rule(Phase.EVALUATION, rf"{_ROOT}/loops/(dataloader/)?evaluation_loop\.py", "run|advance"),
    Rule(Phase.DATA, rf"{_ROOT}/(loops/fetchers|utilities/combined_loader)\.py"),
    Rule(Phase.DATA, _STRATEGY, "batch_to_device"),
    Rule(Fallback(Phase.FORWARD), _STRATEGY, "(training|validation|test|predict)_step"),
    Rule(Fallback(Phase.BACKWARD), _STRATEGY, "backward"),
    Rule(Fallback(Phase.OTHER), rf"{_ROOT}/loops/optimization/automatic\.py", "closure"),
)
