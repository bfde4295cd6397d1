"""Compiles the one-GPU workloads for a virtual H100; prints their sizes and plots their floors."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from matplotlib.figure import Figure

import cai_jax as cai
from cai_jax.compilation import program_bytes
from cai_jax.hardware import virtual_h100s
from cai_jax.training.profiling.profile import floors

WORKLOADS = [
    ("llama3-1b", 4, 4096, "bf16"),
    ("llama3-1b", 4, 4096, "fp8"),
    ("llama3-1b", 1, 32768, "bf16"),
    ("gpt2", 32, 1024, "bf16"),
]
KINDS = ("matmul", "attention", "elementwise", "copy")


def floor_milliseconds(model: str, rows: int, length: int, precision: str) -> list[float]:
    mesh, strategy = cai.make_mesh(devices=virtual_h100s(1)), cai.Strategy(precision=precision)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4, weight_decay=0.1))
    state = cai.abstract_state(cai.from_config(model), optimizer, mesh, strategy)
    batch = {"input_ids": jax.ShapeDtypeStruct((rows, length), jnp.int32)}
    step = cai.make_train_step(mesh, strategy)
    kinds = floors(step, state, batch).kinds
    times = [1000 * (kinds[kind].floor_seconds or 0) for kind in KINDS]
    gib = program_bytes(step.lower(state, batch).compile()) / 2**30
    chosen = step.resolved_strategy(state, batch)
    cells = " | ".join(f"{time:.0f}" for time in (*times, sum(times)))
    remat = f"{chosen.remat} ({chosen.remat_share:.0%})"
    print(
        f"| `{model}`, {rows} x {length}, {precision} | {gib:.1f} | {remat} | {cells} |", flush=True
    )
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", type=Path, help="the image to write")
    path = parser.parse_args().plot
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axes = figure.subplots()
    for row, (model, rows, length, precision) in enumerate(WORKLOADS):
        per_token = [
            1000 * ms / (rows * length) for ms in floor_milliseconds(model, rows, length, precision)
        ]
        for index, (kind, time) in enumerate(zip(KINDS, per_token, strict=True)):
            name, left = f"{model}, {rows} x {length}, {precision}", sum(per_token[:index])
            axes.barh(name, time, left=left, color=f"C{index}", label=None if row else kind)
    axes.set(xlabel="Microseconds a token", title="Modelled floors on an H100; nothing was run")
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
