"""From what was seen to one recommendation. The causes are tried from the most certain down."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from vllm_safe_sampler.contract.messages import NO_ALLOWED_TOKEN
from vllm_safe_sampler.doctor.comparison import Comparison, compare
from vllm_safe_sampler.doctor.results import Examination, Trial
from vllm_safe_sampler.doctor.served import advice
from vllm_safe_sampler.doctor.served.results import Served
from vllm_safe_sampler.float16 import FLAG, HEADROOM

LOW_HEADROOM = 4
# The causes that more range may cure.
OUT_OF_RANGE = ("overflow", "activations")


@dataclass(frozen=True)
class Diagnosis:
    healthy: bool
    cause: str | None
    recommendation: str
    examined: Examination
    reference: Examination | None
    comparisons: list[Comparison]
    safe_float16: Trial | None
    served: Served | None


def diagnose(
    examined: Examination,
    reference: Examination | None = None,
    trial: Trial | None = None,
    served: Served | None = None,
) -> Diagnosis:
    comparisons = compare(examined, reference) if reference else []
    seen = examined, reference, comparisons, trial
    for cause, recommendation in _faults(*seen):
        return Diagnosis(False, cause, recommendation, *seen, served)
    if served and served.cause:
        return Diagnosis(False, served.cause, advice.for_fault(served), *seen, served)
    recommendation = _when_healthy(examined, reference, trial)
    if served and served.unchecked:
        recommendation += f" Not checked: {'; '.join(served.unchecked)}."
    return Diagnosis(True, None, recommendation, *seen, served)


def has_low_headroom(run: Examination) -> bool:
    return bool(run.wider_dtype) and run.tightest_layer.peak * LOW_HEADROOM > run.dtype_max


def _faults(
    examined: Examination,
    reference: Examination | None,
    comparisons: list[Comparison],
    trial: Trial | None,
) -> Iterator[tuple[str, str]]:
    yield from _weight_faults(examined)
    if examined.faulty_answers:
        if trial and trial.run and _is_sound(trial.run):
            left = _least_headroom(trial.run)
            yield "overflow", f"Serve with {FLAG}: with it, every probe stayed finite, and {left}."
        cause, recommendation = _activation_fault(examined, reference)
        if cause in OUT_OF_RANGE:
            recommendation += _why_no_scaling(examined, trial)
        yield cause, recommendation
    for answer in examined.answers:
        if answer.error and answer.error.startswith(NO_ALLOWED_TOKEN):
            yield "constraints", f"The model is fine, but the request is not: {answer.error}"
        elif answer.error:
            yield "request_error", f"Every module's output was finite, yet: {answer.error}"
    # After a near tie either side may wander into a loop, so one such case proves nothing.
    alone = [pair for pair in comparisons if pair.loops and not pair.reference_loops]
    if (
        reference
        and _is_sound(reference)
        and (len(alone) > 1 or any(not pair.near_tie for pair in alone))
    ):
        yield "loops", f"{_switch(examined, reference)}: it does not loop where this model does."


def _weight_faults(examined: Examination) -> Iterator[tuple[str, str]]:
    if missing := examined.missing_weights:
        cure = (
            "If the model has no such biases, turn them off in config.json or with --hf-overrides."
            if all(".bias" in name for name in missing)
            else "Download or export the checkpoint again, with its own config.json."
        )
        yield "missing_weights", f"The checkpoint lacks weights that its config expects. {cure}"
    if not (bad := examined.bad_weights):
        return
    if examined.weights_beyond_dtype and not any(weight.num_nans for weight in bad):
        yield (
            "weight_overflow",
            f"Serve with --dtype {examined.wider_dtype}: the checkpoint is sound, but "
            f"{examined.weights_beyond_dtype[0]} holds values beyond float16.",
        )
    owner = f"adapter {bad[0].adapter!r}" if bad[0].adapter else "checkpoint"
    yield (
        "bad_weights",
        f"Replace the {owner}: {bad[0].tensor} is not finite, and no setting cures that. "
        "Download it again, or go back to before training or quantisation spoiled it.",
    )


def _activation_fault(examined: Examination, reference: Examination | None) -> tuple[str, str]:
    faulty = examined.faulty_answers
    outputs = [answer.first_bad_output for answer in faulty if answer.first_bad_output]
    first, wider = outputs[0], examined.wider_dtype
    if all(answer.healed for answer in faulty):
        return "transient", (
            f"Test the hardware of rank {first.ranks[0]}: the fault in {first.module} was gone "
            "when the same tokens were computed again."
        )
    if all((output.position or 0) >= examined.trained_length for output in outputs):
        return "context_length", (
            f"Serve with --max-model-len {examined.trained_length}: the model fails only beyond "
            "the length that it was made for."
        )
    if reference and _is_sound(reference):
        overflow = wider and reference.model == examined.model
        cause = "overflow" if overflow else "activations"
        return cause, f"{_switch(examined, reference)}: there, every probe stayed finite."
    tried_wider = (
        reference and reference.faulty_answers and reference.dtype_max > examined.dtype_max
    )
    if wider and not tried_wider:
        return "overflow", (
            f"Serve with --dtype {wider}: float16 ends at 65,504, and the weights are sound but "
            f"{first.module} is not finite. Add --against {wider} to confirm it."
        )
    if examined.kv_cache_dtype.startswith(("fp8", "int", "nvfp")):
        step = "Serve with --kv-cache-dtype auto"
    elif examined.quantization:
        step = f"Try --against the checkpoint from before {examined.quantization} quantisation"
    elif first.module_type.endswith("Attention"):
        step = "Try another --attention-backend"
    elif examined.dtype == "bfloat16" and not tried_wider:
        step = "Try --dtype float32"  # For its precision: the range is the same.
    else:
        step = "Try another checkpoint of this model, and if it fails too, report this to vLLM"
    return "activations", f"{step}: the weights are finite, and {first.module} is not."


def _why_no_scaling(examined: Examination, trial: Trial | None) -> str:
    """A further sentence, where the flag was tried or was on already."""
    if trial and trial.refusal:
        return f" The trial of {FLAG} did not start: {trial.refusal}"
    scaled = trial.run if trial else examined
    if not (scaled and scaled.is_scaled and scaled.wider_dtype):
        return ""
    outputs = (answer.first_bad_output for answer in scaled.answers)
    first = next(filter(None, outputs), None)
    seen = f"{first.module} is still not finite" if first else _least_headroom(scaled)
    return (
        f" {FLAG} is not enough: with it, {seen}. It gives the residual stream and the MLPs "
        f"{HEADROOM} times the range, but not queries, keys, values, attention scores or logits."
    )


def _least_headroom(run: Examination) -> str:
    tightest = run.tightest_layer
    return f"the least headroom is {tightest.headroom or math.inf:,.1f}x, in {tightest.module}"


def _when_healthy(examined: Examination, reference: Examination | None, trial: Trial | None) -> str:
    if has_low_headroom(examined):
        tightest = examined.tightest_layer
        risk = (
            f"no probe failed, but {tightest.module} reached "
            f"{tightest.peak / examined.dtype_max:.0%} of float16's maximum, "
            "and a prompt may pass it"
        )
        if trial and trial.run and _is_sound(trial.run) and not has_low_headroom(trial.run):
            return f"Prefer {FLAG}: {risk}. With the flag, {_least_headroom(trial.run)}."
        return f"Prefer --dtype {examined.wider_dtype}: {risk}.{_why_no_scaling(examined, trial)}"
    if reference is None and any(answer.loop_length for answer in examined.answers):
        return (
            "Nothing is NaN or infinite. Small and base models loop under greedy decoding; to see "
            "whether this one should, add --against float32 or --against its original checkpoint."
        )
    if any(probe.is_users for probe in examined.probes):
        return (
            "Change nothing here: your request ran clean. If it fails on a server, run this on "
            "that machine with the same arguments, then give that server --safe-sampler-audit."
        )
    return "Change nothing. If one request fails, pass it with --prompt or --request."


def _is_sound(run: Examination) -> bool:
    return not (run.faulty_answers or run.bad_weights or run.missing_weights)


def _switch(examined: Examination, reference: Examination) -> str:
    if reference.model == examined.model:
        return f"Serve with --dtype {reference.dtype}"
    return f"Serve {reference.model} instead"
