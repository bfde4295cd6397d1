import re
from typing import NamedTuple

import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from cai_jax.hardware import virtual_h100s
from pallas_kernels import _matmul_plan
from tests.pallas_kernels.tensor_cores import interpreted_tensor_cores, quicker_interpreter


@pytest.fixture(scope="module")
def tensor_cores():
    with quicker_interpreter(), interpreted_tensor_cores() as cores:
        yield cores


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request, capsys, monkeypatch):
    """Calls a function under jit, once with its kernels interpreted and once on a real card."""

    def on_gpu(function, *arguments):
        return jax.jit(function)(*arguments)

    def interpreted(function, *arguments):
        # The interpreter has no shared loads, which are what keeps a cluster's blocks in step.
        monkeypatch.setattr(_matmul_plan, "_CLUSTER_BLOCKS", 1)
        # Two copies that get the same simulated thread have equal clocks, which reads as a race.
        options = plgpu.InterpretGPUParams(detect_races=True, num_tma_threads_per_device=32)
        with plgpu.force_gpu_interpret_mode(options):
            result = jax.block_until_ready(jax.jit(function)(*arguments))
        assert "RACE DETECTED" not in capsys.readouterr().out
        return result

    return on_gpu if request.param == "gpu" else interpreted


class Assembled(NamedTuple):
    registers: int
    spilled_bytes: int
    ptx: str


@pytest.fixture
def compile_for_h100(monkeypatch, tmp_path):
    """Compiles down to machine code; gives the program, and ptxas' verdict on each kernel."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    sharding = jax.NamedSharding(jax.sharding.Mesh(virtual_h100s(1), ("device",)), jax.P())

    def compile_(function, *shapes_and_dtypes):
        arguments = [jax.ShapeDtypeStruct(*each, sharding=sharding) for each in shapes_and_dtypes]
        program = jax.jit(function).lower(*arguments).compile()
        kernels = {}
        for path in tmp_path.glob("*.ptxas"):
            report = path.read_text()
            kernels[path.stem.rpartition("_")[0]] = Assembled(
                registers=int(re.search(r"Used (\d+) registers", report)[1]),
                spilled_bytes=int(re.search(r"(\d+) bytes spill stores", report)[1]),
                ptx=path.with_suffix(".ptx").read_text(),
            )
        return program, kernels

    return compile_
