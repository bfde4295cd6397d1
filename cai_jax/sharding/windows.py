"""Keeps convolutions and pooling from the layouts in which XLA gets their gradients wrong.

It does so for an overlapping max pool along a split dimension, for a convolution whose image and
features are both split, and for most splits of a grouped one. So windows slide only along whole
dimensions, and a grouped convolution runs on each device's own rows.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
from jax import P
from jax.extend import core

from cai_jax.dataflow import bind, like
from cai_jax.rewriting import replacing, run_program
from cai_jax.sharding.context import axes_that_divide, per_shard
from cai_jax.sharding.mesh import BATCH_AXES

_CONVOLUTION = "conv_general_dilated"


def with_whole_windows[T](function: Callable[..., T], *arguments: Any) -> T:
    # A new function each time, since JAX would keep the trace of one that it has seen.
    program, returned = jax.make_jaxpr(functools.partial(function), return_shape=True)(*arguments)
    apply = replacing(_slides, _bind_whole)
    return like(returned, run_program(program, apply, *jax.tree.leaves(arguments)))


def _slides(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name.startswith((_CONVOLUTION, "reduce_window", "select_and_"))


def _bind_whole(eqn: core.JaxprEqn, *arguments: Any) -> list[Any]:
    params = eqn.params
    if eqn.primitive.name != _CONVOLUTION:
        windows = zip(params["window_dimensions"], params["window_strides"], strict=True)
        dims = [dim for dim, window in enumerate(windows) if window != (1, 1)]
        return [_whole(y, dims) for y in bind(eqn, *(_whole(x, dims) for x in arguments))]
    of_image, of_kernel, of_result = params["dimension_numbers"]
    if params["feature_group_count"] == params["batch_group_count"] == 1:
        image, kernel = map(_whole, arguments, (of_image[2:], of_kernel[2:]))
        return [_whole(y, of_result[2:]) for y in bind(eqn, image, kernel)]
    rows = axes_that_divide(arguments[0].shape[of_image[0]], *BATCH_AXES)
    rows = rows if params["batch_group_count"] == 1 else None
    image, result = (P(*[None] * spec[0], rows) for spec in (of_image, of_result))
    convolve = functools.partial(eqn.primitive.bind, **params | {"out_sharding": None})
    return [per_shard(convolve, (image, P()), result)(*arguments)]


def _whole(x: Any, dims: Collection[int]) -> Any:
    spec = P(*(None if dim in dims else P.UNCONSTRAINED for dim in range(jax.typeof(x).ndim)))
    return jax.lax.with_sharding_constraint(x, spec) if spec else x
