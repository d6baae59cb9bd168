"""What a sequence is told when it ends outside our vLLM plugin: in `generate`, or under a patch."""

import torch

from vllm_safe_sampler.contract.messages import (
    model_fault,
    no_allowed_token,
    position_name,
    wider_dtype,
)
from vllm_safe_sampler.contract.verdict import Verdict


def explain(verdict: Verdict, position: int, dtype: torch.dtype) -> str:
    """The error's name, what happened after `position` generated tokens, and what to try."""
    where = position_name(position, prompt_length=0)
    if verdict == Verdict.EMPTY:
        return no_allowed_token(where, constraints=[])
    advice = "Check the checkpoint, its quantization and the GPU."
    if wider := wider_dtype(dtype, has_bfloat16=True):
        advice = (
            f"float16 overflows above 65504: load the model in {wider}, or in "
            f"{wider_dtype(dtype, has_bfloat16=False)} on a GPU that lacks it."
        )
    return f"{model_fault(where)}. {advice}"
