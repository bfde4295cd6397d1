import errno
import io
import itertools
import signal
import sys
import threading

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import cai_jax as cai
from cai_jax.checkpoint import Writer, list_checkpoints
from cai_jax.training import Hook, evaluate
from cai_jax.training.throughput import Throughput, Work
from tests.checkpoint.states import assert_identical, batches, state_of, trained, values_of
from tests.training.recording import Recorder, tensorboard_scalars


class Line(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(3, 1, rngs=nnx.Rngs(0))

    def loss(self, batch):
        errors = self.linear(batch["x"])[:, 0] - batch["y"]
        return cai.Loss(errors**2, batch.get("weights"), metrics={"error": abs(errors)})


def line(**options):
    return state_of(Line, optax.sgd(0.1), **options)


def poisoned(pattern):
    """A batch for each character, with NaN in those marked x."""
    pairs = zip(batches(len(pattern)), pattern, strict=True)
    return [batch | {"y": batch["y"] * (np.nan if mark == "x" else 1)} for batch, mark in pairs]


def our_threads():
    names = (thread.name for thread in threading.enumerate())
    return [name for name in names if name.startswith("cai-") and "disk" not in name]


class At(Hook):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_step(self, run):
        if run.step == self.step:
            self.action(run)


def test_fit_equals_the_plain_loop_and_logs_every_step_in_order(capsys):
    recorder, layout = Recorder(), {"axes": {"data": 2}}
    state = cai.fit(state_of(**layout), iter(batches(20)), steps=12, hooks=[recorder])
    assert_identical(state, values_of(trained(state_of(**layout), 12)))
    assert list(recorder.curve("loss")) == list(range(1, 13))
    assert recorder.events == ["start", *range(1, 13), "finish", "close"]
    assert f"step 12/12  loss {recorder.curve('loss')[12]:.4f}" in capsys.readouterr().out
    assert our_threads() == []


def test_the_loop_does_not_wait_for_a_steps_metrics(monkeypatch):
    queued, device_get, waits = threading.Event(), jax.device_get, []

    def after_three_steps(tree):
        waits.append(queued.wait(60))
        return device_get(tree)

    monkeypatch.setattr(jax, "device_get", after_three_steps)
    cai.fit(line(), batches(3), hooks=[At(3, lambda run: queued.set())])
    assert waits == [True] * 3


def test_no_more_batches_are_taken_than_steps_and_a_reused_buffer_is_safe():
    buffer, source = {"x": np.zeros((8, 3), "f"), "y": np.zeros(8, "f")}, iter(batches(9))

    def refilled():
        for batch in source:
            jax.tree.map(np.copyto, buffer, batch)
            yield buffer

    assert_identical(cai.fit(line(), refilled(), steps=5), values_of(trained(line(), 5)))
    assert len(list(source)) == 4


def test_a_loader_error_surfaces_after_the_batches_before_it():
    def failing():
        yield from batches(2)
        raise KeyError("row 17")

    recorder = Recorder()
    with pytest.raises(KeyError, match="row 17"):
        cai.fit(line(), failing(), hooks=[recorder])
    assert recorder.events == ["start", 1, 2, "close"]
    assert our_threads() == []


def test_a_hook_can_stop_an_endless_run():
    state = cai.fit(line(), itertools.cycle(batches(2)), hooks=[At(3, lambda run: run.stop())])
    assert int(state.step) == 3
    assert our_threads() == []


def test_evaluation_weighs_every_example_equally():
    state = line(axes={"data": 2})
    uneven = [
        batch | {"weights": np.arange(8) < count}
        for batch, count in zip(batches(3), (8, 1, 0), strict=True)
    ]
    whole = jax.tree.map(lambda *parts: np.concatenate(parts), *uneven)
    errors = (state.model.linear(whole["x"])[:, 0] - whole["y"])[whole["weights"]]
    expected = {"loss": float((errors**2).mean()), "error": float(abs(errors).mean()), "weight": 9}
    assert evaluate(state, uneven) == pytest.approx(expected, rel=1e-6)


def test_evaluations_and_checkpoints_come_at_intervals_and_at_the_end(tmp_path):
    recorder = Recorder()
    state = cai.fit(
        line(),
        batches(7),
        eval_batches=batches(1),
        eval_every=3,
        save_dir=tmp_path,
        save_every=2,
        keep=2,
        tensorboard_dir=tmp_path / "logs",
        hooks=[recorder],
    )
    assert list(recorder.curve("eval/loss")) == [3, 6, 7]
    assert recorder.curve("eval/loss")[7] == evaluate(state, batches(1))["loss"]
    assert list(list_checkpoints(tmp_path)) == [6, 7]
    for name in ("loss", "eval/loss"):
        assert tensorboard_scalars(tmp_path / "logs", name) == pytest.approx(recorder.curve(name))


def test_skipped_steps_are_counted_and_reported(tmp_path, caplog):
    state = cai.fit(line(), poisoned(".xx..x"), save_dir=tmp_path)
    assert (int(state.step), list(list_checkpoints(tmp_path))) == (3, [6])
    assert "Step 2 was skipped" in caplog.text
    assert "3 of 6 steps were skipped" in caplog.text


@pytest.mark.parametrize(
    ("pattern", "precision"), [("..xx", "fp32"), ("x", "fp32"), ("....xxx", "fp16")]
)
def test_a_run_that_ends_in_skipped_steps_fails(pattern, precision):
    scale = {"loss_scale": cai.LossScale(initial=64.0)} if precision == "fp16" else {}
    with pytest.raises(cai.NonFiniteError, match=f"The last {pattern.count('x')} of"):
        cai.fit(line(precision=precision, **scale), poisoned(pattern))


def test_ctrl_c_saves_the_current_step(tmp_path):
    interrupt = At(3, lambda run: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        cai.fit(line(), batches(9), save_dir=tmp_path, hooks=[interrupt])
    assert_identical(cai.restore(tmp_path, like=line()), values_of(trained(line(), 3)))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert our_threads() == []


def test_a_failed_background_write_stops_the_next_step(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def let_the_write_end(run):
        for thread in threading.enumerate():
            if thread.name == "save_finalize":
                threading.Thread.join(thread)  # Orbax's own join would take the error

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "finalize", full_disk)
    recorder = Recorder()
    hooks = [recorder, At(5, let_the_write_end)]
    with pytest.raises(cai.CaiError, match="No space left"):
        cai.fit(line(), batches(9), save_dir=tmp_path, save_every=4, hooks=hooks)
    assert recorder.events == ["start", 1, 2, 3, 4, 5, "close"]


def test_a_checkpoint_holds_what_a_hook_did_to_the_state(tmp_path):
    def jump(run):
        run.state = run.state.replace(step=100)

    cai.fit(line(), batches(1), save_dir=tmp_path, save_every=1, hooks=[At(1, jump)])
    assert int(cai.restore(tmp_path, like=line(abstract=True)).step) == 100


def test_a_live_runs_folder_is_refused(tmp_path):
    with Writer(tmp_path), pytest.raises(cai.UsageError, match="Another run"):
        cai.fit(line(), batches(1), save_dir=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": []}, "no batches"),
        ({"batches": batches(1)[0]}, "iterable of batches, not a dict"),
        ({"steps": 0}, "steps=0"),
        ({"save_every": 2}, "needs a save_dir"),
        ({"eval_every": 2}, "needs eval_batches"),
        ({"eval_batches": iter([])}, "is an iterator"),
        ({"hooks": [print]}, "instance of cai.training.Hook"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(cai.UsageError, match=message):
        cai.fit(line(abstract=True), **{"batches": batches(1)} | options)


def test_a_terminal_gets_a_bar_that_shows_names_as_text(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setenv("TERM", "xterm")
    cai.fit(line(), batches(3), hooks=[At(2, lambda run: run.log({"[/bold]:smile:": 1.0}))])
    for text in ("━", "step 3/3", "rows/s", "0:00:00 left", "step 2/3  [/bold]:smile: 1.0000"):
        assert text in terminal.getvalue()


def test_mfu_counts_all_devices(monkeypatch):
    monkeypatch.setattr(cai.hardware, "peak_flops", lambda device: 1000.0)
    work = Work.of({"input_ids": np.zeros((8, 5))})
    rates = Throughput(cai.make_mesh(), flops_per_token=100).rates(work, seconds=2)
    assert (rates["tokens_per_second"], rates["mfu"]) == (20, 2 / jax.device_count())
