import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_safe_sampler.contract.reports import OUTCOMES, StepReport, Tally
from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.engine.rulings import MAX_RETRIES, History

HEALTHY, DAMAGED, EMPTY, DEAD = Verdict


def play(steps, strict=False):
    """Runs steps as the scheduler does. Returns the tally, the rows used, and whether it ended."""
    history, used = History(may_repair=not strict), []
    for rows in steps:
        report = StepReport(tokens=rows)
        fault = history.find_fault(report, len(used))
        good = rows[: fault.good_tokens] if fault else rows
        history.count_repairs(report, len(good))
        used += good
        if fault:
            history.count_fault(fault, len(used), inherited=False)
            if not fault.retry:
                return history.tally, used, True
    return history.tally, used, False


@pytest.mark.parametrize(
    ("steps", "tally"),
    [
        ([[DEAD], [HEALTHY]], Tally(dead=1, healed=1)),
        ([[DEAD], [DEAD]], Tally(dead=1, failed=1)),
        ([[HEALTHY, EMPTY]], Tally(empty=1)),
        ([[DAMAGED], [DAMAGED], [DAMAGED]], Tally(damaged=1, repaired=1, repaired_steps=2)),
        ([[DEAD], [HEALTHY], [HEALTHY, DEAD], [HEALTHY]], Tally(dead=2, healed=2)),
    ],
)
def test_tallies(steps, tally):
    assert play(steps)[0] == tally


@settings(derandomize=True, database=None, max_examples=300)
@given(st.lists(st.lists(st.sampled_from(Verdict), min_size=1, max_size=3)), st.booleans())
def test_no_faulty_row_is_used_untold_and_retries_are_bounded(steps, strict):
    tally, used, _ = play(steps, strict)
    assert set(used) <= ({HEALTHY} if strict else {HEALTHY, DAMAGED})
    assert tally.repaired_steps == used.count(DAMAGED)
    assert tally.retries <= MAX_RETRIES
    assert all(getattr(tally, outcome) >= 0 for outcome in OUTCOMES)
    assert Tally.unpack(tally.pack()) == tally


def test_the_fullest_tally_fits_the_wire():
    assert Tally(*[2**40] * len(vars(Tally()))).pack() < 2**63
