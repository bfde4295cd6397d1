"""What layers learn about the step that is being traced, without models passing it to them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import P
from jax.extend import core
from jax.sharding import Mesh

from cai_jax.sharding.mesh import DATA, TENSOR
from cai_jax.strategy import Strategy

# Part of JAX's cache keys, so a jitted layer is traced anew for another mesh or strategy.
_CURRENT = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class StepContext:
    mesh: Mesh
    strategy: Strategy
    last_results: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with _CURRENT(self):
            try:
                yield
            finally:
                self.last_results.clear()  # it holds tracers


def current_step() -> StepContext | None:
    """None outside a step, where every layer is plain JAX."""
    return _CURRENT.value


def once_per_array[T](purpose: str, x: jax.Array, function: Callable[[jax.Array], T]) -> T:
    """`function(x)`, shared by consecutive calls on the same array, which XLA would not merge."""
    step, trace = current_step(), core.get_opaque_trace_state()
    results = step.last_results if step else {}
    if purpose not in results or results[purpose][0] is not x or results[purpose][1] != trace:
        results[purpose] = x, trace, function(x)
    return results[purpose][2]


def axis_size(axis: str) -> int:
    step = current_step()
    return step.mesh.shape[axis] if step else 1


def axis_if_it_divides(axis: str, length: int) -> str | None:
    """For a partition spec: `axis`, if it cuts `length` into several equal parts."""
    return axis if axis_size(axis) > 1 and length % axis_size(axis) == 0 else None


def tensor_axis() -> str | None:
    return TENSOR if axis_size(TENSOR) > 1 else None


def batch_axis(rows: int) -> str | None:
    return axis_if_it_divides(DATA, rows)


def per_shard(function: Callable[..., Any], in_specs: tuple[P, ...], out_specs: Any) -> Any:
    """`function` run on each device's own part, which is how kernels meet the mesh.

    Differentiate only functions without collectives through this: a bare psum transposes wrongly.
    """
    step = current_step()
    if step is None or step.mesh.size == 1:
        return function
    axes = set(jax.sharding.get_abstract_mesh().auto_axes)  # a pipeline's is manual already
    return jax.shard_map(
        function, in_specs=in_specs, out_specs=out_specs, axis_names=axes, check_vma=False
    )
