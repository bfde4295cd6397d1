"""Compiles a pipelined step for H100s, without any, and prints its size and its idle shares."""

import argparse
import math
import time
from pathlib import Path

import jax
import optax

import cai_jax as cai
from cai_jax import hardware
from cai_jax.compilation import program_bytes
from cai_jax.pipeline import Costs, compiled_costs, draw, make_schedule
from cai_jax.strategy import SCHEDULE_NAMES

PICTURED = {"stages": 4, "microbatches": 12}


def measure(options: argparse.Namespace, name: str) -> str:
    axes = {axis: getattr(options, axis) for axis in ("pipeline", "tensor", "data")}
    devices = hardware.virtual_h100s(math.prod(axes.values()))
    mesh, count = cai.make_mesh(**axes, devices=devices), options.microbatches
    strategy = cai.Strategy(pipeline_schedule=name, microbatches=count, remat=options.remat)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
    batch = {"input_ids": jax.ShapeDtypeStruct((count * options.data, options.length), "int32")}
    began = time.perf_counter()
    state = cai.abstract_state(cai.from_config(options.config), optimizer, mesh, strategy)
    compiled = cai.make_train_step(mesh, strategy).lower(state, batch).compile()
    seconds = time.perf_counter() - began

    schedule = make_schedule(name, options.pipeline, count)
    costs = compiled_costs(compiled, hardware.rates(devices[0]))
    middle = costs[len(costs) // 2 - 1]
    megatron = (schedule.stages - 1) / (schedule.chunks * count + schedule.stages - 1)
    return (
        f"| {name} | {program_bytes(compiled) / 2**30:.1f} | "
        f"{' : '.join(f'{each * 1e3:.1f}' for each in middle)} | {megatron:.1%} | "
        f"{schedule.idle_share(middle):.1%} | {schedule.idle_share(costs):.1%} | {seconds:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--config", default="llama2-70b")
    add("--schedules", nargs="*", choices=SCHEDULE_NAMES, default=["1f1b"])
    add("--remat", default="selective")
    sizes = {"pipeline": 8, "tensor": 4, "data": 2, "microbatches": 32, "length": 4096}
    for name, default in sizes.items():
        add(f"--{name}", type=int, default=default)
    add("--pictures", type=Path, help="a folder to draw the named schedules into")
    options = parser.parse_args()
    if options.pictures:
        for name in SCHEDULE_NAMES:
            picture = draw(make_schedule(name, **PICTURED), Costs(1, 1.2, 0.8))
            (options.pictures / f"{name}.svg").write_text(picture)
    print("| Schedule | GiB | F : B : W, ms | Formula | Idle | With both ends | Compile, s |")
    for name in options.schedules:
        print(measure(options, name), flush=True)


if __name__ == "__main__":
    main()
