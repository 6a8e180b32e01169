"""Keeps a GPU busy until told `idle`, and then only holds it."""

import harness
import torch

matrix = torch.randn(8192, 8192, device="cuda")
harness.say(f"uuid GPU-{torch.cuda.get_device_properties(0).uuid}")
harness.ready()
while harness.running() and not harness.told("idle"):
    for _ in range(10):
        matrix @ matrix
    torch.cuda.synchronize()
harness.say("resting")
harness.wait_for("stop")
