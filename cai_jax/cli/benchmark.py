import json
from typing import Annotated

import typer

from cai_jax.cli.flags import AsJson, with_options
from cai_jax.training.options import BenchmarkOptions
from cai_jax.training.settings import Settings

Compare = Annotated[
    bool, typer.Option("--compare", help="Try every tensor and sequence mode on the same batch.")
]


@with_options(BenchmarkOptions)
def benchmark(settings: Settings, compare: Compare = False, as_json: AsJson = False) -> None:
    """Measure a training step's speed, memory, traffic and compile time."""
    from cai_jax.training import comparison
    from cai_jax.training.benchmark import benchmark

    if not compare:
        result = benchmark(BenchmarkOptions(**settings))
        print(json.dumps(vars(result)) if as_json else result)
    elif as_json:
        print(json.dumps(dict(comparison.compare(settings)), default=vars))
    else:
        for index, row in enumerate(comparison.compare(settings)):
            print(*[comparison.HEADER] * (not index), comparison.line(*row), sep="\n", flush=True)
