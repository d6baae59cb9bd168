"""The runs as served in words: what went wrong, what to do, and what was not checked."""

from collections import Counter
from collections.abc import Iterator

from vllm_safe_sampler.contract.audits import Skip
from vllm_safe_sampler.doctor.served.results import (
    HEALED,
    INTERMITTENT,
    NOT_STARTED,
    OPTION,
    REPAIRED,
    Round,
    Run,
    Served,
)
from vllm_safe_sampler.doctor.served.switches import PREFIX_CACHE, SPECULATION, SWITCHES, titles

FAULTS = {HEALED: "NaN that a retry healed", REPAIRED: "NaN that was repaired"}


def for_fault(served: Served) -> str:
    if served.cause == NOT_STARTED:
        reason = _one_line(str(served.refusal))
        return f"The model by itself is sound, but it could not be run as served: {reason}"
    first = served.runs[0]
    seen = f"As served: {symptoms(first)}"  # It may end in a path, so no full stop follows.
    if served.cause == OPTION:
        cure = " and ".join(SWITCHES[name].cure for name in served.options)
        blame = (
            f"the fault comes with {titles(served.options)}, and was gone in two runs without"
            if len(served.options) == 1
            else "no one option cures the fault, but it was gone in two runs with all of them off"
        )
        return f"Serve {cure}: {blame}. {seen}"
    if served.cause == INTERMITTENT:
        return (
            "Test the hardware, and serve with --safe-sampler-audit to see how often this happens: "
            f"the fault is intermittent, so no option can be named. {seen}"
        )
    tried = f"remains without {titles(first.on)}" if first.on else "needs none of the options"
    return (
        "Try another --attention-backend, then --kv-cache-dtype auto, then other hardware: "
        f"the fault {tried}. {seen}"
    )


def symptoms(run: Run) -> str:
    """Empty for a run without a fault."""
    seen = []
    if mismatched := [round_ for round_ in run.rounds if round_.mismatches]:
        count = sum(round_.mismatches for round_ in mismatched)
        gap = max(round_.largest_gap or 0 for round_ in mismatched)
        seen.append(f"wrong but finite output in {_count(count, 'request')}, by up to {gap:g} nats")
    faults = Counter(fault for round_ in run.rounds for fault in round_.faults.values())
    seen += [f"{FAULTS.get(it, it)} in {_count(n, 'request')}" for it, n in faults.items()]
    if not faults and Skip.NOT_FINITE in _skips(run.rounds):
        seen.append("NaN in an audit's replay")
    if run.crash:
        seen.append(f"a crash: {_one_line(run.crash)}")
    return "; ".join(seen)


def unchecked(run: Run) -> Iterator[str]:
    """What a run without a fault does not vouch for."""
    rounds = run.rounds
    if run.pools:
        yield "wrong but finite output, since a pooling model cannot be audited"
    else:
        total = sum(round_.num_requests for round_ in rounds)
        if missed := total - sum(round_.matches for round_ in rounds):
            yield f"{missed} of {total} requests, whose audits were skipped{why_skipped(rounds)}"
        if not any(round_.decoded_tokens for round_ in rounds):
            yield "decoding, since no probe had room for a second token"
    if PREFIX_CACHE in run.on and not any(round_.cached_tokens for round_ in rounds):
        yield "the prefix cache, since no probe hit it"
    if SPECULATION in run.on and not any(round_.accepted_tokens for round_ in rounds):
        drafted = any(round_.drafted_tokens for round_ in rounds)
        yield f"speculation, since no draft was {'accepted' if drafted else 'made'}"
    if run.batches and not any(round_.largest_batch > 1 for round_ in rounds):
        yield "batching, since no two probes ran in one step"
    if run.left_out:
        yield f"{', '.join(run.left_out)}, which the doctor leaves out"


def why_skipped(rounds: list[Round]) -> str:
    return f" ({', '.join(reasons)})" if (reasons := _skips(rounds)) else ""


def _skips(rounds: list[Round]) -> list[str]:
    return sorted({reason for round_ in rounds for reason in round_.skipped})


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _one_line(message: str) -> str:
    return "; ".join(line.strip().rstrip(".") for line in message.splitlines() if line.strip())
