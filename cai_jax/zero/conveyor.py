"""Runs a function weight by weight, while the next weights arrive and the last ones leave.

Copies between small programs reach the link's full rate in both directions at once. Copies inside
one large program do not, and nothing bounds their memory there.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import NamedSharding, P
from jax.extend import core
from jax.sharding import Mesh
from jaxtyping import PyTree

from cai_jax.dataflow import Slice, Values, constants, like, shape_of
from cai_jax.inlining import inlined, is_any_call
from cai_jax.zero.leafwise import Job, cut_by_weight
from cai_jax.zero.placement import Placement

# In units of the largest job's arrays: those arriving, being updated and leaving, and the halves of
# a master weight beside the whole.
IN_FLIGHT = 3.5
_MOST_QUEUED = 4  # jobs; simulated devices deadlock when many collectives are queued


class Slot:
    """One argument or result: where it rests, and the index of the weight that it belongs to."""

    def __init__(self, placement: Placement, owner: int | None = None) -> None:
        self.placement, self.owner = placement, owner


class _Leaving(NamedTuple):
    size: int
    waits: dict[int, Callable[[], Any]]  # for each result, by its index
    outputs: list[jax.Array]


class Conveyor:
    """`function` of arrays in their stored shapes, wherever they rest."""

    def __init__(
        self,
        function: Callable[..., Any],
        mesh: Mesh,
        arguments: tuple[PyTree[Slot], ...],
        result_slots: Callable[[Any], PyTree[Slot]],
        donates: bool,
    ) -> None:
        """`result_slots` gives the slots from the results' shapes."""
        self._structure: Any
        slots, self._structure = jax.tree.flatten(arguments)
        shapes = like(arguments, (slot.placement.on_device.stored for slot in slots))
        program, returned = jax.make_jaxpr(function, return_shape=True)(*shapes)
        self._program, self._returned = inlined(program, is_any_call), returned
        self._mesh, self._whole, self._donates = mesh, NamedSharding(mesh, P()), donates
        self._inputs = dict(zip(self._program.invars, slots, strict=True))
        self._results: list[Slot] = jax.tree.leaves(result_slots(returned))
        self._parked = {v for v, slot in self._inputs.items() if slot.placement.tier != "device"}
        owners = [[slot.owner for slot in each] for each in (slots, self._results)]
        self._jobs = cut_by_weight(self._program, owners[0], owners[1], self._parked)
        # Equal blocks give equal jobs, which are compiled once.
        jit = functools.cache(_jit)
        self._functions = [jit(job.program, *self._options(job)) for job in self._jobs]
        self._window = max(max(self._arriving(job), self._leaving(job)) for job in self._jobs)

    def __call__(self, *arguments: Any) -> Any:
        values = constants(self._program)
        values |= zip(self._program.invars, self._structure.flatten_up_to(arguments), strict=True)
        results: dict[int, Any] = {}
        leaving: collections.deque[_Leaving] = collections.deque()

        def wait_for_oldest() -> None:
            oldest = leaving.popleft()
            jax.block_until_ready(oldest.outputs)
            results.update((index, wait()) for index, wait in oldest.waits.items())

        jobs = zip(self._jobs, self._functions, self._prefetched(values), strict=True)
        for job, function, fetched in jobs:
            inputs = job.program.inputs
            outputs = function(*(fetched.pop(v)() if v in fetched else values[v] for v in inputs))
            if not job.results:
                values |= zip(job.program.outputs, outputs, strict=True)
            for var in filter(functools.partial(self._is_last_use, job), inputs):
                values[var].delete()
            waits = {
                index: self._results[index].placement.start_parking(output)
                for index, output in zip(job.results, outputs, strict=False)
            }
            leaving.append(_Leaving(self._leaving(job), waits, [] if waits else outputs))
            del outputs  # their memory is free as soon as they have left
            while len(leaving) > _MOST_QUEUED or sum(each.size for each in leaving) > self._window:
                wait_for_oldest()
        while leaving:
            wait_for_oldest()
        return like(self._returned, (results[index] for index in range(len(self._results))))

    def peak_bytes(self) -> int:
        """On each device, beyond the arrays that rest there."""
        temporaries: dict[Any, int] = {}
        with jax.set_mesh(self._mesh):
            for job, function in zip(self._jobs, self._functions, strict=True):
                if function not in temporaries:
                    compiled = function.lower(*map(self._shape, job.program.inputs)).compile()
                    temporaries[function] = compiled.memory_analysis().temp_size_in_bytes
        return int(self._window * IN_FLIGHT) + max(temporaries.values())

    def _prefetched(self, values: Values) -> Iterator[dict[core.Var, Callable[[], jax.Array]]]:
        """For each job, what waits for its parked inputs. Later jobs' are on their way by then."""
        queue: collections.deque[tuple[int, Any]] = collections.deque()
        for job in self._jobs:
            size = self._arriving(job)
            while queue and sum(each for each, _ in list(queue)[1:]) + size > self._window:
                yield queue.popleft()[1]
            parked = (var for var in job.program.inputs if var in self._parked)
            waits = {v: self._inputs[v].placement.start_fetching(values[v]) for v in parked}
            queue.append((size, waits))
        while queue:
            yield queue.popleft()[1]

    def _is_last_use(self, job: Job, var: core.Var) -> bool:
        owners = {self._results[index].owner for index in job.results} - {None}
        return self._donates and var in self._inputs and self._inputs[var].owner in owners

    def _options(self, job: Job) -> tuple[tuple[Any, ...], tuple[Any, ...], tuple[int, ...]]:
        """The shardings of a job's inputs and outputs, and the inputs that outputs overwrite."""
        outputs = [self._results[index].placement.on_device.stored for index in job.results]
        shardings = [each.sharding for each in outputs] or [self._whole] * len(job.program.outputs)
        inputs, donated = list(map(self._shape, job.program.inputs)), []
        for index, (var, shape) in enumerate(zip(job.program.inputs, inputs, strict=True)):
            if shape in outputs and (var in self._parked or self._is_last_use(job, var)):
                outputs.remove(shape)
                donated.append(index)
        return tuple(each.sharding for each in inputs), tuple(shardings), tuple(donated)

    def _shape(self, var: core.Var) -> jax.ShapeDtypeStruct:
        if var in self._inputs:
            return self._inputs[var].placement.on_device.stored
        return shape_of(var).update(sharding=self._whole)

    def _arriving(self, job: Job) -> int:
        return sum(self._inputs[v].placement.bytes for v in job.program.inputs if v in self._parked)

    def _leaving(self, job: Job) -> int:
        placements = (self._results[index].placement for index in job.results)
        return sum(placement.bytes for placement in placements if placement.tier != "device")


def _jit(program: Slice, inputs: Sequence[Any], outputs: Sequence[Any], donated: Any) -> Any:
    def update_weight(*arguments: jax.Array) -> list[jax.Array]:
        return program(*arguments)

    return jax.jit(
        update_weight, in_shardings=tuple(inputs), out_shardings=[*outputs], donate_argnums=donated
    )
