"""A model traced but not built, so that its arrays can be created where they belong."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend import core

from cai_jax.dataflow import Dataflow, Slice
from cai_jax.errors import UsageError
from cai_jax.lazy_array import LazyArray, deferred_loading
from cai_jax.zero.placement import Placement


class Blueprint:
    """Calls `model_fn` once, allocating nothing.

    Attributes:
        graphdef: The model's structure.
        variables: The shapes of its trainable variables, its other parameters, and the rest.
    """

    def __init__(self, model_fn: Callable[[], nnx.Module], trainable: Any) -> None:
        if isinstance(model_fn, nnx.Module) or not callable(model_fn):
            raise UsageError(
                f"Pass a function that builds the model, not a {type(model_fn).__name__}: "
                "`lambda: Net(nnx.Rngs(0))`. The model then never has to fit one device."
            )
        self._given: dict[int, Any] = {}  # arrays that exist already, in memory or in a file
        try:
            self._program = jax.make_jaxpr(lambda: self._trace(model_fn, trainable))()
        except flax.errors.TraceContextError as error:
            raise UsageError(
                "model_fn changes an object that was made outside it; create the nnx.Rngs inside, "
                "as in `lambda: Net(nnx.Rngs(0))`."
            ) from error

    def _trace(self, model_fn: Callable[[], nnx.Module], trainable: Any) -> list[jax.Array]:
        # Flax would take a traced array in a plain attribute for a constant of the structure.
        nnx.register_data_type(type(jax.lax.iota(int, 1)))
        with deferred_loading(), nnx.use_eager_sharding(False):  # logical names are not mesh axes
            model = model_fn()
        if not isinstance(model, nnx.Module):
            raise UsageError(
                f"model_fn returned a {type(model).__name__}, not an nnx.Module. For Linen, "
                "return nnx.bridge.ToNNX(module, rngs=nnx.Rngs(0)).lazy_init(example_input)."
            )
        is_trainable = nnx.filterlib.to_predicate(trainable)  # `True` may not come first in a split
        self.graphdef, *variables = nnx.split(nnx.clone(model), is_trainable, nnx.Param, ...)
        for _, variable in nnx.to_flat_state(nnx.merge_state(*variables)):
            # Metadata is part of a pytree's structure, which should equal the plain model's.
            if isinstance(variable, nnx.Variable) and not variable.has_metadata("out_sharding"):
                variable.set_metadata("eager_sharding", flax.config.flax_always_shard_variable)
        leaves = jax.tree.leaves(variables)
        for index, leaf in enumerate(leaves):
            if not isinstance(leaf, jax.core.Tracer):
                self._given[index] = (
                    leaf if isinstance(leaf, jax.Array | LazyArray) else np.asarray(leaf)
                )
        self.variables: tuple[nnx.State, ...] = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), jax.dtypes.result_type(leaf)),
            tuple(variables),
        )
        return [leaf for index, leaf in enumerate(leaves) if index not in self._given]

    def build(self, placements: Sequence[Placement]) -> list[jax.Array]:
        """The leaves of `variables`, each device computing or reading only its own shards."""
        flow = Dataflow(self._program.jaxpr)
        # Initializers that differ only in their random key compile once, however deep the model.
        initializers = [
            flow.slice([leaf], is_input=_is_key) for leaf in self._program.jaxpr.outvars
        ]
        needed = [var for initializer in initializers for var in initializer.inputs]
        constants = dict(zip(self._program.jaxpr.constvars, self._program.consts, strict=True))
        keys = flow.slice(needed)
        values = dict(zip(needed, keys(*map(constants.get, keys.inputs)), strict=True))

        @functools.cache
        def compiled(initializer: Slice, placement: Placement) -> Any:
            def initialize(*inputs: jax.Array) -> jax.Array:
                return placement.pad(jnp.asarray(initializer(*inputs)[0]).astype(placement.dtype))

            return jax.jit(initialize, out_shardings=placement.sharding)

        def create(initializer: Slice, placement: Placement) -> jax.Array:
            inputs = map(values.get, initializer.inputs)
            return placement.park(compiled(initializer, placement.on_device)(*inputs))

        remaining = iter(initializers)
        return [
            placement.store_copy(self._given[index])
            if index in self._given
            else create(next(remaining), placement)
            for index, placement in enumerate(placements)
        ]


def _is_key(var: core.Var) -> bool:
    return jnp.issubdtype(getattr(var.aval, "dtype", bool), jax.dtypes.prng_key)
