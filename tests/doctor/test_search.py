"""Which engines the doctor starts after a fault as served, and what it then tells the user."""

import io
from dataclasses import replace

import pytest
from rich.console import Console

from tests.doctor.results import examination, failed
from vllm_safe_sampler.doctor import display
from vllm_safe_sampler.doctor.diagnosis import diagnose
from vllm_safe_sampler.doctor.served.results import Round, Run, Served
from vllm_safe_sampler.doctor.served.search import search

CACHE, DRAFTS, GRAPHS = ON = ["prefix_cache", "speculation", "cuda_graphs"]
SOUND = Round("again", 3, 3, 64, 90, 40, 30, matches=3, largest_gap=0.01)
WRONG = replace(SOUND, matches=2, mismatches=1, largest_gap=2.5)
SKIPPED = replace(SOUND, matches=2, skipped={"unstable": 1})


def searched(*outcomes, on=ON):
    """Each engine in turn has one of `outcomes`: a round, or the message of a crash."""
    remaining = list(outcomes)

    def run(off):
        outcome, left_on = remaining.pop(0), [name for name in on if name not in off]
        if isinstance(outcome, str):
            return Run(off, left_on, crash=outcome)
        return Run(off, left_on, rounds=[outcome])

    served = search(run([]), run)
    assert not remaining
    return served


def shown(served, examined=None):
    console = Console(file=io.StringIO(), width=400)
    display.show(console, diagnose(examined or examination(), served=served))
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


def test_only_options_that_are_on_are_switched_off():
    served = searched(WRONG, WRONG, WRONG, SOUND, SOUND, on=[CACHE, GRAPHS])
    assert [run.switched_off for run in served.runs] == [[], [], [CACHE], [GRAPHS], [GRAPHS]]
    lines = shown(served)
    assert "again 3 3 64 90 30 of 40 1 mismatched; 2 matched; largest gap 2.5" in lines
    assert "the prefix cache wrong but finite output in 1 request, by up to 2.5 nats" in lines
    assert "CUDA graphs or torch.compile no fault; 3 matched" in lines
    assert lines[-1].startswith("Fault. Serve with --enforce-eager: ")


def test_all_together_when_none_alone_cures_it():
    served = searched(*[WRONG] * 4, SOUND, SOUND, on=[CACHE, DRAFTS])
    assert (served.cause, served.options) == ("option", [CACHE, DRAFTS])
    assert shown(served)[-1].startswith(
        "Fault. Serve with --no-enable-prefix-caching and without --speculative-config: no one"
    )


@pytest.mark.parametrize(
    "outcomes",
    [(WRONG, SOUND), (WRONG, SKIPPED), (WRONG, WRONG, SOUND, WRONG), (*[WRONG] * 5, SKIPPED)],
)
def test_a_fault_that_comes_and_goes_is_blamed_on_no_option(outcomes):
    served = searched(*outcomes)
    assert (served.cause, served.options) == ("intermittent", [])
    assert "the fault is intermittent" in shown(served)[-1]


@pytest.mark.parametrize(("on", "num_runs"), [(ON, 6), ([CACHE], 3), ([], 2)])
def test_a_fault_that_remains(on, num_runs):
    served = searched(*[WRONG] * num_runs, on=on)
    assert (served.cause, served.runs[-1].switched_off) == ("persistent", on)
    assert shown(served)[-1].startswith("Fault. Try another --attention-backend")


@pytest.mark.parametrize("outcome", [SKIPPED, "out of memory"])
def test_a_skipped_audit_or_a_crash_is_no_cure(outcome):
    assert searched(WRONG, WRONG, outcome, SOUND, SOUND).options == [DRAFTS]


def test_a_crash_is_traced_to_its_option():
    crash = "[red]illegal memory access.\nvLLM's log is in doctor.log"
    last_line = shown(searched(crash, crash, crash, SOUND, SOUND))[-1]
    assert last_line.startswith("Fault. Serve without --speculative-config: ")
    assert last_line.endswith("[red]illegal memory access; vLLM's log is in doctor.log")


def test_nan_in_a_replay_is_a_fault():
    in_replay = replace(SOUND, matches=2, skipped={"not_finite": 1})
    assert "NaN in an audit's replay" in shown(searched(in_replay, in_replay, SOUND, SOUND))[-1]


@pytest.mark.parametrize(
    ("round_", "gap"),
    [
        (SKIPPED, "1 of 3 requests, whose audits were skipped (unstable)"),
        (replace(SOUND, accepted_tokens=0), "speculation, since no draft was accepted"),
        (
            replace(SOUND, accepted_tokens=0, drafted_tokens=0),
            "speculation, since no draft was made",
        ),
        (replace(SOUND, decoded_tokens=0), "decoding, since no probe had room for a second token"),
    ],
)
def test_what_was_not_checked_is_in_the_verdict(round_, gap):
    lines = shown(searched(round_))
    assert f"not checked: {gap}" in lines
    assert lines[-1].startswith("Healthy. ")
    assert lines[-1].endswith(f"Not checked: {gap}.")


def test_a_configuration_that_was_not_run_is_not_called_healthy():
    assert shown(Served([], "not_started", refusal="no"))[-1].startswith("Incomplete. ")
    assert "not run: cure this fault first" in shown(None, examination(failed()))
