"""Steps compiled for H100s, and what their programs hold."""

import collections
import dataclasses
import functools
import math
import re

import jax
import optax

import cai_jax as cai
from cai_jax.compilation import program_bytes
from cai_jax.hardware import virtual_h100s
from tests.parity import mesh_of

ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4, weight_decay=0.1))
GIB = 2**30

_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-start)?\("
)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.M | re.S)


@dataclasses.dataclass(frozen=True)
class Transfer:
    """One array that a collective returns on each device."""

    kind: str
    dtype: str
    size: int
    in_loop: bool


def arrays_in(text):
    return [(t, tuple(map(int, filter(None, dims.split(","))))) for t, dims in _ARRAY.findall(text)]


def without_mosaic(attention):
    others = ("cross_entropy", "feed_forward", "norm", "quantize")
    return cai.Kernels(attention=attention, **dict.fromkeys(others, "xla"))


class H100Program:
    def __init__(self, model_fn, batch, axes, loss_fn=None, optimizer=ADAMW, **strategy):
        mesh = mesh_of(virtual_h100s(math.prod(axes.values())), **axes)
        # Mosaic kernels are slow to compile. A test that is about them passes `kernels`.
        attention = "xla" if strategy.get("precision") == "fp32" else "cudnn"
        strategy = cai.Strategy(**{"kernels": without_mosaic(attention)} | strategy)
        self.state = cai.abstract_state(model_fn, optimizer, mesh, strategy)
        self.compiled = (
            cai.make_train_step(mesh, strategy, loss_fn).lower(self.state, batch).compile()
        )
        self.text = self.compiled.as_text()
        self.bytes = program_bytes(self.compiled)
        self.temporary_bytes = self.compiled.memory_analysis().temp_size_in_bytes
        self.parameter_count = sum(x.size for x in jax.tree.leaves(self.state.model))

    @functools.cached_property
    def transfers(self):
        computations = dict(_COMPUTATION.findall(self.text))
        looped, found = set(), set(re.findall(r"body=%([\w.\-]+)", self.text))
        while found:
            looped |= found
            called = re.findall(r"%([\w.\-]+)", " ".join(computations[name] for name in found))
            found = (set(called) & computations.keys()) - looped
        transfers = []
        for name, body in computations.items():
            for shapes, kind, is_start in _COLLECTIVE.findall(body):
                arrays = [array for array in arrays_in(shapes) if array != ("u32", ())]
                if is_start:  # its type lists the operands first
                    arrays = arrays[len(arrays) // 2 :]
                transfers += [Transfer(kind, t, math.prod(s), name in looped) for t, s in arrays]
        return transfers

    @property
    def sent(self):
        """Elements by the kind of collective, and by whether it is in a loop."""
        totals = collections.Counter()
        for transfer in self.transfers:
            totals[transfer.kind, transfer.in_loop] += transfer.size
        return totals

    def elements(self, kind, **where):
        """How many elements the collectives of one kind return, each loop counted once."""
        wanted = {"kind": kind, **where}.items()
        return sum(t.size for t in self.transfers if wanted <= vars(t).items())

    def fusion_bytes(self, scope):
        """What the fusions of one named scope, outside loops, read and write."""
        sizes, total = {}, 0
        pattern = r"%(\S+) = (.*?) ([\w-]+)\((.*?)\)(.*)"
        for name, shapes, kind, operands, rest in re.findall(
            pattern, self.text.partition("ENTRY")[2]
        ):
            sizes[name] = sum(
                math.prod(s) * int(re.search(r"\d+|$", t)[0] or 8) // 8
                for t, s in arrays_in(shapes)
            )
            if kind == "fusion" and f"/{scope}/" in rest:
                total += sizes[name] + sum(
                    sizes[operand] for operand in re.findall(r"%([\w.\-]+)", operands)
                )
        return total

    @functools.cached_property
    def matmul_input_types(self):
        types = dict(re.findall(r"%([\w.\-]+) = (\w+)\[", self.text))
        calls = re.findall(r"custom-call\(%([\w.\-]+), %([\w.\-]+).*__cublas", self.text)
        dots = re.findall(r" dot\(%([\w.\-]+), %([\w.\-]+)", self.text)
        return [types[name] for operands in calls + dots for name in operands]
