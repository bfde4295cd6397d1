"""RMSNorm and LayerNorm, which compute in fp32 and keep only their input for the backward pass."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import P
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array

from cai_jax.nn import backends
from cai_jax.sharding.activations import stream_spec, uneven_obstacle
from cai_jax.sharding.context import per_shard, tensor_mode
from pallas_kernels import norm
from pallas_kernels.norm import Rows, Weight


class _Norm(nnx.Module):
    def __init__(self, width: int, epsilon: float, *, centred: bool) -> None:
        self.scale = nnx.Param(jnp.ones(width))
        self.bias = nnx.Param(jnp.zeros(width)) if centred else None
        self.epsilon = epsilon

    def __call__(self, x: Rows) -> Rows:
        return self.branch(x)[1]

    def branch(self, x: Rows, update: Rows | None = None) -> tuple[Rows, Rows]:
        """The residual stream `x + update`, and its norm, with which the next branch starts.

        Go on with the returned stream, also without an update: the kernel then sums the stream's
        gradient and the norm's in the pass that it makes anyway.
        """
        if update is not None and (update.shape, update.dtype) != (x.shape, x.dtype):
            x, update = x + update, None
        weights = self.scale[...], None if self.bias is None else self.bias[...]

        def obstacle(capability: tuple[int, ...]) -> str | None:
            if tensor_mode() != "1d":
                return "a tensor grid splits the width"
            reason = backends.hopper_obstacle(capability) or uneven_obstacle(x)
            return reason or norm.unsupported(x.shape, x.dtype)

        if backends.use_kernel("norm", obstacle):
            return _kernel(self.epsilon, x, update, *weights)
        stream = x if update is None else x + update
        reference = jax.checkpoint(norm.reference, static_argnums=3)
        return stream, reference(stream, *weights, self.epsilon)


class RMSNorm(_Norm):
    """Divides by the root mean square of the last axis."""

    def __init__(self, width: int, *, epsilon: float = 1e-6) -> None:
        super().__init__(width, epsilon, centred=False)


class LayerNorm(_Norm):
    """Standardizes the last axis."""

    def __init__(self, width: int, *, epsilon: float = 1e-6) -> None:
        super().__init__(width, epsilon, centred=True)


# Differentiating through `per_shard` would sum the weights' gradients over the mesh at once, and
# also those of any rows that it does not split. So each pass has a `per_shard` of its own.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _kernel(
    epsilon: float, x: Rows, update: Rows | None, scale: Weight, bias: Weight | None
) -> tuple[Rows, Rows]:
    rows, forward = stream_spec(x), functools.partial(norm.forward, epsilon=epsilon)
    stream, normed = per_shard(forward, (rows, rows, P(), P()), rows)(x, update, scale, bias)
    return x if update is None else stream, normed


def _forward(epsilon: float, *primals: Any) -> tuple[tuple[Rows, Rows], Any]:
    x, update, scale, bias = custom_vjp_primal_tree_values(primals)
    stream, normed = _kernel(epsilon, x, update, scale, bias)
    has_update = None if update is None else ()  # a residual can be a structure, but not a bool
    return (stream, normed), (stream, scale, bias, has_update)


def _backward(epsilon: float, residuals: Any, cotangents: Any) -> tuple[Array | None, ...]:
    stream, scale, bias, has_update = residuals
    dstream, dy = (None if isinstance(each, SymbolicZero) else each for each in cotangents)
    if dy is None:
        return dstream, None if has_update is None else dstream, None, None

    def on_shard(*arrays: Any) -> tuple[Rows, Any]:
        dx, *sums = norm.backward(*arrays, epsilon=epsilon)  # type: ignore[misc]
        return dx, jax.tree.map(lambda each: each[None, None], sums)

    rows = stream_spec(stream)
    backward = per_shard(on_shard, (rows, P(), P(), rows, rows), (rows, P(*rows[:2])))
    dx, sums = backward(stream, scale, bias, dy, dstream)
    dweights = jax.tree.map(lambda s, w: s.sum((0, 1)).astype(w.dtype), sums, [scale, bias])
    return dx, None if has_update is None else dx, *dweights


_kernel.defvjp(_forward, _backward, symbolic_zeros=True)
