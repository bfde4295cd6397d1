"""Pipeline parallelism: schedules as data, and one executor that runs any of them."""

from cai_jax.pipeline.costs import compiled_costs
from cai_jax.pipeline.named import make_schedule
from cai_jax.pipeline.picture import draw
from cai_jax.pipeline.schedule import Costs, Operation, Schedule

__all__ = ["Costs", "Operation", "Schedule", "compiled_costs", "draw", "make_schedule"]
