"""Models that are awkward to cut."""

import jax
import jax.numpy as jnp
from flax import nnx

import cai_jax as cai


class Residual(nnx.Module):
    def __init__(self, rngs, width=8):
        self.linear = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x):
        return x + jnp.tanh(self.linear(x))


class Chain(nnx.Module):
    """Quick to compile."""

    def __init__(self, depth=9, block=lambda rngs, index: Residual(rngs)):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(5, 8, rngs=rngs)
        self.blocks = cai.Stack([block(rngs, index) for index in range(depth)])
        self.last = nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        return self.last(self.blocks(self.first(x)))


class Balance(nnx.Variable):
    pass


class TangledBlock(nnx.Module):
    def __init__(self, rngs, index):
        self.linear = nnx.Linear(8, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.1 + 0.05 * index, deterministic=False)
        self.balance = Balance(jnp.zeros(()))

    def __call__(self, carried, bias, memory, *, keep, rngs):
        change = jnp.tanh(self.linear(self.norm(carried["x"])) + bias) * memory
        self.balance[...] = (change**2).mean()
        x = carried["x"] + jnp.where(keep, self.dropout(change, rngs=rngs), 0)
        size, count = carried["size"] + (x**2).mean(-1), carried["count"] + 1
        logged = carried["logged"] + jnp.sqrt(x - x).sum(-1)  # its derivative is infinite
        return {"x": x, "size": size, "count": count, "logged": logged}


class Tangled(nnx.Module):
    """Every way for a value to bypass the blocks, reach all of them, or leave one sideways."""

    def __init__(self, depth=4):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(5, 8, rngs=rngs)
        self.first_norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.memory = nnx.Linear(5, 8, rngs=rngs)
        self.bias = nnx.Param(jax.random.normal(rngs(), (8,)))
        self.blocks = cai.Stack([TangledBlock(rngs, index) for index in range(depth)])
        self.last_norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.rngs = nnx.Rngs(dropout=1)

    def loss(self, batch):
        inputs = batch["x"]
        start = self.first_norm(self.first(inputs))
        zeros = jnp.zeros(len(inputs))
        carried = self.blocks(
            {"x": start, "size": zeros, "count": 0, "logged": zeros},
            2 * self.bias[...],
            self.memory(inputs),
            keep=inputs[:, :1] > -1,
            rngs=self.rngs,
        )
        x = self.last_norm(carried["x"] / carried["count"] + start)
        outputs = (x @ self.first.kernel[...].T)[:, :3]
        return {
            "error": cai.Loss((outputs - batch["y"]) ** 2, weights=outputs > 0),
            "size": cai.Loss(carried["size"], scale=0.1, metrics={"logged": carried["logged"]}),
            "balance": cai.Loss(sum(block.balance[...] for block in self.blocks)),
            "decay": cai.Loss((self.blocks[1].linear.kernel[...] ** 2).sum(), scale=0.01),
            "contrast": jax.nn.logsumexp(x @ x.T / 8, axis=1),
        }


class FusedBlock(nnx.Module):
    """Slicing the split projection makes the compiler shift shards between tensor ranks."""

    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(8, 32, rngs=rngs), nnx.Linear(16, 8, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)

    def __call__(self, x):
        gate, up = jnp.split(self.up(self.norm(x)), 2, axis=-1)
        return x + self.dropout(self.down(jnp.tanh(gate) * up))
