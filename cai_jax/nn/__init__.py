"""Layers that pick a kernel and fit themselves to the mesh. Outside a step they are plain JAX."""

from cai_jax.nn.activations import gelu, swiglu
from cai_jax.nn.attention import attention
from cai_jax.nn.cross_entropy import IGNORED_LABEL, linear_cross_entropy
from cai_jax.nn.feed_forward import feed_forward
from cai_jax.nn.moe import MoE, expert_load, router_losses
from cai_jax.nn.norm import LayerNorm, RMSNorm
from cai_jax.nn.rotary import rotate
from cai_jax.nn.stack import Stack

__all__ = [
    "IGNORED_LABEL",
    "LayerNorm",
    "MoE",
    "RMSNorm",
    "Stack",
    "attention",
    "expert_load",
    "feed_forward",
    "gelu",
    "linear_cross_entropy",
    "rotate",
    "router_losses",
    "swiglu",
]
