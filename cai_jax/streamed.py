"""A batch's passes, with weights, gradients or activations on the host between their uses."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import PyTree

from cai_jax.accumulation import Accumulation, Pass
from cai_jax.forward import Arrays
from cai_jax.nn.stack import BLOCK
from cai_jax.zero.blockwise import run_blockwise
from cai_jax.zero.placement import Placement
from cai_jax.zero.spaces import to_host


class StreamedAccumulation(Accumulation):
    """A weight whose copy is on the host has its gradient there too, in its stored shape."""

    def _zero_sums(self) -> Arrays:
        sums: list[jax.Array] = []
        for placement in self.layout.placements.params:
            # In turn, and each from its own zero, or equal ones would be copied within the host.
            zero, sums[-1:] = jax.lax.optimization_barrier((jnp.float32(0), sums[-1:]))
            zeros = jnp.full(placement.shape, zero)
            sums.append(to_host(placement.pad(zeros)) if placement.copy_tier == "host" else zeros)
        return tuple(sums)

    def _run_microbatch(self, body: Callable[..., Any], carry: Any, batch: PyTree) -> Any:
        placements = self.layout.placements.params
        on_host: Any = tuple(placement.copy_tier == "host" for placement in placements)

        def with_sums(carry: Any, convert: Callable[..., jax.Array]) -> Any:
            if not isinstance(carry, Pass):
                return carry
            sums = zip(placements, on_host, carry.grads, strict=False)
            return carry._replace(
                grads=tuple(convert(p, x) if is_stored else x for p, is_stored, x in sums)
            )

        def run(weights: Any, carry: Any, batch: PyTree) -> Any:
            copies = self.forward.working_copies(*weights)
            carry, scalars = body(copies, with_sums(carry, Placement.unpad), batch)
            return with_sums(carry, Placement.pad), scalars

        def host_results(results: Any) -> Any:
            carry, scalars = jax.tree.map(lambda _: False, results)
            return carry._replace(grads=on_host) if isinstance(carry, Pass) else carry, scalars

        arguments, parks = (self.stored_weights, carry, batch), self.strategy.remat == "offload"
        return run_blockwise(run, arguments, host_results, _is_block, parks)


def _is_block(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "jit" and eqn.params["name"] == BLOCK
