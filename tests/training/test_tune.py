import functools
import math

import jax
import jax.numpy as jnp
import optax
import pytest

import cai_jax as cai
from cai_jax import hardware
from cai_jax.compilation import GPU_OPTIONS
from cai_jax.hardware import costs
from cai_jax.hardware.hlo import Module
from cai_jax.training.job import Job
from cai_jax.training.profiling import trace
from cai_jax.training.tuning import answers, candidates, latencies
from cai_jax.training.tuning.bench import Bench
from cai_jax.training.tuning.search import Search, is_faster
from tests.toy_models import Mlp, squared_error, vector_batches
from tests.training.benches import ScriptedBench


def cpu_mesh():
    return cai.make_mesh(devices=jax.devices()[:1])


def h100_mesh(count):
    return cai.make_mesh(devices=hardware.virtual_h100s(count))


def mlp_job(loss_fn=squared_error):
    return Job(Mlp, optax.sgd(0.1), vector_batches(1)[0], cpu_mesh(), loss_fn)


def search(bench, mesh, budget=math.inf):
    return Search(bench, cai.Strategy(), report=lambda _: None).run(mesh, budget)


def test_winners_add_up_and_failing_or_wrong_candidates_do_not_win():
    def seconds(strategy):
        if strategy.kernels.loss_chunk == 2048:
            raise RuntimeError("RESOURCE_EXHAUSTED\nand pages more")
        gain = {"auto": 0, "selective": 2, "full": 5}[strategy.remat]
        return 10 - gain - (strategy.kernels.loss_chunk == 8192)

    tuning = search(ScriptedBench(seconds), cpu_mesh())
    assert [each.outcome for each in tuning.trials] == ["baseline", "won", "failed", "won", "wrong"]
    assert tuning.trials[2].reason == "RESOURCE_EXHAUSTED"
    assert tuning.strategy == cai.Strategy(remat="selective", kernels=cai.Kernels(loss_chunk=8192))
    assert (tuning.baseline_seconds, tuning.step_seconds) == (10, 7)


def test_without_a_budget_only_the_baseline_runs():
    tuning = search(ScriptedBench(lambda _: 1), cpu_mesh(), budget=-1)
    assert {each.outcome for each in tuning.trials[1:]} == {"no time"}


@pytest.mark.parametrize(
    ("seconds", "wins"), [([9, 9, 9, 9, 30], True), ([9.95] * 5, False), ([7, 8, 9, 11, 12], False)]
)
def test_a_gain_has_to_exceed_the_noise(seconds, wins):
    assert is_faster(seconds, than=[10] * 5) == wins


def test_a_wrong_gradient_is_told_from_rounding():
    def half_gradient(model, batch):
        errors = squared_error(model, batch)
        return (errors + jax.lax.stop_gradient(errors)) / 2

    exact = answers.answer_of(mlp_job(), cai.Strategy(precision="fp32"))
    overflowing = cai.Strategy(precision="fp16", loss_scale=cai.LossScale(initial=2.0**24))
    assert answers.disagreement(answers.answer_of(mlp_job(), overflowing), exact, "fp16") is None
    halved = answers.answer_of(mlp_job(half_gradient), cai.Strategy(precision="fp32"))
    assert "gradient of down.bias is off" in answers.disagreement(halved, exact, "bf16")


def test_a_program_that_does_not_fit_is_not_run(monkeypatch):
    monkeypatch.setattr(hardware, "memory_limit", lambda _: 1)
    with pytest.raises(cai.UsageError, match="GiB a device"):
        Bench(mlp_job(), steps=4).measure(cai.Strategy())


def test_settings_that_do_not_apply_to_a_users_model_are_passed_over():
    job = mlp_job()
    tuning = cai.training.tune(Mlp, job.optimizer, job.batch, job.mesh, cai.Strategy(), job.loss_fn)
    assert [each.outcome for each in tuning.trials[1:]] == ["no effect"] * 2 + ["failed"] * 2
    assert tuning.strategy == cai.Strategy()


@pytest.mark.h100
def test_the_users_settings_are_left_alone(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false")
    kernels = cai.Kernels(attention="cudnn", norm="xla", loss_chunk=64)
    options = {"xla_gpu_dot_merger_threshold_mb": 1}
    given = cai.Strategy(remat="none", kernels=kernels, xla_options=options)
    tried = " ".join(map(candidates.describe, candidates.candidates(given, h100_mesh(1))))
    assert "feed_forward=xla" in tried and "double_buffering" in tried
    fixed = ("attention", "norm", "loss_chunk", "remat", "dot_merger", "triton_gemm")
    assert not [name for name in fixed if name in tried]


@pytest.mark.h100
def test_several_gpus_get_the_latencies_of_the_winner():
    def seconds(strategy):
        return 9 - (strategy.kernels.norm == "xla") - (latencies.OPTION in str(strategy))

    tuning = search(bench := ScriptedBench(seconds), h100_mesh(2))
    assert bench.profiled == [cai.Strategy(kernels=cai.Kernels(norm="xla"))]
    assert tuning.strategy.xla_options == ((latencies.OPTION, "latencies.pbtxt"),)


def compiled_for_h100s(options):
    """Large weights, both sharded and whole; small ones that share an input; and a loop."""

    def loss(weights, x):
        *large, first, second = weights
        x = functools.reduce(jnp.matmul, large, x)[:, :128]
        x, _ = jax.lax.scan(lambda x, _: (x + x, None), (x @ first) * (x @ second), None, 4)
        return x.sum()

    def matrix(rows, columns, *spec):
        sharding = jax.NamedSharding(h100_mesh(2), jax.P(*spec))
        return jax.ShapeDtypeStruct((rows, columns), jnp.bfloat16, sharding=sharding)

    weights = [matrix(4096, 4096, "data"), matrix(4096, 4096), matrix(128, 128)]
    weights = [each for each in weights for _ in range(2)]
    shardings = [each.sharding for each in weights]
    step = jax.jit(jax.grad(loss), out_shardings=shardings, compiler_options=GPU_OPTIONS | options)
    return Module.parse(step.lower(weights, matrix(16384, 4096, "data")).compile().as_text())


@pytest.fixture(scope="module")
def baseline():
    return compiled_for_h100s({})


@pytest.mark.h100
@pytest.mark.parametrize("options", candidates.GPU_OPTIONS + candidates.COLLECTIVE_OPTIONS, ids=str)
def test_each_xla_option_changes_the_program(baseline, options):
    assert compiled_for_h100s(options) != baseline


@pytest.mark.h100
def test_xla_finds_every_operation_in_the_latencies(baseline, capfd):
    operations = costs.operations(baseline).values()
    events = [
        trace.Event(each.name, "", 0, 0.1 if each.kind == "collective" else 1e-6)
        for each in operations
    ]
    path = latencies.write_latencies(trace.Trace(baseline, {"GPU": events}), steps=1)
    guided = compiled_for_h100s({latencies.OPTION: str(path)} | trace.WITHOUT_CUDA_GRAPHS)
    assert "Missing" not in capfd.readouterr().err  # XLA lists the operations that it lacks
    assert guided != baseline
