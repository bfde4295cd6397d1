import jax

import cai_jax as cai
from cai_jax.sharding.context import StepContext
from cai_jax.sharding.mesh import step_mesh


def in_step(function, mesh, **options):
    """`function`, jitted as a part of a step on this mesh would be."""

    strategy = cai.Strategy(remat="none", **options)
    mesh = step_mesh(mesh, strategy)

    def call(*arguments):
        with jax.set_mesh(mesh), StepContext(mesh, strategy).active():
            return jax.block_until_ready(jax.jit(function)(*arguments))

    return call
