"""The GPU's tables, from times that are made up: a rehearsal shows no figures."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return lambda name: importlib.import_module(f"bench.{name}")


def test_the_fused_step_is_held_against_the_faster_of_stocks_two_paths(bench):
    step = bench("step")

    def times(triton, flashinfer, fused):
        seconds = {step.TRITON: triton, step.FLASHINFER: flashinfer, step.FUSED: fused}
        return {name: step.Times(gpu * 1e-6, 50e-6) for name, gpu in seconds.items() if gpu}

    results = {
        ("peaked", 1): times(10, 10, 10),
        ("peaked", 16): times(100, 30, 20),
        ("peaked", 128): times(50, None, 20),
    }
    table = step.sampler_table("Top-p", results, 2)
    assert [row[-2:] for row in table.rows] == [
        ["1.00x / 1.00x", ""],
        ["1.50x / 1.00x", "2x: MISSED"],
        ["2.50x / 1.00x", "2x: met"],
    ]
    assert table.targets_met == [False, True]
    assert {cell for row in table.without_figures().rows for cell in row[1:]} == {"-"}
    guard = [step.guard_table((1, 1), step.Times(gpu, 0)).targets_met for gpu in (24e-6, 26e-6)]
    assert guard == [[True], [False]]


def test_each_setting_is_held_against_the_median_of_off(bench):
    throughput = bench("throughput")
    rounds = {throughput.OFF: [500, 1000, 1010], "guard": [994], "fused": [1051]}
    rates = {("128, top-p", mode): it for mode, it in rounds.items()}
    assert [row[-2:] for row in throughput.rates_table("8B", rates).rows] == [
        ["", ""],
        ["99.4%", "99.5%: MISSED"],
        ["105.1%", "99.5%: met"],
    ]
    assert throughput.rates_table("0.6B", rates).targets_met == [False, True]
