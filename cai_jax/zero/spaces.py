"""Copies between the device's memory and the host's, inside a traced program."""

import jax
from jaxtyping import Array, Shaped


def is_on_host(x: Shaped[Array, "..."]) -> bool:
    return jax.typeof(x).memory_space == jax.memory.Space.Host


def to_host(x: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
    return x if is_on_host(x) else jax.device_put(x, jax.memory.Space.Host)


def to_device(x: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
    return jax.device_put(x, jax.memory.Space.Device) if is_on_host(x) else x
