"""Runs a schedule on one stage: a loop over its ticks, whose body is compiled once."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Int

from cai_jax.pipeline import timetable
from cai_jax.pipeline.registers import Contents
from cai_jax.pipeline.schedule import BACKWARD, FORWARD, WEIGHTS
from cai_jax.pipeline.scopes import LOCKSTEP_SCOPE, PASS_SCOPES
from cai_jax.pipeline.worker import Feed, Memory, Setup, Worker
from cai_jax.sharding.mesh import PIPELINE

type Jobs = Int[Array, "stages 2"]  # each stage's part and microbatch


class _Link:
    """Carries registers from each part to its neighbour, where they wait in an inbox."""

    def __init__(self, setup: Setup, kind: str, numbers: Collection[int]) -> None:
        schedule, self._registers = setup.schedule, setup.registers
        self._stages, self._parts = schedule.stages, schedule.stages * schedule.chunks
        self._numbers, self._step = numbers, 1 if kind == FORWARD else -1
        receivers = [part for part in range(self._parts) if 0 <= part - self._step < self._parts]
        self._slots = timetable.slots(schedule, receivers, kind, kind, sender=-self._step)

    def message(self, contents: Contents) -> Contents:
        return {n: contents[n] for n in self._numbers if self._registers.crossings[n]}

    def zeros(self, *leading: int) -> Contents:
        shapes = {number: self._registers.shapes[number] for number in self._numbers}
        return {n: jnp.zeros((*leading, *each.shape), each.dtype) for n, each in shapes.items()}

    def empty_inbox(self) -> Contents:
        return self.message(self.zeros(self._slots.size + 1))  # idle ticks write to the last

    def send(self, message: Contents) -> Contents:
        def pairs(number: int) -> list[tuple[int, ...]]:
            senders = sorted({part % self._stages for part in self._registers.crossings[number]})
            return [(stage, (stage + 1) % self._stages)[:: self._step] for stage in senders]

        # On a stream of their own, transfers can overlap passes that hold other collectives.
        with set_xla_metadata(_xla_gpu_collective_stream="p2p"):
            return {n: jax.lax.ppermute(x, PIPELINE, pairs(n)) for n, x in message.items()}

    def deliver(self, inbox: Contents, message: Contents, jobs: Jobs, stage: Any) -> Contents:
        sender, microbatch = jobs[(stage - self._step) % self._stages]
        part = sender + self._step
        is_sent = (sender != timetable.IDLE) & (part >= 0) & (part < self._parts)
        slot = jnp.where(is_sent, jnp.asarray(self._slots.table)[part, microbatch], -1)
        return {
            n: jax.lax.dynamic_update_index_in_dim(inbox[n], message[n], slot, 0) for n in inbox
        }

    def receive(self, inbox: Contents, jobs: Jobs, stage: Any) -> Contents:
        """All registers as this stage's job starts with them."""
        part, microbatch = jobs[stage]
        slot = jnp.asarray(self._slots.table)[part, microbatch]
        has_sender = (part - self._step >= 0) & (part - self._step < self._parts)
        contents = self.zeros()
        for number, slots in inbox.items():
            message = jax.lax.dynamic_index_in_dim(slots, slot, keepdims=False)
            contents[number] = jnp.where(has_sender, message, contents[number])
        return contents


def execute(
    setup: Setup,
    workers: Sequence[Worker],
    memories: list[Memory],
    feed: Feed,
    stage: Int[Array, ""],
) -> list[Memory]:
    """Without weights to train, it runs the forward passes alone."""
    schedule, registers = setup.schedule, setup.registers
    kinds = schedule.kinds if any(worker.trained for worker in workers) else (FORWARD,)
    ticks = 1 + max(tick for (kind, *_), tick in schedule.ticks.items() if kind in kinds)
    tables = {kind: timetable.work(schedule, kind)[:ticks] for kind in kinds}
    if BACKWARD in kinds:
        idle = np.full_like(tables[BACKWARD][:1], timetable.IDLE)
        tables["earlier"] = np.concatenate([idle, tables[BACKWARD][:-1]])
    down = _Link(setup, FORWARD, range(len(registers.shapes)))
    up = _Link(setup, BACKWARD, registers.differentiated)

    def run_pass(kind: str, jobs: Jobs, memories: list[Memory], *carry: Any) -> tuple[Any, ...]:
        memories, order = list(memories), range(len(workers))
        with jax.named_scope(PASS_SCOPES[kind]):
            for index in order if kind == FORWARD else reversed(order):
                worker = workers[index]
                run: Any = {
                    FORWARD: functools.partial(worker.forward, feed),
                    BACKWARD: worker.backward,
                    WEIGHTS: worker.weights,
                }[kind]
                memories[index], *rest = worker.run_if_due(
                    run, jobs, stage, memories[index], *carry
                )
                carry = tuple(rest)
        return memories, *carry

    def tick(carry: Any, jobs: dict[str, Any]) -> tuple[Any, None]:
        # Each transfer has a pass to hide behind: the last tick's gradients travel during this
        # one's forward pass, and its activations during the backward pass.
        memories, inbox, gradient_inbox, gradients = carry
        gradients = up.send(gradients)
        [forward] = jobs[FORWARD]
        memories, contents = run_pass(
            FORWARD, forward, memories, down.receive(inbox, forward, stage)
        )
        # Or the compiler fuses the gradients' delivery with work that the forward pass waits for.
        message, gradients = jax.lax.optimization_barrier((down.message(contents), gradients))
        activations = down.send(message)
        if BACKWARD in kinds:
            [backward], [earlier] = jobs[BACKWARD], jobs["earlier"]
            gradient_inbox = up.deliver(gradient_inbox, gradients, earlier, stage)
            cotangents = up.receive(gradient_inbox, backward, stage)
            memories, cotangents = run_pass(BACKWARD, backward, memories, cotangents)
            gradients = up.message(cotangents)
        if WEIGHTS in kinds:
            turns = (jobs[WEIGHTS][..., 0] != timetable.IDLE).any(1).sum()  # of the busiest stage
            with jax.named_scope(LOCKSTEP_SCOPE):
                memories = jax.lax.fori_loop(
                    0, turns, lambda i, old: run_pass(WEIGHTS, jobs[WEIGHTS][i], old)[0], memories
                )
        inbox = down.deliver(inbox, activations, forward, stage)
        return (memories, inbox, gradient_inbox, gradients), None

    start = memories, down.empty_inbox(), up.empty_inbox(), up.message(up.zeros())
    with jax.named_scope(LOCKSTEP_SCOPE):
        return jax.lax.scan(tick, start, tables)[0][0]
