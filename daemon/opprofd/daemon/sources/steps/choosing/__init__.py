"""Which line is the step: what the bytecode, the stacks and the watched candidates say."""
