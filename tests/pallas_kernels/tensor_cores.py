"""What it takes to interpret and to inspect the kernels that use the tensor cores."""

import collections
import contextlib
import functools
import re
import threading

import jax
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret, shared_memory
from jax._src.pallas.mosaic_gpu.interpret.race_detection_state import GPURaceDetectionState
from jax._src.state.primitives import swap_p
from jax.core import Tracer
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _pipeline


def locate(operands, name):
    """The buffer and the part of it that one of an interpreter callback's operands stands for."""
    key = gpu_callbacks.HostAllocationKey.from_array(operands[f"{name}_allocation_key_as_array"])
    transforms = gpu_callbacks._remove_noop_transforms(operands[f"{name}_transforms"])
    return key, gpu_callbacks._get_shared_memory().access(key, jax.tree.map(int, transforms))


class TensorCores:
    """The interpreter's wgmma, but asynchronous, checked for races, and able to read registers."""

    def __init__(self):
        self.running = collections.defaultdict(collections.deque)
        self.started = collections.Counter()

    def start(self, *, token, thread, **operands):
        memory = gpu_callbacks._get_shared_memory()

        def read(name):
            passed = np.asarray(operands[f"{name}_allocation_key_as_array"])
            if passed.ndim == 2:  # a matrix in registers, in the place of a key
                return passed.astype(np.float32)
            if name != "acc":
                clock = memory.incr_clock(thread).async_smem_clock
                gpu_callbacks.get_races().check_read(thread, clock, *locate(operands, name))
            return memory.get_buffer_content(*locate(operands, name), thread)[0].astype(np.float32)

        def finish():
            # Not `@`, whose thread pool spins against the interpreter's threads.
            total = read("acc") + np.einsum("ik,kj->ij", read("a"), read("b"))
            memory.store_buffer_content(*locate(operands, "acc"), total, thread)

        for name in "a", "b":  # the card may read them at any time from now until it is awaited
            read(name)
        self.running[thread].append(finish)
        self.started[thread] += 1
        return token

    def wait(self, thread, still_running):
        while len(self.running[thread]) > still_running:
            self.running[thread].popleft()()


@contextlib.contextmanager
def interpreted_tensor_cores():
    """Adds what JAX's interpreter lacks: the wgmma above, accumulator stores and adding copies."""
    cores, adding_to = TensorCores(), {}
    interpret = jaxpr_interpret.JaxprInterpreter.interpret
    load_accumulator = gpu_callbacks.wgmma_accumulator_deref
    check_write = GPURaceDetectionState.check_write
    copy_out = gpu_callbacks.copy_smem_to_gmem

    def interpret_stores(self, jaxpr, *arguments):
        equations = [
            each.replace(primitive=swap_p, params={"tree": jax.tree.structure(())})
            if each.primitive is primitives.wgmma_accumulator_store_p
            else each
            for each in jaxpr.eqns
        ]
        return interpret(self, jaxpr.replace(eqns=equations), *arguments)

    def check_write_unless_safe(self, thread, clock, key, *rest, **more):
        # Additions are atomic, and successive blocks' accumulators share only their names.
        registers = shared_memory.get_memory_space_idx(plgpu.MemorySpace.REGS)
        if key.memory_space_id != registers and key != adding_to.get(thread):
            check_write(self, thread, clock, key, *rest, **more)

    def wait_and_load(*, thread, wait_n, **rest):
        cores.wait(thread, int(wait_n))
        return load_accumulator(thread=thread, wait_n=wait_n, **rest)

    def copy_or_add(*, reduction_op, thread, **operands):
        if reduction_op is not None:
            assert reduction_op == "add"
            memory, source = gpu_callbacks._get_shared_memory(), locate(operands, "src")
            adding_to[thread], _ = locate(operands, "dst")
            total = memory.get_buffer_content(*source, thread)[0].copy()
            so_far = memory.get_buffer_content(*locate(operands, "dst"), thread)[0]
            if so_far is not None:  # it may lie partly or wholly past the end
                total[: len(so_far)] += so_far
            memory.store_buffer_content(*source, total, thread, increment_clock=False)
        token = copy_out(reduction_op=None, thread=thread, **operands)
        adding_to.pop(thread, None)
        return token

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jaxpr_interpret.JaxprInterpreter, "interpret", interpret_stores)
        patch.setattr(GPURaceDetectionState, "check_write", check_write_unless_safe)
        for name, callback in [
            ("wgmma", cores.start),
            ("wgmma_accumulator_deref", wait_and_load),
            ("copy_smem_to_gmem", copy_or_add),
        ]:
            patch.setattr(gpu_callbacks, name, gpu_callbacks.fail_on_exception(callback))
        yield cores


@contextlib.contextmanager
def quicker_interpreter():
    """It would put each callback's every scalar on a device, and compile once per warpgroup.

    With or without this, each waiting warpgroup can hold a thread of XLA's pool. The suite's eight
    CPU devices make that pool large enough; one device on two cores can hang.
    """
    programs, compiling = {}, threading.Lock()

    def call_back_directly(*arguments, callback, **_):
        return jax.tree.map(np.asarray, callback(*map(np.array, arguments)))

    def run_warpgroup(jaxpr, *arguments):
        with compiling:
            if jaxpr not in programs:
                lowered = jax.jit(functools.partial(jax.core.eval_jaxpr, jaxpr)).lower(*arguments)
                programs[jaxpr] = lowered.compile({"xla_backend_optimization_level": 0})
        jax.block_until_ready(programs[jaxpr](*arguments))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jax._src.callback.io_callback_impl", call_back_directly)
        patch.setattr("jax._src.pallas.mosaic.interpret.thread_map._run_jaxpr", run_warpgroup)
        patch.setattr(shared_memory, "_to_int", lambda x: x if isinstance(x, Tracer) else int(x))
        yield


def assert_well_compiled(kernels, reports):
    for kernel in kernels.values():
        assert kernel.spilled_bytes == 0
        # Warpgroups wait for ever to trade registers unless the block starts with all they need.
        threads = int(re.search(r"\.maxntid (\d+)", kernel.ptx)[1])
        many, few = _pipeline._REGISTERS[threads // 128 - 1]
        assert kernel.registers * threads >= many * (threads - 128) + few * 128
    for report in reports.glob("*.ptxas"):
        assert not re.search("serialized|ignored|warpgroup.wait is injected", report.read_text())
