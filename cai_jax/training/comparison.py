"""One model and batch under every tensor and sequence mode that the devices allow."""

import dataclasses
import math
from collections.abc import Iterator

from cai_jax.errors import UsageError
from cai_jax.sharding.mesh import DATA
from cai_jax.training.benchmark import Result, benchmark
from cai_jax.training.options import BenchmarkOptions
from cai_jax.training.recipe import mesh_for
from cai_jax.training.settings import Settings
from cai_jax.training.workload import devices_for

_MODE_FIELDS = ("tensor_mode", "tensor_depth", "sequence_mode")
HEADER = f"{'Mode':<22}{'GiB':>8}{'Received, GB':>14}{'Step, ms':>10}{'Tokens/s':>12}  Remat"


def compare(settings: Settings) -> Iterator[tuple[str, Result | str]]:
    """Each mode's result, or why it has none.

    The modes share out the devices of `--tp` x `--sp`, or else all that `--pp` and `--ep` leave.
    """
    options = BenchmarkOptions(**settings)
    if fixed := [name for name in _MODE_FIELDS if name in options.strategy]:
        raise UsageError(f"--compare tries each {fixed[0]}; leave that out.")
    size = options.tp * options.sp
    size = size if size > 1 else mesh_for(options, devices_for(options)).shape[DATA]
    if size < 2:
        raise UsageError("--compare needs several devices; set --devices, or --virtual.")
    fewest = size * options.strategy.get("microbatches", 1)
    rows = settings.get("batch_size", fewest)
    base, is_first = dataclasses.replace(options, tp=1, sp=1, batch_size=rows), True
    for name, axis, fields in _modes(size):
        try:
            strategy = options.strategy | fields
            yield name, benchmark(dataclasses.replace(base, **{axis: size}, strategy=strategy))  # type: ignore[arg-type]
        except UsageError as error:
            if is_first:  # 1D takes any shape, so the fault lies with the options
                raise
            yield name, str(error)
        is_first = False
    if rows % fewest:
        yield "data", f"Its rows do not divide; use a multiple of {fewest} for -b."
    else:
        yield "data", benchmark(dataclasses.replace(base, batch_size=rows // size))


def line(name: str, result: Result | str) -> str:
    if isinstance(result, str):
        return f"{name:<22}{result}"
    step = f"{result.step_seconds * 1000:,.1f}" if result.step_seconds else "n/a"
    rate = f"{result.tokens_per_second:,.0f}" if result.tokens_per_second else "n/a"
    sizes = f"{result.compiled_bytes / 2**30:>8.2f}{result.received_bytes / 1e9:>14.2f}"
    return f"{name:<22}{sizes}{step:>10}{rate:>12}  {result.strategy['remat']}"


def _modes(size: int) -> Iterator[tuple[str, str, Settings]]:
    yield "tensor 1d", "tp", {}
    for side in range(math.isqrt(size), 1, -1):
        depth, rest = divmod(size, side**2)
        if not rest and depth == 1:
            yield "tensor 2d", "tp", {"tensor_mode": "2d"}
        elif not rest:
            grid = {"tensor_mode": "2.5d", "tensor_depth": depth}
            yield f"tensor 2.5d, depth {depth}", "tp", grid
        if not rest and depth == side:
            yield "tensor 3d", "tp", {"tensor_mode": "3d"}
    for mode in ("ring", "all_to_all"):
        yield f"sequence {mode}", "sp", {"sequence_mode": mode}
