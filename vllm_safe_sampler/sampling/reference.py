"""The guard in plain torch: the specification that every kernel is tested against."""

import torch

from vllm_safe_sampler.contract.verdict import Verdict, max_repairable_nans


def guard(logits: torch.Tensor) -> torch.Tensor:
    """Judge the model's own logits and repair them in place. Returns int32 verdicts."""
    overflowed = logits.isposinf().any(dim=-1)
    verdicts, has_candidate = _judge_nans(logits)
    verdicts.masked_fill_(overflowed | ~has_candidate, Verdict.DEAD)
    logits.copy_(_repaired(logits, verdicts))
    return verdicts


def recheck(logits: torch.Tensor, verdicts: torch.Tensor, masked: torch.Tensor) -> None:
    """Judge the `masked` rows again after masks and processors, updating both in place.

    A verdict only gets worse. Here +inf is healthy: it is how a processor forces a token.
    """
    found, has_candidate = _judge_nans(logits)
    found = torch.maximum(found, verdicts)
    starved = torch.where(
        (found == Verdict.HEALTHY) | (found == Verdict.EMPTY), Verdict.EMPTY, Verdict.DEAD
    )
    verdicts.copy_(torch.where(masked, torch.where(has_candidate, found, starved), verdicts))
    logits.copy_(torch.where(masked[:, None], _repaired(logits, verdicts), logits))


def _judge_nans(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    num_nans = logits.isnan().sum(dim=-1)
    verdicts = torch.where(num_nans > 0, Verdict.DAMAGED, Verdict.HEALTHY).to(torch.int32)
    verdicts.masked_fill_(num_nans > max_repairable_nans(logits.shape[-1]), Verdict.DEAD)
    return verdicts, (logits > -torch.inf).any(dim=-1)


def _repaired(logits: torch.Tensor, verdicts: torch.Tensor) -> torch.Tensor:
    # Unusable rows become zeros, so that whatever samples them next still finds a valid id.
    unusable = verdicts[:, None] >= Verdict.EMPTY
    return logits.masked_fill(logits.isnan(), -torch.inf).masked_fill(unusable, 0)
