"""What the patched engines run gives the reference's results."""

import pytest
import torch

from patches.host_support import divide_by_temperature, judge_processed
from tests.sampling.backends import DTYPES, faulty_logits
from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.sampling.reference import recheck


@pytest.mark.parametrize("before", Verdict)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_processed_logits_are_judged_by_the_reference(before, dtype):
    torch.manual_seed(0)
    for row in faulty_logits(300, dtype).split(1):
        expected, verdicts = row.clone(), torch.tensor([before], dtype=torch.int32)
        recheck(expected, verdicts, torch.tensor([True]))
        assert judge_processed(row, [before]) == verdicts.tolist()
        assert torch.equal(row, expected)


@pytest.mark.parametrize("temperature", [torch.nan, torch.inf, 1e300, 1e-300])
def test_no_temperature_is_blamed_on_the_model(temperature):
    logits = divide_by_temperature(torch.tensor([[1, 2, -torch.inf, -torch.inf]]), temperature)
    assert judge_processed(logits, [Verdict.HEALTHY]) in ([Verdict.HEALTHY], [Verdict.EMPTY])


def test_only_huge_rows_are_recentred_before_the_division():
    logits = torch.tensor([[1.0, 2.0], [2.0**23, 2.0**23 + 1]])
    assert divide_by_temperature(logits, 0.5).tolist() == [[2, 4], [-2, 0]]
