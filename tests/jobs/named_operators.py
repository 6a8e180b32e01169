"""Runs one kind of work, named by the argument, until told to stop. Frameworks are imported after `ready`
when the second argument is `late`."""

import gc
import os
import sys
import threading
import warnings

import harness


def numpy_work():
    import numpy as np

    random = np.random.default_rng(0)
    square, long = random.random((300, 300), dtype=np.float32), random.random(400_000)

    def step():
        np.dot(square @ square, square)
        np.sort(np.exp(long) + long).sum()
        np.linalg.solve(square, square)
        random.standard_normal(100_000)

    return step


def double_matmul_work():
    import numpy as np

    square = np.ones((500, 500))
    return lambda: square @ square


def torch_work():
    import torch

    square, one = torch.randn(512, 512), torch.ones(1)

    def step():
        (square @ square).sum(dim=0).add_(1)
        square.tanh()
        for _ in range(2000):
            one.item()

    return step


def compiled_work():
    import torch

    # Without these, the first compilation builds several probes and a large header.
    quickly = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}
    fused = torch.compile(lambda values: (values.sin() * values.cos()).tanh(), options=quickly)
    values = torch.randn(1_000_000)
    return lambda: fused(values)


def paddle_static_work():
    os.environ["GLOG_minloglevel"] = "2"  # noqa: SIM112
    import numpy as np
    import paddle

    paddle.enable_static()
    images = paddle.static.data("images", [32, 3, 32, 32])
    nn = paddle.nn
    model = nn.Sequential(nn.Conv2D(3, 16, 3), nn.ReLU(), nn.MaxPool2D(2), nn.Flatten(), nn.Linear(3600, 512))
    loss = model(images).mean()
    paddle.optimizer.Adam(1e-6).minimize(loss)
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    feed = {"images": np.ones((32, 3, 32, 32), np.float32)}
    return lambda: executor.run(feed=feed, fetch_list=[loss])


def jax_work():
    import jax
    import jax.numpy as jnp

    def loss(weights, kernel, images):
        features = jax.lax.conv(images, kernel, (1, 1), "SAME").reshape(-1, 512)
        return jnp.sin(jnp.tanh(features @ weights)).mean() + jnp.sort(features[:16]).sum()

    gradient = jax.jit(jax.grad(loss, (0, 1)))
    arguments = jnp.ones((512, 512)), jnp.ones((16, 3, 3, 3)), jnp.ones((16, 3, 32, 32))
    return lambda: jax.block_until_ready(gradient(*arguments))


def garbage_work():
    kept = [[number] for number in range(100_000)]

    def step():
        gc.collect()
        return kept

    return step


def automatic_garbage_work():
    return lambda: [[[]] for _ in range(300_000)]


def system_call_work():
    return lambda: os.urandom(1 << 20)


def gil_work():
    def spin():
        while harness.running():
            sum(number for number in range(200))

    sys.setswitchinterval(1e-5)
    for _ in range(3):
        threading.Thread(target=spin).start()
    return lambda: sum(number for number in range(200))


def main():
    warnings.simplefilter("ignore")
    late = sys.argv[2:] == ["late"]
    if late:
        harness.ready()
        harness.wait_for("import")
    step = globals()[f"{sys.argv[1]}_work"]()
    step()
    harness.ready()
    while harness.running():
        step()


main()
