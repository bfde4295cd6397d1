"""What layers learn about the step that is being traced, without models passing it to them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core
from jax.sharding import Mesh

from cai_jax.sharding.mesh import ROW, TENSOR, extent, splitting
from cai_jax.strategy import Strategy

EXPENSIVE = "expensive"  # the checkpoint name of results that remat="selective" keeps

# Part of JAX's cache keys, so a jitted layer is traced anew for another mesh or strategy.
_CURRENT = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class StepContext:
    mesh: Mesh
    strategy: Strategy
    shared_results: dict[Any, Any] = dataclasses.field(default_factory=dict, compare=False)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with _CURRENT(self):
            try:
                yield
            finally:
                self.shared_results.clear()  # it holds tracers


def current_step() -> StepContext | None:
    """None outside a step, where every layer is plain JAX."""
    return _CURRENT.value


def once_per_array[T](purpose: str, x: jax.Array, function: Callable[[jax.Array], T]) -> T:
    """`function(x)`, shared by the calls on the same array, which XLA would not merge."""
    step, trace, key = current_step(), core.get_opaque_trace_state(), (purpose, id(x))
    results = step.shared_results if step else {}
    if key not in results or results[key][1] != trace:
        results[key] = x, trace, function(x)  # holding `x` keeps its id its own
    return results[key][2]


def axis_size(*axes: str) -> int:
    """Of all of them together."""
    step = current_step()
    return extent(step.mesh, axes) if step else 1


def active_axes(*axes: str) -> tuple[str, ...]:
    """Those that have several devices."""
    step = current_step()
    return splitting(step.mesh, axes) if step else ()


def axes_that_divide(length: int, *axes: str) -> tuple[str, ...] | None:
    """For a partition spec: `axes`, if together they cut `length` into several equal parts."""
    return (active_axes(*axes) or None) if length % axis_size(*axes) == 0 else None


def tensor_axis() -> str | None:
    return TENSOR if axis_size(TENSOR) > 1 else None


def tensor_mode() -> str:
    step = current_step()
    return step.strategy.tensor_mode if step and axis_size(ROW) > 1 else "1d"


def per_shard(function: Callable[..., Any], in_specs: tuple[Any, ...], out_specs: Any) -> Any:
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
