"""Activation functions that compute in fp32 and keep only their inputs for the backward pass."""

import jax

from pallas_kernels import activations
from pallas_kernels.activations import Values

activate = jax.checkpoint(activations.reference, static_argnums=0)


def swiglu(gate: Values, up: Values) -> Values:
    """`silu(gate) * up`, in the type of `gate`."""
    return activate("silu", gate, up)


def gelu(x: Values, *, approximate: bool = True) -> Values:
    """GELU, by default in its tanh approximation."""
    return activate("gelu_tanh" if approximate else "gelu_exact", x)
