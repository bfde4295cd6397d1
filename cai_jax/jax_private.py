"""Every use of JAX's private API. tests/test_jax_private.py says when it has moved.

`jax.nn.dot_product_attention` cannot pass cuDNN the offsets of packed documents, does not name its
residuals for recomputation, and asks the default backend, not the mesh, what the GPU can do.
"""

from typing import Any

import jax.numpy as jnp
from jax._src import xla_bridge
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jaxtyping import Array, Float, Int

type Heads = Float[Array, "batch length heads head_dim"]
# Nothing, each row's length, or the lengths and starts of each row's documents, with -1 for none.
type Extents = tuple[Int[Array, "batch ..."] | None, Int[Array, "batch documents+1"] | None]


def cudnn_attention_forward(
    q: Heads, k: Heads, v: Heads, extents: Extents, **pattern: Any
) -> tuple[Heads, Array]:
    """The output, and the softmax statistics. Positions outside `extents` hold anything."""
    operands, options = _arguments(q, k, v, extents, **pattern)
    options["is_training"] = True
    output, statistics = cudnn._dot_product_attention_fwd_impl(*operands, **options)
    return output, statistics


def cudnn_attention_backward(
    q: Heads,
    k: Heads,
    v: Heads,
    extents: Extents,
    output: Heads,
    statistics: Array,
    d_output: Heads,
    **pattern: Any,
) -> tuple[Heads, ...]:
    """The gradients of q, k and v. Positions outside `extents` hold anything."""
    operands, options = _arguments(q, k, v, extents, **pattern)
    operands += statistics, output, d_output
    return tuple(cudnn._dot_product_attention_bwd_impl(*operands, **options))


def _arguments(
    q: Heads,
    k: Heads,
    v: Heads,
    extents: Extents,
    *,
    causal: bool,
    window: int | None,
    scale: float,
    key_lengths: Int[Array, " batch"] | None = None,
) -> tuple[tuple[Array, ...], dict[str, Any]]:
    unused = jnp.zeros(0, q.dtype)
    lengths, starts = (unused if extent is None else extent for extent in extents)
    if extents[0] is not None and extents[1] is None:
        mask_type = cudnn.MaskType.PADDING_CAUSAL if causal else cudnn.MaskType.PADDING
    else:
        mask_type = cudnn.MaskType.CAUSAL if causal else cudnn.MaskType.NO_MASK
    of_keys = lengths if key_lengths is None else key_lengths
    return (q, k, v, unused, lengths, of_keys, starts, starts, unused, unused), {
        "scale": scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),  # no bias, and no gradient of one
        "mask_type": mask_type,
        "layout": cudnn.AttentionLayout.BTNH.value,
        "sliding_window_length": window,
    }


def backends_have_started() -> bool:
    return xla_bridge.backends_are_initialized()
