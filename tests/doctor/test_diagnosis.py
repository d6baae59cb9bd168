import io

import pytest
from rich.console import Console

from tests.doctor.results import LOOPING, answer, bad_weight, examination, failed, layer
from vllm_safe_sampler.contract.messages import no_allowed_token
from vllm_safe_sampler.doctor import display
from vllm_safe_sampler.doctor.comparison import loop_length
from vllm_safe_sampler.doctor.diagnosis import diagnose
from vllm_safe_sampler.doctor.results import Trial

BF16 = {"dtype": "bfloat16"}
TIED_LOOP, TIED = answer(LOOPING, runner_up=-1.1), answer(runner_up=-1.1)
# What was examined, what it was run against, the cause, and part of the recommendation.
CASES = {
    "healthy": (examination(), None, None, "Change nothing"),
    "little headroom": (examination(layers=[layer(30_000)]), None, None, "--dtype bfloat16"),
    "overflow": (examination(failed()), None, "overflow", "Serve with --dtype bfloat16"),
    "overflow on a T4": (
        examination(failed(), wider_dtype="float32"),
        None,
        "overflow",
        "--dtype float32",
    ),
    "bfloat16 fails too": (
        examination(failed()),
        examination(failed(), **BF16),
        "activations",
        "another checkpoint",
    ),
    "NaN weights beat a dtype": (
        examination(failed(), bad_weights=[bad_weight()], weights_beyond_dtype=["other"]),
        None,
        "bad_weights",
        "Replace the checkpoint",
    ),
    "a bad weight that no probe used": (
        examination(bad_weights=[bad_weight()]),
        None,
        "bad_weights",
        "lm_head.weight",
    ),
    "uninitialised biases": (
        examination(failed(), missing_weights=["o_proj.bias"], bad_weights=[bad_weight()]),
        None,
        "missing_weights",
        "turn them off",
    ),
    "past the trained length": (
        examination(failed(position=100)),
        None,
        "context_length",
        "--max-model-len 100",
    ),
    "float8 cache": (
        examination(failed(), kv_cache_dtype="fp8", **BF16),
        None,
        "activations",
        "--kv-cache-dtype auto",
    ),
    "quantised": (examination(failed(), quantization="awq", **BF16), None, "activations", "awq"),
    "attention": (examination(failed("Attention"), **BF16), None, "activations", "-backend"),
    "bfloat16 alone": (examination(failed(), **BF16), None, "activations", "Try --dtype float32"),
    "impossible request": (
        examination(answer(error=no_allowed_token("output position 0", ["bad_words"]))),
        None,
        "constraints",
        "bad_words",
    ),
    "a loop by itself": (examination(answer(LOOPING)), None, None, "add --against"),
    "both loop": (examination(answer(LOOPING)), examination(answer(LOOPING)), None, "nothing"),
    "only the reference loops": (examination(), examination(answer(LOOPING)), None, "nothing"),
    "only the model loops": (
        examination(answer(LOOPING)),
        examination(model="original"),
        "loops",
        "Serve original instead",
    ),
    "one loop after a near tie": (examination(TIED_LOOP), examination(TIED), None, "nothing"),
    "several such": (
        examination(TIED_LOOP, TIED_LOOP),
        examination(TIED, TIED, **BF16),
        "loops",
        "--dtype bfloat16",
    ),
}


def shown(diagnosis, **options):
    console = Console(file=io.StringIO(), **{"width": 200, **options})
    display.show(console, diagnosis)
    return console.file.getvalue()


@pytest.mark.parametrize(("run", "reference", "cause", "advice"), CASES.values(), ids=CASES)
def test_it_ends_with_one_recommendation(run, reference, cause, advice):
    diagnosis = diagnose(run, reference)
    assert (diagnosis.cause, diagnosis.healthy) == (cause, cause is None)
    last_line = shown(diagnosis).splitlines()[-1]
    assert last_line.startswith("Fault. " if cause else "Healthy. ")
    assert advice in last_line


