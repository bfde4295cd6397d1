import re
import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_own_model_learns(capsys):
    runpy.run_path(str(EXAMPLES / "own_model.py"))
    first, *_, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert first > 5 and last < 3


def test_a_pipeline_reaches_the_same_loss(capsys):
    runpy.run_path(str(EXAMPLES / "pipeline.py"))["main"](["1f1b"])
    alone, pipelined = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert pipelined == alone < 0.5


def test_experts_learn_a_product(capsys):
    runpy.run_path(str(EXAMPLES / "experts.py"))
    first, *_, last = map(float, re.findall(r"error (\S+)", capsys.readouterr().out))
    assert last < first / 5
