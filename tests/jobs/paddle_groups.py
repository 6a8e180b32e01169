"""Paddle, with two groups of parameters. It writes `step UNIX_TIME` as each step ends."""

import time

import harness
import paddle

layers = [paddle.nn.Linear(256, 256) for _ in range(2)]
model = paddle.nn.Sequential(*layers)
o = paddle.optimizer.AdamW(parameters=[{"params": layer.parameters()} for layer in layers])
harness.ready()
while harness.running():
    model(paddle.randn([1024, 256])).square().mean().backward()
    o.step()
    o.clear_grad()
    harness.say(f"step {time.time():.6f}")
