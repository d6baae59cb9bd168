"""Examinations as an engine would return them, for the parts of the doctor that need none."""

from dataclasses import replace

from vllm_safe_sampler.contract.messages import wider_dtype
from vllm_safe_sampler.doctor.comparison import loop_length
from vllm_safe_sampler.doctor.results import Answer, BadOutput, BadWeight, Examination, Layer

COUNTING, LOOPING = list(range(30)), [0, 1, *[7, 8] * 14]


def answer(token_ids=COUNTING, runner_up=-9.0, **changes):
    """`runner_up` is the logprob of every token but the one that was written."""
    logprobs = [dict.fromkeys(range(30), runner_up) | {token: -1.0} for token in token_ids]
    pieces = [f"w{token}" for token in token_ids]
    loop = loop_length(token_ids)
    plain = Answer(
        "short", 10, token_ids, " ".join(pieces), None, False, loop, None, pieces, logprobs
    )
    return replace(plain, **changes)


def failed(module_type="Linear", position=12, **changes):
    output = BadOutput("layers.0.mlp", module_type, [1], position, has_nan=False, has_inf=True)
    return answer([0, 1, 2], first_bad_output=output, **changes)


def layer(peak, name="layers.0", is_finite=True):
    return Layer(name, peak, f"{name}.mlp", 65_504 / peak, is_finite)


def bad_weight(name="lm_head.weight", num_nans=1):
    return BadWeight(name, 0, ((3, 3),), True, num_nans, 1, None, f"{name}: bad")


def examination(*answers, dtype="float16", **changes):
    plain = Examination(
        model="tiny",
        dtype=dtype,
        dtype_max=65_504 if dtype == "float16" else 3.4e38,
        wider_dtype=wider_dtype(dtype, has_bfloat16=True),
        is_scaled=False,
        can_scale=dtype == "float16",
        quantization=None,
        kv_cache_dtype="auto",
        trained_length=100,
        num_ranks=2,
        bad_weights=[],
        missing_weights=[],
        weights_beyond_dtype=[],
        answers=list(answers) or [answer()],
        layers=[layer(10)],
        probes=[],
    )
    return replace(plain, **changes)
