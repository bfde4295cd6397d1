"""Which dimensions of each parameter the tensor and expert axes split, by rule or by name."""

import math
import re
from collections.abc import Mapping
from typing import Any

from flax import nnx
from flax.core import spmd
from jax.sharding import Mesh

from cai_jax.errors import UsageError
from cai_jax.sharding.mesh import AXES, DEPTH, EXPERT, ROW, TENSOR, splitting
from cai_jax.strategy import Strategy

type Splits = tuple[tuple[str, int], ...]  # mesh axes, each with the dimension that it splits

SPLIT_NAMES = (TENSOR, "model", "vocab", "heads", "kv_heads", "mlp", "hidden", "joined_kv")
WHOLE_NAMES = ("embed", "head_dim", "kv", "length", "layers", "fsdp", "batch", *AXES[:-1])


def declared_dims(
    variables: Mapping[str, nnx.Variable], strategy: Strategy, tensor_size: int
) -> dict[str, int | None]:
    """The split dimension, or None for a whole leaf, of each path with a rule or an annotation."""
    rules = dict(strategy.sharding_rules)
    for pattern in rules:
        if not any(re.search(pattern, path) for path in variables):
            examples = ", ".join(list(variables)[:3])
            raise UsageError(f"The sharding rule {pattern!r} matches no path, such as {examples}.")
    if tensor_size == 1:
        return dict.fromkeys(variables)
    dims = {}
    for path, variable in variables.items():
        rule = next((spec for pattern, spec in rules.items() if re.search(pattern, path)), None)
        spec = _annotated_spec(path, variable) if rule is None else rule
        if spec is None:
            continue
        if len(spec) > variable.ndim:
            raise UsageError(
                f"{path} has shape {variable.shape}, too few dimensions for its partition spec "
                f"{spec}; narrow the sharding rule's pattern or fix the annotation."
            )
        dims[path] = spec.index(TENSOR) if TENSOR in spec else None
    return dims


def expert_dims(variables: Mapping[str, nnx.Variable], mesh: Mesh) -> dict[str, int]:
    """The dimension that lists the experts, of each path that is annotated with one."""
    if mesh.shape[EXPERT] == 1:
        return {}
    specs = {path: _annotated_spec(path, variable) or () for path, variable in variables.items()}
    return {path: spec.index(EXPERT) for path, spec in specs.items() if EXPERT in spec}


def model_splits(
    shape: tuple[int, ...], tensor_dim: int | None, expert_dim: int | None, mesh: Mesh, mode: str
) -> tuple[Splits, Splits]:
    """How a weight is split while a layer uses it, and how a grid splits it further until then."""
    dims = {EXPERT: expert_dim, TENSOR: tensor_dim}
    in_use = {axis: dim for axis, dim in dims.items() if dim is not None}
    if not splitting(mesh, [ROW]) or math.prod(shape) <= 1:
        return tuple(in_use.items()), ()
    free = [dim for dim in range(len(shape)) if dim not in in_use.values()]
    width = max(free or range(len(shape)), key=shape.__getitem__)  # the one that faces the stream
    if mode == "3d" and free and in_use.keys() == {TENSOR}:
        in_use[ROW] = width
    grid = (TENSOR, ROW, DEPTH) if mode == "3d" else (TENSOR, ROW)
    return tuple(in_use.items()), tuple((axis, width) for axis in grid if axis not in in_use)


def _annotated_spec(path: str, variable: nnx.Variable) -> tuple[str | None, ...] | None:
    metadata = variable.get_metadata()
    names = metadata.get("logical_axes") or metadata.get("out_sharding")
    if names is None:
        return None
    aliases = dict(spmd.get_logical_axis_rules()) | dict(metadata.get("sharding_rules") or ())

    def mesh_axis(name: Any) -> str | None:
        name = aliases.get(name, name)
        parts = name if isinstance(name, tuple) else (name,)
        for part in parts:
            if part is not None and part not in SPLIT_NAMES + WHOLE_NAMES:
                raise UsageError(
                    f"{path} has the unknown logical axis {part!r}. Map it with "
                    "nnx.logical_axis_rules, add a sharding rule, or rename it: "
                    f"{', '.join(SPLIT_NAMES)} are split, and {', '.join(WHOLE_NAMES[:3])} are not."
                )
        return TENSOR if set(parts) & set(SPLIT_NAMES) else EXPERT if EXPERT in parts else None

    return tuple(map(mesh_axis, getattr(names, "spec", names)))
