"""What each operation of a compiled program computes and moves, and the least time that takes."""

import collections
import dataclasses
import math
import re
from typing import Literal

from cai_jax.hardware import Rates
from cai_jax.hardware.hlo import Array, Instruction, Module

Kind = Literal["matmul", "attention", "elementwise", "collective", "copy"]

_COLLECTIVE = re.compile(r"all-|ragged-all-|reduce-scatter|collective-|send|recv")
_FREE = frozenset(
    ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier",
     "add-dependency", "partition-id", "replica-id")
)  # fmt: skip
_MOVES = frozenset(
    ("copy", "copy-start", "copy-done", "transpose", "reshape", "concatenate", "pad", "slice",
     "dynamic-slice", "dynamic-update-slice", "broadcast", "fusion", "async-start", "async-done")
)  # fmt: skip
_READS_A_PART = frozenset(("slice", "dynamic-slice", "gather"))
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": -1}  # these write in place
_ATTENTION_SCOPE = re.compile(r"\battention\b")
_FLASH_KERNEL = re.compile(r"flash_attention_(forward|backward)")
_MATMUL_KERNEL = re.compile(r"/matmul_\w+?(_forward)?/")
_RARELY_RUNS = re.compile(r"/redo_\w+/|\blater_rounds\b")


@dataclasses.dataclass(frozen=True)
class Operation:
    """One kernel, library call or collective. FLOPs and bytes are those of one of its runs.

    Attributes:
        flops: Of products only: the rest is bound by memory.
        bits: The width of the products' inputs.
    """

    name: str
    kind: Kind
    scope: str
    runs: float
    flops: float
    bits: int
    bytes: int

    def floor(self, rates: Rates) -> float:
        """Seconds for all runs. A collective has none, since it can hide behind the others."""
        if self.kind == "collective":
            return 0.0
        computing = self.flops / rates.flops_of(self.bits)
        return self.runs * max(computing, self.bytes / rates.memory_bytes_per_second)


def operations(module: Module, computation: str = "") -> dict[str, Operation]:
    """Of the whole program or one computation, by the names that a trace gives them."""
    runs: dict[str, float] = collections.defaultdict(float)
    for instruction, count in module.executed(computation):
        if instruction.opcode not in _FREE:
            runs[instruction.name] += 0 if _RARELY_RUNS.search(instruction.scope) else count
    return {name: _operation(module, module.instructions[name], runs[name]) for name in runs}


def _operation(module: Module, instruction: Instruction, runs: float) -> Operation:
    if instruction.opcode.endswith("-done"):  # its start does the work
        start = _operation(module, module.instructions[instruction.operands[0]], runs)
        return dataclasses.replace(start, name=instruction.name, flops=0, bytes=0)
    parts = list(module.inside(instruction))
    scopes = collections.Counter(part.scope for part in parts if "/" in part.scope)
    scope = (
        instruction.scope
        if instruction.scope in scopes
        else max(scopes, key=scopes.__getitem__, default="")
    )
    products = [(part, flops) for part in parts if (flops := _flops(module, part))]
    widths = [array.bits for part, _ in products for array in module.inputs(part)[:2]]
    return Operation(
        name=instruction.name,
        kind=_kind(parts, scope, bool(products)),
        scope=scope,
        runs=runs,
        flops=sum(flops for _, flops in products),
        bits=max(widths, default=16),
        bytes=_bytes(module, instruction),
    )


def _kind(parts: list[Instruction], scope: str, has_product: bool) -> Kind:
    if any(_COLLECTIVE.match(part.opcode) for part in parts):
        return "collective"
    if all(part.opcode in _MOVES or part.opcode in _FREE for part in parts):
        return "copy"
    if _ATTENTION_SCOPE.search(scope) or "fmha" in parts[0].target:
        return "attention"
    return "matmul" if has_product else "elementwise"


