import os
import subprocess
import sys

import jax
import pytest

from cai_jax.training import language_model
from cai_jax.training.devices import choose_devices

HELP_AND_ITS_IMPORTS = """
import sys
from cai_jax.cli import main

assert main(["--help"]) == main(["train", "--help"]) == 0
print({"jax", "numpy", "rich"} & sys.modules.keys())
"""


def assert_refused(outcome, message):
    assert outcome.status != 0
    (line,) = outcome.err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "Name a model"),
        ("train -c tiny", "Name the data"),
        ("train -c tiny -d python-docs", "add --tokenizer"),
        ("train absent.toml", "absent.toml: No such file"),
        ("train -f absent", "no folder absent"),
        ("trian", "No such command"),
        ("{train} --bach_size 2", "No such option"),
        ("{train} -b two", "Invalid value for '-b'"),
        ("{train} -b 0", "batch_size must be a whole number from 1 up"),
        ("{train} --lr nan", "lr must be a number"),
        ("{train} -x fp4", "'fp4' is not supported"),
        ("{train} -p gemeni", "is unknown; use ddp"),
        ("{train} -p gemini --offload all", "contradicts --offload all"),
        ("{train} -p zero2 --zero 3", "contradicts --zero 3"),
        ("{train} -p ddp --tp 2", "use -p hybrid_parallel"),
        ("{train} -g --remat none", "contradicts --remat none"),
        ("{train} --tp 3", "--tp 3 does not divide"),
        ("{train} --devices 99", "--devices 99 is more than"),
        ("{train} --microbatches 3", "cannot be cut into 3"),
        ("{train} --eval_interval 2", "needs --holdout"),
        ("{train} -c ./absent", "not a folder"),
        ("{train} -d [red]absent.txt", "[red]absent.txt"),
        ("{train} --set vocab_size", "KEY=VALUE"),
        ("{train} --set hiden_size=8", "did you mean 'hidden_size'"),
        ("{train} --set vocab_size=100", "--set vocab_size=500"),
        ("train -c gpt2 --tokenizer {inputs}/tokenizer -d python-docs -l 2048", "1024 positions"),
        ("{train} --export {inputs}/text.txt/model", "is a file"),
        ("{train} --export {inputs}/tokenizer", "export to another folder"),
        ("{train} -o {run}", "already holds a run"),
        ("train -f {run}/step_2", "already holds later checkpoints"),
        ("train -f {run} -d {inputs}/other.txt", "other data"),
        ("train -f {run} --seed 1", "other data"),
        ("train -f {run} -c gpt2", "keeps its config"),
        ("train -f {run} --devices 3", "4 rows a step do not divide"),
        ("export {inputs} out", "holds no checkpoint"),
        ("export {run} out --dtype int8", "not a dtype"),
        ("benchmark -c tiny --virtual 8 --devices 2", "contradicts"),
        ("profile -c tiny --virtual 1 -o trace", "there is no trace"),
        ("profile -c tiny -o {inputs}/text.txt/trace", "is a file"),
        ("tune -c tiny --steps 2", "steps must be a whole number from 4 up"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(
    cai, train, inputs, finished_run, tmp_path, line, message
):
    assert_refused(cai(line.format(train=train, inputs=inputs, run=finished_run)), message)
    assert not any(tmp_path.iterdir())


def test_running_out_of_device_memory_says_what_to_change(cai, train, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory for 9GiB.\nBuffers:")

    monkeypatch.setattr(language_model, "create_state", exhausted)
    assert_refused(cai(train), "(Out of memory for 9GiB). Lower -b")


def test_a_missing_package_names_its_extra(cai, train, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    monkeypatch.setattr(language_model, "create_state", None)  # it is noticed before that
    assert_refused(cai(train), "pip install 'cai-jax[logging]'")


def test_help_imports_nothing_slow():
    printed = subprocess.check_output([sys.executable, "-c", HELP_AND_ITS_IMPORTS], text=True)
    assert "--num_epochs" in printed
    assert printed.splitlines()[-1] == "set()"


def test_the_memory_fraction_is_raised_unless_it_is_set(monkeypatch):
    name = "XLA_PYTHON_CLIENT_MEM_FRACTION"
    monkeypatch.setenv(name, "0.5")
    choose_devices(None)
    assert os.environ[name] == "0.5"
    monkeypatch.delenv(name)
    choose_devices(None)
    assert os.environ[name] == "0.9"
