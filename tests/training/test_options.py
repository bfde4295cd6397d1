import math

import jax
import pytest

import cai_jax as cai
from cai_jax.training import recipe
from cai_jax.training.options import TrainOptions
from cai_jax.training.settings import gather


def layout(file=None, devices=None, **flags):
    options = TrainOptions(**gather(TrainOptions, file, flags))
    mesh = recipe.mesh_for(options, devices or jax.devices()[:4])
    return options, mesh, recipe.strategy_for(options, mesh, "fp32")


@pytest.mark.parametrize(("plugin", "zero"), [("ddp", 0), ("zero1", 1), ("zero2", 2), ("fsdp", 3)])
def test_a_plugin_is_a_zero_stage(plugin, zero):
    assert layout(plugin=plugin)[2].zero == zero


def test_the_batch_size_is_per_data_parallel_device():
    options, mesh, strategy = layout(
        plugin="hybrid_parallel", tp=2, zero=2, batch_size=6, gradient_checkpoint=True
    )
    assert recipe.rows_per_step(options, mesh) == 12
    assert strategy == cai.Strategy(zero=2, remat="full", precision="fp32")


def test_flags_win_over_the_file_in_any_spelling(tmp_path):
    file = tmp_path / "run.toml"
    file.write_text(
        'lr = 1\nsteps = 7\nplugin = "fsdp"\ndataset = "a.txt"\n'
        '[strategy]\nprecision = "fp16"\nremat = "selective"\nloss_scale = {initial = 8.0}\n'
    )
    options, _, strategy = layout(file, zero=2, gradient_checkpoint=True, num_epochs=2)
    assert (options.lr, options.steps, options.dataset) == (1.0, None, ["a.txt"])
    scale = cai.LossScale(initial=8.0)
    assert strategy == cai.Strategy(zero=2, remat="full", precision="fp16", loss_scale=scale)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batchsize = 2", "no option 'batchsize'; did you mean 'batch_size'"),
        ('lr = "high"', "lr must be a number"),
        ("steps = true", "steps must be a whole number"),
        ("dataset = [1]", "dataset must be a string or a list"),
        ("lr = ", "not valid TOML"),
        ("zero = 2\n[strategy]\nzero = 3", "contradicts strategy.zero"),
        ("[strategy]\nzeros = 3", "Strategy has no 'zeros'"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(cai.UsageError, match=message):
        layout(tmp_path / "run.toml")


def test_the_rate_warms_up_and_then_falls_to_a_tenth():
    rate = recipe.learning_rate(2.0, warmup_steps=4, steps=12)
    falling = [0.2 + 0.9 * (1 + math.cos(math.pi * step / 8)) for step in range(9)]
    assert [rate(step) for step in range(13)] == pytest.approx([0.5, 1, 1.5, 2, *falling])


@pytest.mark.h100
def test_flash_attention_is_insisted_on_on_a_gpu():
    strategy = layout(devices=cai.hardware.virtual_h100s(2), flash_attention=True)[2]
    assert strategy.kernels.attention == "flash"
