import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from cai_jax import models
from cai_jax.checkpoint import list_checkpoints, read_manifest
from cai_jax.training.run_folder import recorded_settings
from tests.training.recording import tensorboard_scalars

# A process that a shell starts with & ignores SIGINT, and so do its children.
CAI_IN_THE_FOREGROUND = """
import runpy, signal

signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("cai_jax", run_name="__main__")
"""


def position(checkpoint):
    return read_manifest(checkpoint).metadata["position"]


def test_a_run_learns_evaluates_and_saves(finished_run):
    losses = tensorboard_scalars(finished_run / "tensorboard", "loss")
    assert list(losses) == [1, 2, 3, 4]
    assert losses[4] < losses[1]
    assert list(tensorboard_scalars(finished_run / "tensorboard", "eval/loss")) == [4]
    assert list(list_checkpoints(finished_run)) == [2, 4]


def test_the_run_folder_alone_resumes_bit_for_bit(cai, finished_run, tmp_path):
    shutil.copytree(finished_run, "moved", ignore=shutil.ignore_patterns("step_4"))
    outcome = cai("train -f moved")
    assert outcome.status == 0
    assert "resuming" in outcome.out.splitlines()[0]
    assert read_manifest(tmp_path / "moved/step_4") == read_manifest(finished_run / "step_4")


def test_a_resume_on_other_devices_takes_the_same_steps(cai, finished_run, tmp_path):
    flags = "--devices 4 -p fsdp -g -o fork"
    assert cai(f"train -f {finished_run}/step_2 {flags}").status == 0
    assert position(tmp_path / "fork/step_4") == position(finished_run / "step_4")
    losses = tensorboard_scalars(finished_run / "tensorboard", "loss")
    forked = tensorboard_scalars(tmp_path / "fork/tensorboard", "loss")
    assert forked == pytest.approx({step: losses[step] for step in (3, 4)}, rel=1e-5)


def test_gemini_with_a_disk_tier_takes_the_same_steps(cai, finished_run, tmp_path):
    flags = "-p gemini --offload_dir scratch -o fork --export tuned"
    outcome = cai(f"train -f {finished_run}/step_2 {flags}")
    assert outcome.status == 0 and "offload optimizer" in outcome.out
    losses = tensorboard_scalars(finished_run / "tensorboard", "loss")
    forked = tensorboard_scalars(tmp_path / "fork/tensorboard", "loss")
    assert forked == pytest.approx({step: losses[step] for step in (3, 4)}, rel=1e-5)
    recorded = recorded_settings(tmp_path / "fork/step_4")["strategy"]
    assert recorded["offload_dir"] == str(tmp_path / "scratch")
    outcome = cai("train -f fork --offload none")
    assert outcome.status == 0 and "offload optimizer" not in outcome.out


def test_a_folder_with_weights_is_fine_tuned_for_an_epoch(cai, finished_run, inputs, tmp_path):
    (tmp_path / "run.toml").write_text(f'config = "{finished_run}/model"\nlr = 1.0\ndevices = 1')
    outcome = cai(f"train run.toml -d {inputs}/other.txt --max-length 32 --lr 0 -a --export same")
    assert outcome.status == 0
    assert "fine-tuning" in outcome.out.splitlines()[0]
    assert "XLA attention is used" in outcome.out
    assert "Recomputation: none" in outcome.out
    before, after = (models.from_pretrained(d)() for d in (finished_run / "model", "same"))
    np.testing.assert_array_equal(before.embed.embedding[...], after.embed.embedding[...])

    (run,) = (tmp_path / "runs").iterdir()
    tokenizer, _ = models.load_tokenizer(inputs / "tokenizer")
    tokens = len(tokenizer.encode((inputs / "other.txt").read_text().strip())) + 1
    assert list(list_checkpoints(run)) == [-(-tokens // (2 * 32))]


def test_ctrl_c_saves_and_exits_without_a_traceback(train, tmp_path):
    command = [
        sys.executable,
        "-c",
        CAI_IN_THE_FOREGROUND,
        *train.split(),
        "--steps",
        "99999",
        "-o",
        tmp_path,
    ]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        assert "fresh random weights" in process.stdout.readline()
        assert any(line.startswith("step 2/") for line in process.stdout)
        process.send_signal(signal.SIGINT)
        rest = process.stdout.read()
    (step,) = list_checkpoints(tmp_path)
    assert process.returncode == 130
    assert f"Checkpoint: step {step}. Resume: cai train -f {tmp_path}" in rest
    assert "Traceback" not in rest
