"""What a sequence is told when it ends outside our vLLM plugin: in `generate`, or under a patch."""

import torch

from vllm_safe_sampler.contract.verdict import Verdict


def explain(verdict: Verdict, position: int, dtype: torch.dtype) -> str:
    """The error's name, what happened after `position` generated tokens, and what to try."""
    if verdict == Verdict.EMPTY:
        return (
            f"no_allowed_token: the sampling parameters leave no token to choose at output "
            f"position {position}. Relax the constraints, the penalties or the temperature."
        )
    advice = (
        "float16 overflows above 65504: load the model in bfloat16, or in float32 on a GPU "
        "that lacks it."
        if dtype == torch.float16
        else "Check the checkpoint, its quantization and the GPU."
    )
    return (
        f"invalid_logits: the model's logits were NaN or infinite at output position {position}. "
        + advice
    )
