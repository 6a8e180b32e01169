"""torch.compile with changing lengths, so it recompiles all the time. usage: [breaks] [BACKEND]

With `breaks` the length is fixed, and .item() breaks the graph in each layer.
"""

import random
import sys

import torch
from steplog import FIXED, step_ended
from torch import nn

BREAKS = "breaks" in sys.argv
BACKEND = next((word for word in sys.argv[1:] if word != "breaks"), "aot_eager")
torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.n, self.a, self.b = nn.LayerNorm(128), nn.Linear(128, 512), nn.Linear(512, 128)

    def forward(self, x):
        h = nn.functional.gelu(self.a(self.n(x)))
        if BREAKS and not FIXED and h.abs().max().item() > 1e4:  # the fault
            h = h.clamp(-1e4, 1e4)
        return x + self.b(h)


net = nn.Sequential(*[Block() for _ in range(4)])
opt = torch.optim.AdamW(net.parameters())
model = torch.compile(net, backend=BACKEND, dynamic=False)
while True:
    x = torch.randn(16, 128 if FIXED or BREAKS else random.randint(32, 200), 128)
    loss = model(x).pow(2).mean()  # the fault
    loss.backward()
    opt.step()
    opt.zero_grad()
    step_ended()
