import doctest
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cai_jax as cai
from cai_jax.pipeline import Costs, Schedule, draw, make_schedule, named, schedule, timetable
from cai_jax.pipeline.balance import deal
from cai_jax.strategy import SCHEDULE_NAMES

schedules = st.builds(
    make_schedule,
    st.sampled_from(SCHEDULE_NAMES),
    st.integers(1, 5),
    st.integers(1, 13),
    st.integers(1, 3),
)
UNEQUAL = Costs(1, 1.2, 0.8)


@pytest.mark.parametrize("module", [named, schedule])
def test_examples_in_docstrings(module):
    assert doctest.testmod(module).failed == 0


@given(schedules)
def test_a_schedule_survives_its_rows_and_toml(schedule):
    strategy = cai.Strategy.from_toml(cai.Strategy(pipeline_schedule=schedule).to_toml())
    assert Schedule.parse(strategy.pipeline_schedule) == schedule


@given(st.integers(2, 8), st.integers(1, 5), st.integers(1, 4))
def test_idle_share_is_megatrons(stages, groups, chunks):
    microbatches = stages * groups
    megatron = (stages - 1) / (chunks * microbatches + stages - 1)
    for name in ("gpipe", "1f1b", "interleaved"):
        idle = make_schedule(name, stages, microbatches, chunks).idle_share(UNEQUAL)
        assert idle == pytest.approx(megatron)


@given(st.integers(2, 8), st.integers(3, 6))
def test_zero_bubble_waits_only_for_the_first_forward_pass(stages, groups):
    durations = make_schedule("zero_bubble", stages, stages * groups).tick_durations(UNEQUAL)
    waiting = sum(durations) - stages * groups * sum(UNEQUAL)
    assert waiting == pytest.approx((stages - 1) * UNEQUAL.forward)


@given(schedules)
def test_no_slot_is_taken_while_it_is_in_use(schedule):
    parts = range(schedule.stages * schedule.chunks)
    slots, held = timetable.slots(schedule, parts, "F", schedule.kinds[-1]), {}
    for stage, _, (kind, microbatch, chunk) in schedule.operations():
        slot = stage, slots.table[chunk * schedule.stages + stage, microbatch]
        if kind == "F":
            assert held.setdefault(slot, (microbatch, chunk)) == (microbatch, chunk)
        elif kind == schedule.kinds[-1]:
            assert held.pop(slot) == (microbatch, chunk)


@pytest.mark.parametrize(("name", "count"), [("1f1b", 7), ("zero_bubble", 10), ("gpipe", 64)])
def test_microbatches_in_flight(name, count):
    schedule = make_schedule(name, 4, 64)
    assert timetable.slots(schedule, range(4), "F", schedule.kinds[-1]).size == count


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([". .", "."], "no operations"),
        (["F0 . B0", ". F0+X0"], "'F0\\+X0' for a tick"),
        (["F0 . .", ". F0+B0"], "stage 0 never runs B0"),
        (["F0 F0 B0", ". F0+B0"], "stage 0 runs F0 twice"),
        (["F0 . B0 W0", ". F0+B0"], "stage 1 never runs W0"),
        (["F0 B0", "F0+B0"], "F0 of stage 1 is in tick 0, but follows F0 of stage 0"),
        (["F0 B0", ". F0+B0"], "B0 of stage 0 is in tick 1, but follows B0 of stage 1"),
        (["B0 F0"], "B0 of stage 0 is in tick 0, but follows F0"),
        (["F1 F0 B0 B1"], "F1 of stage 0 is in tick 0, but follows F0"),
        (["F0+F1 B0 B1"], "at most one F"),
        (["F0 W0 B0"], "W0 of stage 0 is in tick 1, but follows B0"),
        (["F999999999:999999999"], "never runs F0"),
    ],
)
def test_a_schedule_that_could_not_run_is_refused(rows, message):
    with pytest.raises(cai.UsageError, match=message):
        Schedule.parse(rows)


def test_the_picture_has_a_box_for_each_operation():
    picture = ElementTree.fromstring(draw(make_schedule("zero_bubble", 4, 8)))
    assert len(picture.findall("{*}rect")) == 1 + 3 * 4 * 8
    assert picture[-1].text.startswith("11.1% idle")


@given(st.lists(st.integers(0, 20), min_size=3, max_size=7))
def test_dealing_leaves_the_busiest_part_as_light_as_can_be(costs):
    dealt, count = deal(costs, 3), len(costs)
    cuts = [(a, b) for a in range(1, count) for b in range(a + 1, count)]
    best = min(max(sum(costs[:a]), sum(costs[a:b]), sum(costs[b:])) for a, b in cuts)
    assert [index for part in dealt for index in part] == list(range(count))
    assert max(sum(costs[index] for index in part) for part in dealt) == best