FAILS, TIGHT = {"answers": [failed()]}, {"layers": [layer(30_000)]}
# What was seen without the flag, the trial, and how the recommendation begins and goes on.
TRIALS = {
    "cured": (FAILS, {"layers": [layer(2047)]}, "Serve with --safe-float16", "is 32.0x"),
    "not cured": (FAILS, FAILS, "Serve with --dtype", "layers.0.mlp is still not finite"),
    "refused": (FAILS, "a fixed input_scale", "Serve with --dtype", "a fixed input_scale"),
    "on already": ({**FAILS, "is_scaled": True}, None, "Serve with --dtype", "attention scores"),
    "more headroom": (TIGHT, {"layers": [layer(655)]}, "Prefer --safe-float16", "is 100.0x"),
    "no more headroom": (TIGHT, TIGHT, "Prefer --dtype bfloat16", "is not enough"),
}


@pytest.mark.parametrize(("seen", "tried", "opening", "reason"), TRIALS.values(), ids=TRIALS)
def test_safe_float16_is_recommended_only_where_it_was_seen_to_help(seen, tried, opening, reason):
    if isinstance(tried, dict):
        trial = Trial(run=examination(is_scaled=True, **tried))
    else:
        trial = tried and Trial(refusal=tried)
    recommendation = diagnose(examination(**seen), trial=trial).recommendation
    assert recommendation.startswith(opening)
    assert reason in recommendation


def test_the_headroom_gained_is_shown():
    before = examination(failed(), layers=[layer(32_752, "a"), layer(9, "b", is_finite=False)])
    after = examination(is_scaled=True, layers=[layer(511.75, "a"), layer(4094, "b")])
    section = shown(diagnose(before, trial=Trial(after))).partition("With --safe-float16")[2]
    rows = list(map(str.split, section.splitlines()))
    assert ["short", "10", "+", "30", "finite:"] in [row[:5] for row in rows]
    assert ["a", "2x", "128x"] in rows
    assert ["b", "none", "16x"] in rows


@pytest.mark.parametrize(
    ("token_ids", "length"),
    [
        ([5] * 24, 1),
        ([5] * 23, None),
        ([9, *[1, 2, 3, 4, 5] * 5, 1, 2], 5),
        (list(range(16)) * 3, 16),
        (list(range(20)) * 2, None),
        ([5] * 40 + [6], None),
    ],
)
def test_loops(token_ids, length):
    assert loop_length(token_ids) == length


def test_the_comparison_says_where_answers_part_and_who_loops():
    text = shown(diagnose(examination(answer(LOOPING), failed()), examination(answer(), answer())))
    assert "position 2: 'w7' where the reference has 'w2'; only the model loops" in text
    assert "position 3: nothing where the reference has 'w3'" in text
    assert "first infinity in layers.0.mlp (rank 1, output position 2)" in text


def test_bars_shrink_with_the_headroom():
    layers = [layer(1, "a"), layer(256, "b"), layer(60_000, "c"), layer(9, "d", is_finite=False)]
    lines = shown(diagnose(examination(layers=layers))).splitlines()
    rows = {line.split()[0]: line for line in lines if line.strip()}
    assert [rows[name].count("━") for name in "abcd"] == [20, 10, 1, 0]
    assert rows["c"].split()[1:3] == ["60,000", "1.09x"]
    assert "not finite" in rows["d"]


def test_a_checkpoints_text_stays_text():
    hostile = "[red]x[/] :smile: \x1b[2J"
    run = examination(
        answer(text=hostile),
        model=hostile,
        layers=[layer(1, hostile)],
        bad_weights=[bad_weight(hostile)],
    )
    text = shown(diagnose(run), force_terminal=True)
    assert "\x1b[2J" not in text
    assert text.count(r"[red]x[/] :smile: \x1b[2J") == 6


def test_long_lists_are_cut():
    text = shown(diagnose(examination(missing_weights=[f"w{n}" for n in range(500)])))
    assert text.count("not in the checkpoint") == 10
    assert "and 490 more" in text
