"""Keeps a model's operations from the layouts in which XLA's partitioner fails.

| Operation                      | Goes wrong when                           | So                 |
| ------------------------------ | ----------------------------------------- | ------------------ |
| A max pool's gradient          | Windows overlap along a split dimension   | That stays whole   |
| A convolution's gradient       | The image and the features are both split | The image is whole |
| A grouped convolution's        | Almost anything but the rows is split     | It runs by shard   |
| Two `.at[slice]` updates       | They index a split dimension              | That stays whole   |
| A sort, which aborts           | Its dimension is split unevenly           | That stays whole   |
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
from jax import P
from jax.extend import core

from cai_jax.dataflow import bind, like, shape_of
from cai_jax.rewriting import replacing, run_program
from cai_jax.sharding.context import axes_that_divide, per_shard
from cai_jax.sharding.mesh import BATCH_AXES

_CONVOLUTION = "conv_general_dilated"


def with_safe_layouts[T](function: Callable[..., T], *arguments: Any) -> T:
    # A new function each time, since JAX would keep the trace of one that it has seen.
    program, returned = jax.make_jaxpr(functools.partial(function), return_shape=True)(*arguments)
    apply = replacing(_is_at_risk, _bind_safely)
    return like(returned, run_program(program, apply, *jax.tree.leaves(arguments)))


def _is_at_risk(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name.startswith("scatter"):
        return shape_of(eqn.invars[1]).ndim == 1  # one index, and not one for each token
    return eqn.primitive.name.startswith((_CONVOLUTION, "reduce_window", "select_and_", "sort"))


def _bind_safely(eqn: core.JaxprEqn, *arguments: Any) -> list[Any]:
    name, params = eqn.primitive.name, eqn.params
    if name == _CONVOLUTION:
        return _convolve(eqn, *arguments)
    count = len(arguments)  # of those that are like the results
    if name == "sort":
        dims = [params["dimension"]]
    elif name.startswith("scatter"):
        dims, count = params["dimension_numbers"].scatter_dims_to_operand_dims, 1
    else:
        windows = zip(params["window_dimensions"], params["window_strides"], strict=True)
        dims = [dim for dim, window in enumerate(windows) if window != (1, 1)]
    results = bind(eqn, *(_whole(x, dims) for x in arguments[:count]), *arguments[count:])
    return [_whole(y, dims) for y in results]


def _convolve(eqn: core.JaxprEqn, *arguments: Any) -> list[Any]:
    params = eqn.params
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
