"""cai_jax through `make_train_step`."""

import sys
from typing import Any

import optax
from protocol import (
    CLIP_NORM,
    LEARNING_RATE,
    WEIGHT_DECAY,
    Task,
    median_seconds,
    read_task,
    report_jax,
)

import cai_jax as cai
from cai_jax.training.devices import choose_devices
from cai_jax.training.workload import random_batch


def strategy_of(task: Task) -> dict[str, Any]:
    return {"precision": task.precision, "kernels": {"prefer_mosaic": task.variant == "mosaic"}}


def main() -> None:
    task = read_task()
    mesh = cai.make_mesh(devices=choose_devices(1))
    strategy = cai.Strategy.from_dict(strategy_of(task))
    model_fn = cai.from_config(task.config)
    optimizer = optax.chain(
        optax.clip_by_global_norm(CLIP_NORM), optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    )
    state = cai.create_state(model_fn, optimizer, mesh, strategy)
    train_step = cai.make_train_step(mesh, strategy)
    batch = random_batch(model_fn.config, task.rows, task.length, packed=False)
    batch = cai.shard_batch(batch, mesh)

    def step() -> float:
        nonlocal state
        state, metrics = train_step(state, batch)
        if metrics["skipped"]:
            sys.exit("A step was skipped as not finite.")
        return float(metrics["loss"])

    report_jax(task, median_seconds(task, step))


if __name__ == "__main__":
    main()
