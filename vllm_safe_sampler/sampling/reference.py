"""The guard in plain torch: the specification that every kernel is tested against."""

import torch

from vllm_safe_sampler.contract.verdict import Verdict, max_repairable_nans

# Up to here float32 resolves logit / temperature + noise to 1/256, and we round as vLLM does.
# That covers logits up to 655 at vLLM's lowest temperature. At 1e9 the noise is lost altogether.
MAX_SCALED_LOGIT = 2.0**16


def guard(logits: torch.Tensor, flat_is_dead: bool = False) -> torch.Tensor:
    """Judge the model's own logits and repair them in place. Returns int32 verdicts.

    An engine sets `flat_is_dead`: there, a flat row means that the weights are gone.
    """
    overflowed = logits.isposinf().any(dim=-1)
    verdicts, has_candidate = _judge_nans(logits)
    verdicts.masked_fill_(overflowed | ~has_candidate, Verdict.DEAD)
    if flat_is_dead:
        verdicts.masked_fill_(_is_flat(logits), Verdict.DEAD)
    logits.copy_(_repaired(logits, verdicts))
    return verdicts


def recheck(
    logits: torch.Tensor, verdicts: torch.Tensor, masked: torch.Tensor, keep_finite: bool = False
) -> None:
    """Judge the `masked` rows again after masks and processors, updating both in place.

    A verdict only gets worse. Here +inf is healthy: it is how a processor forces a token.
    A row with a forced token or a huge maximum is recentred, so that any sampler can draw from it.
    `keep_finite` spares the huge ones, for callers that compare scores between rows.
    """
    found, has_candidate = _judge_nans(logits)
    found = torch.maximum(found, verdicts)
    starved = torch.where(
        (found == Verdict.HEALTHY.value) | (found == Verdict.EMPTY.value),
        Verdict.EMPTY,
        Verdict.DEAD,
    )
    verdicts.copy_(torch.where(masked, torch.where(has_candidate, found, starved), verdicts))
    repaired = _repaired(logits, verdicts).float()
    top = repaired.amax(dim=-1, keepdim=True)
    far = top.isposinf() if keep_finite else is_huge(top)
    repaired = torch.where(far, recentred(repaired, top), repaired).to(logits.dtype)
    logits.copy_(torch.where(masked[:, None], repaired, logits))


def is_huge(top: torch.Tensor, temperature: float | torch.Tensor = 1.0) -> torch.Tensor:
    """Whether a row with this maximum must be recentred before it is sampled."""
    return top.float().abs() > MAX_SCALED_LOGIT * temperature


def recentred(logits: torch.Tensor, top: torch.Tensor) -> torch.Tensor:
    """The same distribution with its maximum at 0. Tokens at +inf share it equally."""
    return (logits - top).masked_fill(logits == top, 0)


def _judge_nans(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    num_nans = logits.isnan().sum(dim=-1)
    verdicts = torch.where(num_nans > 0, Verdict.DAMAGED, Verdict.HEALTHY).to(torch.int32)
    verdicts.masked_fill_(num_nans > max_repairable_nans(logits.shape[-1]), Verdict.DEAD)
    return verdicts, (logits > -torch.inf).any(dim=-1)


def _is_flat(logits: torch.Tensor) -> torch.Tensor:
    """Whether all candidates have the same logit, and they are more than a few. +0 equals -0.

    NaN and -inf are left out, since some models ban tokens themselves. One that leaves only a few
    may well give them the same logit. "A few" is as many as may be NaN in a damaged row.
    """
    is_candidate = logits > -torch.inf
    top = logits.masked_fill(~is_candidate, -torch.inf).amax(dim=-1, keepdim=True)
    all_tie = ((logits == top) | ~is_candidate).all(dim=-1)
    return all_tie & (is_candidate.sum(dim=-1) > max_repairable_nans(logits.shape[-1]))


def _repaired(logits: torch.Tensor, verdicts: torch.Tensor) -> torch.Tensor:
    # Unusable rows become zeros, so that whatever samples them next still finds a valid id.
    unusable = verdicts[:, None] >= Verdict.EMPTY.value  # torch.compile cannot compare to an enum.
    return logits.masked_fill(logits.isnan(), -torch.inf).masked_fill(unusable, 0)