def _flops(module: Module, instruction: Instruction) -> float:
    target = instruction.target
    if instruction.opcode == "dot" or target.startswith("__cublas"):
        axes = instruction.find(r'lhs_contracting_dim\w*"?[=:]\s*[{\[]([^}\]]*)')
        left = module.inputs(instruction)[0].shape
        depth = math.prod(left[int(axis)] for axis in re.findall(r"\d+", axes))
        return 2 * instruction.results[0].size * depth
    if instruction.opcode == "convolution" or target.startswith("__cudnn$conv"):
        return _convolution_flops(instruction, *module.inputs(instruction)[:2])
    if "fmha" in target:
        queries, keys = module.inputs(instruction)[:2]
        is_causal = "CAUSAL" in instruction.find(r'"mask_type":\s*"(\w+)"')
        return _flash_flops(queries, keys, "Backward" in target, is_causal)
    if target.startswith("mosaic_gpu") and (kernel := _FLASH_KERNEL.search(instruction.scope)):
        queries, keys = module.inputs(instruction)[:2]
        # Its mask is data, which the program does not show. Causal gives the lower floor.
        return _flash_flops(queries, keys, kernel[1] == "backward", is_causal=True)
    if target.startswith("mosaic_gpu") and (kernel := _MATMUL_KERNEL.search(instruction.scope)):
        x, *others = module.inputs(instruction)
        weights = 2 if kernel[1] and others[1:] and others[1].shape == others[0].shape else 1
        return 2 * instruction.results[0].size * x.shape[-1] * weights
    return 0


def _convolution_flops(instruction: Instruction, first: Array, second: Array) -> float:
    """cuDNN's backward calls keep the labels of the forward convolution."""
    result = instruction.results[0]
    if "BackwardInput" in instruction.target:
        kernel, output = second, first
    elif "BackwardFilter" in instruction.target:
        kernel, output = result, second
    else:
        kernel, output = second, result
    features = kernel.shape[instruction.find(r"dim_labels=\w+_(\w+)->").index("o")]
    return 2 * output.size * kernel.size / features


def _flash_flops(queries: Array, keys: Array, is_backward: bool, is_causal: bool) -> float:
    """Two products forward. Five backward, where the scores are computed again."""
    one_product = 2 * queries.size * keys.shape[1]
    return one_product * (5 if is_backward else 2) / (2 if is_causal else 1)


def _bytes(module: Module, instruction: Instruction) -> int:
    if instruction.opcode != "fusion":
        read = sum(_read(module, name, [instruction]) for name in set(instruction.operands))
        return read + _written(module, instruction)
    body = module.computations[instruction.callees[0]]
    read = sum(_read(module, part.name, body) for part in body if part.opcode == "parameter")
    return read + sum(_written(module, part) for part in body if part.is_root)


def _read(module: Module, name: str, body: list[Instruction]) -> int:
    """How much of a value the instructions of `body` need."""
    whole = sum(array.bytes for array in module.instructions[name].results)

    def needed_by(user: Instruction) -> int:
        if user.opcode == "bitcast" and not user.is_root:
            return _read(module, user.name, body)
        if user.operands[0] == name and user.opcode in _READS_A_PART:
            return user.results[0].bytes
        return 0 if user.operands[0] == name and user.opcode in _UPDATE_OPERAND else whole

    return min(whole, sum(needed_by(user) for user in body if name in user.operands))


def _written(module: Module, instruction: Instruction) -> int:
    sources = [module.instructions[name] for name in instruction.operands]
    if instruction.opcode in ("tuple", "bitcast"):
        return sum(_written(module, source) for source in sources)
    results = instruction.results
    if instruction.opcode in _UPDATE_OPERAND:
        results = sources[_UPDATE_OPERAND[instruction.opcode]].results
    elif instruction.target.startswith(("__cublas", "__cudnn")) and len(results) > 1:
        results = results[:-1]  # the library's workspace
    elif instruction.opcode.endswith("-start"):
        results = results[len(sources) :]  # its type repeats the operands
    return sum(array.bytes for array in results)
