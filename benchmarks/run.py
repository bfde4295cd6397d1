"""Trains each workload on one GPU with cai_jax and with its peers, each in a process of its own.

Writes results.json, results.md and results.png, and rewrites them as each run ends.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import report

from cai_jax.models import from_config

CONTENDERS_DIR = Path(__file__).parent / "contenders"


class Workload(NamedTuple):
    preset: str
    rows: int
    length: int
    precision: str = "bf16"


class Contender(NamedTuple):
    script: str
    variant: str
    install: str
    families: tuple[str, ...] = ("llama", "gpt2")
    precisions: tuple[str, ...] = ("bf16",)


WORKLOADS = {
    "llama3-1b": Workload("llama3-1b", 4, 4096),
    "llama3-1b-fp8": Workload("llama3-1b", 4, 4096, "fp8"),
    "llama3-1b-32k": Workload("llama3-1b", 1, 32768),
    "gpt2": Workload("gpt2", 32, 1024),
    # Shapes that no kernel was tuned for. GPT-2's vocabulary of 50257 is another.
    "width-576": Workload("smollm2-135m", 16, 2048),
    "length-1000": Workload("gpt2", 32, 1000),
    "batch-1": Workload("llama3-1b", 1, 4096),
}

WITH_FP8 = ("bf16", "fp8")
COLOSSAL_AI = (
    "pip install torch transformers==4.51.3 peft==0.13.2 and Colossal-AI 0.5.0 in an environment "
    "of their own, and pass --colossal_python"
)
CONTENDERS = {
    "library": Contender("library", "auto", "pip install .", precisions=WITH_FP8),
    "library-mosaic": Contender("library", "mosaic", "pip install .", precisions=WITH_FP8),
    "cai-train": Contender("cai_train", "auto", "pip install '.[cli]'", precisions=WITH_FP8),
    "plain-jax": Contender("plain_jax", "", "pip install .", ("llama",), WITH_FP8),
    "torch-compile": Contender("pytorch", "compile", "pip install torch transformers"),
    "liger": Contender(
        "pytorch", "liger", "pip install torch transformers liger-kernel", ("llama",)
    ),
    "colossal-zero2": Contender("colossal_ai", "zero2", COLOSSAL_AI),
    "colossal-hybrid": Contender("colossal_ai", "hybrid", COLOSSAL_AI),
}

TINY = {
    "llama": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1,
              "num_attention_heads": 2, "num_key_value_heads": 1},
    "gpt2": {"n_embd": 64, "n_layer": 1, "n_head": 2},
}  # fmt: skip


def task_of(workload: Workload, options: argparse.Namespace) -> dict[str, Any]:
    config, rows, length = from_config(workload.preset).config, workload.rows, workload.length
    if options.tiny:
        sizes = TINY[config.model_type] | {"vocab_size": 256}
        config, rows, length = from_config(workload.preset, **sizes).config, 2, 32
    shape = {"rows": rows, "length": length, "precision": workload.precision}
    return {"config": config.to_hf(), "steps": options.steps, **shape}


def run(contender: Contender, task: dict[str, Any], options: argparse.Namespace) -> dict[str, Any]:
    """The contender's figures, or a "problem"."""
    python = options.colossal_python if contender.script == "colossal_ai" else sys.executable
    argument = json.dumps(task | {"variant": contender.variant})
    command = [python, CONTENDERS_DIR / f"{contender.script}.py", argument]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=options.timeout)
    except subprocess.TimeoutExpired:
        return {"problem": f"took more than {options.timeout} s"}
    except OSError as error:
        return {"problem": f"cannot start: {error}"}
    if lines := re.findall(r'^\{"tokens_per_second".*', process.stdout, re.M):
        return json.loads(lines[-1])
    if missing := re.search(r"(?:No module named '|This needs )(\w+)", process.stderr):
        return {"problem": f"{missing[1]} is missing: {contender.install}"}
    errors = re.findall(r"^(?:cai|[\w.]+Error): .*", process.stderr, re.M)
    said = errors or process.stderr.splitlines() or [f"exit status {process.returncode}"]
    return {"problem": f"failed: {said[-1][:300]}", "stderr": process.stderr[-4000:]}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("-w", "--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("-c", "--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("-o", "--out", type=Path, default=Path("runs/benchmarks"), help="the results' folder")
    add("--append", action="store_true", help="keep the results that are in that folder")
    add("--steps", type=int, default=8, help="how many to time, after two to warm up")
    add("--timeout", type=int, default=900, help="seconds for one contender on one workload")
    add("--colossal_python", default=sys.executable, help="an interpreter that has Colossal-AI")
    add("--tiny", action="store_true", help="shrink every workload, to check the scripts on a CPU")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    results = report.read(options.out) if options.append else {}
    for name in options.workloads:
        task = task_of(WORKLOADS[name], options)
        family, precision = task["config"]["model_type"], task["precision"]
        label = f"{name}{' (tiny)' * options.tiny}, {task['rows']} x {task['length']}"
        for contender_name in options.contenders:
            contender = CONTENDERS[contender_name]
            if family in contender.families and precision in contender.precisions:
                result = results.setdefault(label, {})[contender_name] = run(
                    contender, task, options
                )
                print(
                    f"{label}, {contender_name}: {result.get('problem') or report.cell(result)}",
                    flush=True,
                )
                report.write(results, options.out)
    if not report.CAN_PLOT:
        print("No plot: pip install matplotlib")


if __name__ == "__main__":
    main()
