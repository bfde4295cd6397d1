"""The layers that families share: stock NNX ones, with logical axis names."""

import functools
from collections.abc import Mapping
from typing import Any

from flax import nnx
from jaxtyping import Array, Float, Int, Key, Shaped

from cai_jax.models.rotary import Rotation
from cai_jax.nn import attention, rotate
from cai_jax.nn.projections import project_together

type Hidden = Float[Array, "batch length width"]
type Ids = Int[Array, "batch length"]
type Mask = Shaped[Array, "batch length"]


def linear(
    inputs: Mapping[str, int], outputs: Mapping[str, int], *, bias: bool, std: float, rngs: nnx.Rngs
) -> nnx.Linear | nnx.LinearGeneral:
    """A linear layer between dimensions that are given as logical names with their sizes."""
    options: dict[str, Any] = {
        "use_bias": bias,
        "kernel_init": nnx.initializers.normal(std),
        "kernel_metadata": {"logical_axes": (*inputs, *outputs)},
        "bias_metadata": {"logical_axes": tuple(outputs)},
        "rngs": rngs,
    }
    in_sizes, out_sizes = tuple(inputs.values()), tuple(outputs.values())
    if len(inputs) == len(outputs) == 1:
        return nnx.Linear(in_sizes[0], out_sizes[0], **options)
    return nnx.LinearGeneral(in_sizes, out_sizes, axis=tuple(range(-len(inputs), 0)), **options)


def table(row_axis: str, rows: int, width: int, *, std: float, rngs: nnx.Rngs) -> nnx.Embed:
    return nnx.Embed(
        rows,
        width,
        embedding_init=nnx.initializers.normal(std),
        embedding_metadata={"logical_axes": (row_axis, "embed")},
        rngs=rngs,
    )


class Dropout(nnx.Dropout):
    """Off until a train step or `model.train()` turns it on. At rate 0 it has no state."""

    def __init__(self, rate: float, rngs: nnx.Rngs) -> None:
        super().__init__(rate, deterministic=None, rngs=rngs if rate else None)

    def __call__(self, inputs: Float[Array, "*shape"], **options: Any) -> Float[Array, "*shape"]:
        options.setdefault("deterministic", not self._is_on)
        return super().__call__(inputs, **options)

    def next_key(self) -> Key[Array, ""] | None:
        """For an operation that drops values itself. None while dropout is off."""
        return self.rngs() if self._is_on else None

    @property
    def _is_on(self) -> bool:
        return self.rate > 0 and self.deterministic is False


class CausalSelfAttention(nnx.Module):
    def __init__(
        self,
        *,
        width: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        bias: bool,
        dropout: float,
        std: float,
        output_std: float,
        scale: float | None = None,
        window: int | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        project = functools.partial(linear, bias=bias, rngs=rngs)
        stream = {"embed": width}
        queries = {"heads": heads, "head_dim": head_dim}
        keys = {"kv_heads": kv_heads, "head_dim": head_dim}
        self.query = project(stream, queries, std=std)
        self.key = project(stream, keys, std=std)
        self.value = project(stream, keys, std=std)
        self.output = project(queries, stream, std=output_std)
        self.dropout = Dropout(dropout, rngs)
        self.scale, self.window = scale, window

    def __call__(
        self,
        x: Hidden,
        segment_ids: Ids | None,
        mask: Mask | None,
        rotation: Rotation | None = None,
    ) -> Hidden:
        q, k, v = project_together(x, self.query, self.key, self.value)
        if rotation is not None:
            q, k = rotate(q, *rotation), rotate(k, *rotation)
        attended = attention(
            q,
            k,
            v,
            causal=True,
            window=self.window,
            segment_ids=segment_ids,
            mask=mask,
            scale=self.scale,
            dropout_rate=self.dropout.rate,
            dropout_key=self.dropout.next_key(),
        )
        return self.output(attended)
