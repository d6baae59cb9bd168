"""What became of a case, and whether that is right beside stock vLLM's outcome."""

import math
import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

SERVED, REFUSED, FAILED, DEAD = "served", "refused", "failed without a cause", "engine dead"


class Outcome(NamedTuple):
    kind: str
    detail: object = None  # The answer, or the error's message.


def faults(cases, outcomes):
    return [
        f"{outcome.kind}: {case}: {outcome.detail!a:.300}"
        for case, outcome in zip(cases, outcomes, strict=True)
        if outcome.kind not in (SERVED, REFUSED)
    ]


# Our refusals of what stock answers wrongly, or by a guess.
STOCK_IS_WRONG = {
    "stock writes a banned token": "no_allowed_token",
    "stock's beam search drops a constraint": "not supported with use_beam_search",
    "stock takes a NaN bias": "logit_bias must not hold NaN",
    "past the limit on nesting": "may nest at most",
    "stock writes outside the row": "outside the model's vocabulary|a word without tokens",
}
# Offline, stock uses these unchecked as long as the engine is in the caller's process.
NO_CLEAR_MEANING = "has the wrong type"


def compare(cases, ours, stock, ask_again):
    """Counts, and the cases where stock's right answer is not ours.

    `ask_again(case)` gives more of stock's outcomes: an unseeded case has no one answer.
    """
    counts, differences = Counter(), []
    for case, our, their in zip(cases, ours, stock, strict=True):
        if their is None:
            verdict = "not sent to stock"
        elif their.kind != SERVED:
            verdict = f"stock: {their.kind}"
        elif our == their:
            verdict = "same answer"
        elif our.kind != SERVED:
            verdict = _reason_to_refuse(case, our.detail, ask_again)
        elif _overflows(case):
            verdict = "stock's penalty overflows"
        else:
            verdict = "unseeded" if any(it != their for it in ask_again(case)) else None
        counts[verdict or "different answer"] += 1
        if verdict is None:
            differences.append(f"differs: {case}: ours {our!a:.300}, stock's {their!a:.200}")
    return counts, differences


def _reason_to_refuse(case, message, ask_again):
    if case.route == "offline" and NO_CLEAR_MEANING in message:
        return "stock takes a value of the wrong type"
    for reason, pattern in STOCK_IS_WRONG.items():
        if re.search(pattern, message):
            return reason
    if case.set_afterwards and ask_again(replace(case, set_afterwards=False))[0].kind == REFUSED:
        return "stock refuses it on construction"
    return None


def _overflows(case):
    penalties = (v for name, v in case.changes.items() if name.endswith("repetition_penalty"))
    return any(isinstance(it, float) and it > 0 and abs(math.log10(it)) > 37 for it in penalties)
