"""Steps compiled for H100s, and what their programs hold."""

import collections
import dataclasses
import functools
import itertools
import math

import jax
import optax

import cai_jax as cai
from cai_jax.compilation import program_bytes
from cai_jax.hardware import virtual_h100s
from cai_jax.hardware.costs import operations
from cai_jax.hardware.hlo import Module, parse_arrays
from cai_jax.hardware.traffic import received_bytes
from cai_jax.pipeline.scopes import as_branch
from tests.parity import mesh_of

ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4, weight_decay=0.1))
GIB = 2**30

_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


@dataclasses.dataclass(frozen=True)
class Transfer:
    """One array that a collective returns on each device."""

    kind: str
    dtype: str
    size: int
    in_loop: bool


def arrays_in(text):
    return list(parse_arrays(text))


class H100Program:
    def __init__(self, model_fn, batch, axes, loss_fn=None, optimizer=ADAMW, **strategy):
        mesh = mesh_of(virtual_h100s(math.prod(axes.values())), **axes)
        strategy = cai.Strategy(**strategy)
        self.state = cai.abstract_state(model_fn, optimizer, mesh, strategy)
        self.compiled = (
            cai.make_train_step(mesh, strategy, loss_fn).lower(self.state, batch).compile()
        )
        self.text = self.compiled.as_text()
        self.bytes = program_bytes(self.compiled)
        self.temporary_bytes = self.compiled.memory_analysis().temp_size_in_bytes
        self.parameter_count = sum(x.size for x in jax.tree.leaves(self.state.model))

    @functools.cached_property
    def module(self):
        return Module.parse(self.text)

    @functools.cached_property
    def transfers(self):
        def walk(computation, in_loop):
            for each in self.module.computations[computation]:
                if (kind := each.opcode.removesuffix("-start")) in _COLLECTIVES:
                    arrays = [array for array in each.results if array != ("u32", ())]
                    if kind != each.opcode:  # its type lists the operands first
                        arrays = arrays[len(arrays) // 2 :]
                    yield from (Transfer(kind, x.dtype, x.size, in_loop) for x in arrays)
                for callee in each.callees * (not each.opcode.endswith("-done")):
                    yield from walk(callee, in_loop or each.opcode == "while")

        return list(walk(self.module.entry, False))

    @property
    def sent(self):
        """Elements by the kind of collective, and by whether it is in a loop."""
        totals = collections.Counter()
        for transfer in self.transfers:
            totals[transfer.kind, transfer.in_loop] += transfer.size
        return totals

    @property
    def received(self):
        return received_bytes(self.module, self.state.mesh.size)

    def hidden_bytes(self, kind):
        """What those collectives take that have a product running between their start and end."""
        costs, total = operations(self.module), 0
        for body in self.module.computations.values():
            under_way, covered = set(), set()
            for each in (each for each in body if each.name in costs):
                if each.opcode.endswith("-done"):
                    under_way.discard(each.operands[0])
                elif costs[each.name].kind == "collective" and each.opcode.endswith("-start"):
                    under_way.add(each.name)
                elif costs[each.name].flops:
                    covered |= under_way
            total += received_bytes(self.module, self.state.mesh.size, covered)[kind]
        return total

    def elements(self, kind, **where):
        """How many elements the collectives of one kind return, each loop counted once."""
        wanted = {"kind": kind, **where}.items()
        return sum(t.size for t in self.transfers if wanted <= vars(t).items())

    def fusion_bytes(self, scope):
        """What the fusions of one named scope, outside loops, read and write."""
        return sum(
            array.bytes
            for each in self.module.computations[self.module.entry]
            if each.opcode == "fusion" and f"/{scope}/" in each.scope
            for array in (*each.results, *self.module.inputs(each))
        )

    @functools.cached_property
    def matmul_input_types(self):
        return [
            array.dtype
            for each in self.module.instructions.values()
            if each.opcode == "dot" or each.target.startswith("__cublas")
            for array in self.module.inputs(each)[:2]
        ]

    @property
    def matmul_flops_in_branches(self):
        """Of one run of each branch of a pipeline."""
        branches = [each for each in self.module.instructions.values() if as_branch(each)]
        return sum(
            operation.flops * operation.runs
            for side in itertools.chain(*(each.callees for each in branches))
            for operation in operations(self.module, side).values()
            if operation.kind == "matmul"
        )
