"""Times an MoE layer beside a dense one of equal active FLOPs, on one GPU; prints JSON lines.

Both run forward and backward in bf16, with the gradients of the input and of all weights.
"""

import argparse
import functools
import itertools
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import cai_jax as cai
from cai_jax.compilation import compiler_options
from cai_jax.sharding.context import StepContext

SHAPES = {  # width, inner, experts, top_k
    "mixtral": (4096, 14336, 8, 2),
    "switch": (2048, 5632, 16, 1),
    "fine-grained": (2048, 1024, 64, 8),
}
REPEATS = 10


class Dense(nnx.Module):
    def __init__(self, width: int, inner: int, rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, use_bias=False, dtype=jnp.bfloat16, rngs=rngs)
        self.gate, self.up = linear(width, inner), linear(width, inner)
        self.down = linear(inner, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        return cai.nn.feed_forward(x, self.up, self.down, gate=self.gate, activation="silu")


def prepare(build: Callable[[], Any], shape: tuple[int, ...], backend: Any) -> Callable[[], float]:
    """Compiles, and returns what gives the median milliseconds."""
    mesh = cai.make_mesh(devices=jax.devices()[:1])
    strategy = cai.Strategy(remat="none", kernels=cai.Kernels(experts=backend, prefer_mosaic=True))

    def create() -> tuple[Any, jax.Array]:
        nnx.update(layer := build(), jax.tree.map(jnp.bfloat16, nnx.state(layer, nnx.Param)))
        return layer, jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)

    def both_passes(layer: Any, x: jax.Array) -> Any:
        graphdef, params, rest = nnx.split(layer, nnx.Param, ...)
        y, pull = jax.vjp(lambda p, x: nnx.merge(graphdef, p, rest, copy=True)(x), params, x)
        return y, pull(x)

    with jax.set_mesh(mesh), StepContext(mesh, strategy).active():
        created = jax.jit(create).lower().compile()
        run = (
            jax.jit(both_passes).lower(*created.out_info).compile(compiler_options(mesh, strategy))
        )

    def milliseconds() -> float:
        arguments, ends = created(), []
        running = run(*arguments)
        for _ in range(REPEATS + 1):
            queued = run(*arguments)  # so that the GPU never waits for the host
            jax.block_until_ready(running)
            ends.append(time.perf_counter())
            running = queued
        return 1e3 * statistics.median(b - a for a, b in itertools.pairwise(ends))

    return milliseconds


def contenders(name: str, tokens: int, backends: list[str]) -> dict[str, Callable[[], float]]:
    width, inner, experts, top_k = SHAPES[name]
    moe = lambda: cai.nn.MoE(width, inner, experts, top_k=top_k, rngs=nnx.Rngs(0))  # noqa: E731
    shape = (4, tokens // 4, width)
    dense = prepare(lambda: Dense(width, inner * top_k, nnx.Rngs(0)), shape, "auto")
    return {"dense": dense} | {backend: prepare(moe, shape, backend) for backend in backends}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument(
        "--backends", nargs="+", choices=["mosaic", "xla"], default=["mosaic", "xla"]
    )
    parser.add_argument("--tokens", type=int, default=16384)
    options = parser.parse_args()
    for name in options.shapes:
        timers = contenders(name, options.tokens, options.backends)
        times = {f"{each}_ms": round(timer(), 2) for each, timer in timers.items()}
        print(json.dumps({"shape": name, "device": jax.devices()[0].device_kind} | times))


if __name__ == "__main__":
    main()
