"""Trains a mixture of experts that is spread over the devices, and prints the experts' load.

Without GPUs: JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4 python examples/experts.py
"""

import math

import jax
import numpy as np
import optax
from flax import nnx

import cai_jax as cai

EXPERTS, WIDTH = 8, 32


class Net(nnx.Module):
    def __init__(self, rngs):
        self.moe = cai.nn.MoE(WIDTH, 2 * WIDTH, EXPERTS, top_k=2, rngs=rngs)
        self.head = nnx.Linear(WIDTH, 1, rngs=rngs)

    def __call__(self, x):
        return self.head(x + self.moe(x))[:, 0]


def loss_fn(model, batch):
    errors = (model(batch["x"]) - batch["y"]) ** 2
    return {"error": errors} | cai.nn.router_losses(model)


mesh, strategy = cai.make_mesh(expert=math.gcd(jax.device_count(), EXPERTS)), cai.Strategy()
state = cai.create_state(lambda: Net(nnx.Rngs(0)), optax.adam(1e-2), mesh, strategy)
train_step, rng = cai.make_train_step(mesh, strategy, loss_fn), np.random.default_rng(0)
for step in range(101):
    x = rng.standard_normal((64 * mesh.size, WIDTH), np.float32)
    state, metrics = train_step(state, {"x": x, "y": x[:, 0] * x[:, 1]})
    if step % 20 == 0:
        print(f"error {metrics['error']:.3f}  busiest expert {metrics['expert_load_max']:.2f}")
print("tokens for each expert:", state.model.moe.load)
