import numpy as np
import pytest

from vllm_safe_sampler.audits.judging import HARMLESS, WINDOW, Gap, Noise, noise_of_request

BFLOAT16 = 2**-7


def runs(rng, length, width, deviation):
    """Three roundings of the same scores."""
    scores = -rng.exponential(3, (length, width))
    return [scores + rng.normal(0, deviation, scores.shape) for _ in range(3)]


def gap_of(size, length=WINDOW):
    return Gap(np.zeros((length, 4)), np.full((length, 4), size))


@pytest.mark.parametrize("deviation", [1e-6, 0.05, 0.5])
def test_rounding_never_exceeds_the_noise_that_a_control_shows(deviation):
    rng = np.random.default_rng(0)
    level = max(HARMLESS, Gap(*runs(rng, WINDOW, 16, deviation)[:2]).size)
    for _ in range(1000):
        length, width = rng.choice([1, 2, 5, 16, 40, 1000]), rng.choice([1, 3, 16])
        served, replay, control = runs(rng, length, width, deviation)
        gap = Gap(served, replay)
        own = Gap(control[gap.window], replay[gap.window]).size
        assert not gap.exceeds(noise_of_request(level, own))


def test_a_fault_is_found_at_its_first_position_however_long_the_output():
    rng = np.random.default_rng(1)
    for _ in range(200):
        served, replay, _ = runs(rng, rng.integers(WINDOW, 3000), 16, 0.05)
        start = rng.integers(len(served) - 8)
        served[start : start + rng.integers(8, 100)] += rng.choice([-1, 1]) * rng.uniform(1, 5)
        gap = Gap(served, replay)
        assert gap.exceeds(0.06)
        assert gap.first_position(0.06) == start


def test_banned_tokens_agree_with_each_other_and_with_no_other():
    banned = np.full((WINDOW, 2), -np.inf)
    assert Gap(banned, banned).size == 0
    assert Gap(banned, np.zeros_like(banned)).exceeds(1)


def test_a_low_temperature_does_not_magnify_the_gap():
    served, replay, _ = runs(np.random.default_rng(2), 40, 4, 0.05)
    assert Gap(served * 10, replay * 10, 0.1).size == pytest.approx(Gap(served, replay).size)


def test_clients_can_neither_lower_the_noise_nor_raise_it_far():
    noise = Noise(BFLOAT16)
    noise.probed = 0.05
    for size, level in (0, 0.05), (0.08, 0.08), (9, 0.25):
        for _ in range(300):
            noise.note(gap_of(size))
            noise.note(gap_of(0, length=1))  # Too short to count.
        assert noise.level() == pytest.approx(level)


def test_a_control_that_rounds_as_the_replay_does_widens_the_margin():
    assert [noise_of_request(0.05, own) for own in (0, 0.04, 0.3)] == [0.2, 0.05, 0.3]
