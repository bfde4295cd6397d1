"""The speed and memory of a language model's training step, on random weights and tokens."""

import dataclasses
import statistics
import time
from typing import Any

from cai_jax import hardware
from cai_jax.compilation import program_bytes
from cai_jax.hardware.hlo import Module
from cai_jax.hardware.traffic import received_bytes
from cai_jax.training import recipe
from cai_jax.training.options import BenchmarkOptions
from cai_jax.training.throughput import Throughput, Work
from cai_jax.training.timing import time_steps
from cai_jax.training.workload import Workload


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """Rates are for all devices together and bytes for one. None where a figure does not apply."""

    figures: str  # "measured", or "compiled" if nothing ran
    model: str
    parameters: int
    layout: str
    mesh: dict[str, int]
    strategy: dict[str, Any]  # with what "auto" chose
    tuning: str | None  # what became of a saved one
    rows: int
    length: int
    compile_seconds: float
    compiled_bytes: int
    received_bytes: int  # from other devices, in one step
    memory_limit_bytes: int | None
    peak_bytes: int | None = None
    step_seconds: float | None = None
    tokens_per_second: float | None = None
    mfu: float | None = None
    skipped_steps: int | None = None

    def __str__(self) -> str:
        def gib(size: int | None) -> str | None:
            return f"{size / 2**30:.2f} GiB a device" if size else None

        lines = {
            "Model": f"{self.model}, {self.parameters:,} parameters",
            "Devices": self.layout,
            "Batch": f"{self.rows} x {self.length} tokens",
            "Figures": "measured" if self.step_seconds else "compiled, not run",
            "Step": self.step_seconds and f"{self.step_seconds * 1000:,.1f} ms (median)",
            "Tokens/s": self.tokens_per_second and f"{self.tokens_per_second:,.0f}",
            "MFU": self.mfu and f"{self.mfu:.1%}",
            "Peak memory": gib(self.peak_bytes),
            "Compiled memory": gib(self.compiled_bytes),
            "Memory limit": gib(self.memory_limit_bytes),
            "Traffic": self.received_bytes and f"{self.received_bytes / 1e9:.2f} GB to a device",
            "Compile time": f"{self.compile_seconds:.1f} s",
        }
        if self.tuning:
            lines["Tuning"] = self.tuning
        if self.skipped_steps:
            lines["Skipped steps"] = f"{self.skipped_steps}, as non-finite"
        return "\n".join(f"{name:<17}{value or 'n/a'}" for name, value in lines.items())


def benchmark(options: BenchmarkOptions) -> Result:
    workload = Workload.of(options)
    job, config = workload.job, workload.config
    strategy, tuning = workload.strategy_to_run()
    state = job.abstract_state(strategy) if options.virtual else job.state(strategy)
    train_step = job.step(strategy)
    began = time.perf_counter()
    compiled = train_step.lower(state, job.batch).compile()
    compile_seconds = time.perf_counter() - began
    strategy = train_step.resolved_strategy(state, job.batch)
    devices, (rows, length) = list(job.mesh.devices.flat), job.batch["input_ids"].shape
    result = Result(
        figures="compiled",
        model=options.config,
        parameters=config.parameter_count,
        layout=recipe.describe_layout(job.mesh, strategy),
        mesh=dict(job.mesh.shape),
        strategy=strategy.to_dict(),
        tuning=tuning,
        rows=rows,
        length=length,
        compile_seconds=compile_seconds,
        compiled_bytes=program_bytes(compiled),
        received_bytes=round(
            received_bytes(Module.parse(compiled.as_text()), job.mesh.size).total()
        ),
        memory_limit_bytes=hardware.memory_limit(devices[0]),
    )
    if options.virtual:
        return result

    timing = time_steps(train_step, state, job.batch, options.steps)
    seconds = statistics.median(timing.seconds)
    rates = Throughput(job.mesh, config.flops_per_token(length)).rates(Work.of(job.batch), seconds)
    peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in devices]
    return dataclasses.replace(
        result,
        figures="measured",
        peak_bytes=max(peaks) or None,
        step_seconds=seconds,
        tokens_per_second=rates["tokens_per_second"],
        mfu=rates.get("mfu"),
        skipped_steps=timing.skipped,
    )
