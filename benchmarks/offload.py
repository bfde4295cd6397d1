"""Trains a large model on one GPU with offload; prints a JSON line for each setting.

A setting is a JSON object of Strategy fields. Settings share one process, and so one pool of pinned
memory, which takes a second for each GiB to create. With --virtual nothing runs.
"""

import argparse
import gc
import json
import statistics
import time
from typing import Any

import jax
import optax
import psutil

import cai_jax as cai
from cai_jax import hardware
from cai_jax.compilation import program_bytes
from cai_jax.host_memory import GIB
from cai_jax.training.timing import time_steps
from cai_jax.training.workload import random_batch


def measure(options: argparse.Namespace, setting: dict[str, Any]) -> dict[str, Any]:
    [device] = hardware.virtual_h100s(1) if options.virtual else jax.devices()[:1]
    mesh, strategy = cai.make_mesh(devices=[device]), cai.Strategy.from_dict(setting)
    model_fn = cai.from_config(options.config)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-5, weight_decay=0.1))
    rows = options.rows * (strategy.microbatches or 1)
    batch = random_batch(model_fn.config, rows, options.length, packed=False)

    began = time.perf_counter()
    build = cai.abstract_state if options.virtual else cai.create_state
    state, step = build(model_fn, optimizer, mesh, strategy), cai.make_train_step(mesh, strategy)
    created = time.perf_counter()
    compiled = step.lower(state, batch).compile()
    figures = {
        "device": device.device_kind,
        "remat": step.resolved_strategy(state, batch).remat,
        "compiled_gib": program_bytes(compiled) / GIB,
        "offloaded_gib": compiled.memory_analysis().host_argument_size_in_bytes / GIB,
        "create_seconds": created - began,
        "compile_seconds": time.perf_counter() - created,
    }
    if options.virtual:
        return figures
    timing = time_steps(step, state, batch, options.steps)
    rate = rows * options.length / statistics.median(timing.seconds)
    peak_flops = hardware.peak_flops(device)
    return figures | {
        "tokens_per_second": rate,
        "mfu": peak_flops and rate * model_fn.config.flops_per_token(options.length) / peak_flops,
        "skipped": timing.skipped,
        "peak_gib_so_far": (device.memory_stats() or {}).get("peak_bytes_in_use", 0) / GIB,
        "host_gib": psutil.Process().memory_info().rss / GIB,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("settings", nargs="+", type=json.loads, help="""such as '{"offload": "auto"}'""")
    add("--config", default="llama2-7b")
    add("--rows", type=int, default=4, help="in each microbatch")
    add("--length", type=int, default=4096)
    add("--steps", type=int, default=3)
    add("--virtual", action="store_true", help="only compile, for an H100")
    options = parser.parse_args()
    for setting in options.settings:
        print(json.dumps(setting | measure(options, setting)), flush=True)
        gc.collect()


if __name__ == "__main__":
    main()
