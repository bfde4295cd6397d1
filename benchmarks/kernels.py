"""Times each Pallas kernel beside its rival on a Hopper GPU; prints JSON lines.

The rival is cuDNN for attention, and XLA on the jax.numpy reference for the rest. GB/s counts the
bytes that the operation must move (its arguments and results, once each) over the time that the
GPU was busy, so a reference that reads its input twice shows a lower rate.
"""

import argparse
import itertools
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic.gpu import profiler

from pallas_kernels import activations, exponentials, feed_forward, flash_attention, norm, quantize

EPSILON = 1e-5
REPEATS = 10
FP8 = jnp.float8_e4m3fn
# The benchmark workloads' shapes come first, and then those that nothing was tuned for.
ATTENTION_SHAPES = [  # batch, length, heads, key heads, head size
    (4, 4096, 32, 8, 64),
    (32, 1024, 12, 12, 64),
    (1, 32768, 32, 8, 64),
    (4, 4096, 32, 32, 128),
    (32, 1000, 9, 3, 64),
]
NORMS = [(2048, False), (768, True), (576, False), (4096, False), (8192, False)]  # width, bias
FEED_FORWARDS = [("silu", 2048, 8192), ("gelu_tanh", 768, 3072), ("silu", 4096, 11008)]
HEADS = [(2048, 128256), (768, 50304), (4096, 32000)]  # width, vocabulary
TOKENS, LOSS_CHUNK = 16384, 4096


class Case(NamedTuple):
    operation: str
    contenders: dict[str, Callable]
    arguments: tuple[Any, ...]
    flops: float | None = None


def normal(*shape: int, seed: int = 0) -> Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


def pulled_back(function: Callable, dy: Array, *inputs: Array) -> Any:
    """What the gradients do not need of the forward pass is dead code."""
    return jax.vjp(function, *inputs)[1](dy)


def attention_cases(batch: int, length: int, heads: int, kv_heads: int, size: int) -> list[Case]:
    def mosaic(q: Array, k: Array, v: Array, tiles: flash_attention.Tiles | None = None) -> Array:
        mask = flash_attention.make_mask(batch, length, causal=True)
        return flash_attention.flash_attention(q, k, v, mask, scale=size**-0.5, tiles=tiles)[0]

    cudnn = partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    q, dy = (normal(batch, length, heads, size, seed=seed) for seed in (0, 1))
    k, v = (normal(batch, length, kv_heads, size, seed=seed) for seed in (2, 3))
    by_tiles = {name: partial(mosaic, tiles=tiles) for name, tiles in flash_attention.TILES.items()}
    both_ways = {"kernel": partial(pulled_back, mosaic), "cudnn": partial(pulled_back, cudnn)}
    product = q.size * length  # the FLOPs of one matmul over the causal half
    return [
        Case("attention_forward_and_backward", both_ways, (dy, q, k, v), 7 * product),
        Case("attention", by_tiles | {"cudnn": cudnn}, (q, k, v), 2 * product),
    ]


def norm_cases(width: int, has_bias: bool) -> list[Case]:
    x, other, scale = normal(TOKENS, width), normal(TOKENS, width, seed=1), normal(width)
    bias, name = (normal(width, seed=1), "layer_norm") if has_bias else (None, "rms_norm")
    reference = partial(norm.reference, epsilon=EPSILON)
    forward = {
        "kernel": partial(norm.forward, epsilon=EPSILON),
        "reference": lambda x, update, *weights: (x + update, reference(x + update, *weights)),
    }
    backward = {
        "kernel": lambda dy, *inputs: norm.backward(*inputs, dy, None, EPSILON),
        "reference": partial(pulled_back, reference),
    }
    return [
        Case(f"add_{name}", forward, (x, other, scale, bias)),
        Case(f"{name}_backward", backward, (other, x, scale, bias)),
    ]


