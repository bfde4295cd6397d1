"""Trains one model without a pipeline and with each schedule, and prints the same losses.

Without four GPUs: JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4 python examples/pipeline.py
"""

import sys

import jax
import numpy as np
import optax
from flax import nnx

import cai_jax as cai

STAGES, MICROBATCHES, WIDTH = 4, 12, 32


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        return x + 0.1 * nnx.gelu(self.linear(x))


class Net(nnx.Module):
    def __init__(self, rngs):
        self.blocks = cai.Stack([Block(rngs) for _ in range(9)])
        self.head = nnx.Linear(WIDTH, 1, rngs=rngs)

    def loss(self, batch):
        return (self.head(self.blocks(batch["x"]))[:, 0] - batch["y"]) ** 2


def train(mesh, **options):
    strategy = cai.Strategy(precision="fp32", microbatches=MICROBATCHES, **options)
    state = cai.create_state(lambda: Net(nnx.Rngs(0)), optax.sgd(0.05), mesh, strategy)
    train_step, rng = cai.make_train_step(mesh, strategy), np.random.default_rng(0)
    for _ in range(20):
        x = rng.standard_normal((8 * MICROBATCHES, WIDTH), np.float32)
        state, metrics = train_step(state, {"x": x, "y": x[:, 0] - x[:, 1]})
    return float(metrics["loss"])


def main(names):
    print(f"one device: loss {train(cai.make_mesh(devices=jax.devices()[:1])):.4f}")
    mesh = cai.make_mesh(pipeline=STAGES, devices=jax.devices()[:STAGES])
    for name in names or ("gpipe", "1f1b", "interleaved", "zero_bubble"):
        idle = cai.pipeline.make_schedule(name, STAGES, MICROBATCHES).idle_share()
        print(f"{name}: loss {train(mesh, pipeline_schedule=name):.4f}, {idle:.0%} idle")


if __name__ == "__main__":
    main(sys.argv[1:])
