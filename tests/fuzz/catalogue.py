"""Every parser of ours that reads what somebody else wrote."""

from tests.fuzz.targets import agent, configs, native, python_stacks, recordings, traces

TARGETS = {
    name: target
    for module in (native, python_stacks, traces, configs, agent, recordings)
    for name, target in module.TARGETS.items()
}