def feed_forward_cases(kind: activations.Kind, width: int, inner: int) -> list[Case]:
    count, activate = 2 if kind == "silu" else 1, partial(activations.reference, kind)
    x, down = normal(TOKENS, width), normal(inner, width) / width**0.5
    weights = [normal(width, inner, seed=seed) / width**0.5 for seed in range(count)]
    inputs = [normal(TOKENS, inner, seed=seed) for seed in range(count)]

    def forward(*arguments: Any) -> list[Array]:
        inputs = feed_forward.projections(*arguments)
        return [activate(*inputs), *inputs]

    def backward(dy: Array, down: Array, inputs: list[Array]) -> Any:
        return pulled_back(activate, dy @ down.T, *inputs)

    forwards = {"kernel": partial(feed_forward.forward, kind), "reference": forward}
    backwards = {"kernel": partial(feed_forward.backward, kind), "reference": backward}
    product = 2 * x.size * inner
    return [
        Case(f"matmul_{kind}", forwards, (x, weights, [None] * count), count * product),
        Case(f"matmul_{kind}_backward", backwards, (x, down, inputs), product),
    ]


def quantize_cases(inner: int) -> list[Case]:
    def reference(scales: Array, *inputs: Array) -> tuple[Array, ...]:
        wide = quantize.scaled(activations.reference("silu", *inputs), scales[0], FP8)
        return wide.astype(FP8), wide.astype(FP8).T

    def kernel(scales: Array, *inputs: Array) -> Any:
        return quantize.quantize(lambda *x: [activations.value("silu", *x)], inputs, scales, FP8)

    arguments = jnp.ones(1), normal(TOKENS, inner), normal(TOKENS, inner, seed=1)
    return [Case("silu_to_fp8", {"kernel": kernel, "reference": reference}, arguments)]


def exponentials_cases(width: int, columns: int) -> list[Case]:
    states, table = normal(LOSS_CHUNK, width), normal(columns, width, seed=1) / width**0.5
    labels = jax.random.randint(jax.random.key(1), (LOSS_CHUNK,), 0, columns)
    arguments = states, table, jnp.int32(columns), labels, jnp.zeros(LOSS_CHUNK)
    contenders = {"kernel": exponentials.exponentials, "reference": exponentials.reference}
    return [Case("exponentials", contenders, arguments, 2 * states.size * columns)]


FAMILIES = {
    "attention": [partial(attention_cases, *shape) for shape in ATTENTION_SHAPES],
    "cross_entropy": [partial(exponentials_cases, *each) for each in HEADS],
    "feed_forward": [partial(feed_forward_cases, *each) for each in FEED_FORWARDS],
    "norm": [partial(norm_cases, *each) for each in NORMS],
    "quantize": [partial(quantize_cases, 8192)],
}


def cases(families: list[str]) -> Iterator[Case]:
    """Every family's first shape comes before any second, in case time runs out."""
    for makers in itertools.zip_longest(*(FAMILIES[name] for name in families)):
        for make in filter(None, makers):
            yield from make()


def measure(function: Callable, case: Case) -> dict[str, Any]:
    try:
        # CUPTI times the device alone: dispatching the smaller cases takes longer than they run.
        results, milliseconds = profiler.measure(function, iterations=REPEATS)(*case.arguments)
    except Exception as error:  # the other contenders' figures are still worth having
        return {"error": str(error)[:300]}
    if milliseconds is None:
        sys.exit("CUPTI recorded no kernels. Is another profiler attached?")
    seconds = statistics.median(milliseconds) / 1e3
    moved = sum(array.nbytes for array in jax.tree.leaves((case.arguments, results)))
    unit, work = ("tflop_per_s", case.flops / 1e12) if case.flops else ("gb_per_s", moved / 1e9)
    return {"microseconds": round(seconds * 1e6, 1), unit: round(work / seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    families, device = parser.parse_args().only, jax.devices()[0]
    if device.platform != "gpu":
        sys.exit(f"This benchmark needs an NVIDIA GPU, but JAX found only {device.platform}.")
    for case in cases(families):
        first = next(each for each in case.arguments if each.ndim > 1)
        line = {"operation": case.operation, "shape": first.shape, "device": device.device_kind}
        figures = {name: measure(function, case) for name, function in case.contenders.items()}
        print(json.dumps(line | figures), flush=True)


if __name__ == "__main__":
    main()
