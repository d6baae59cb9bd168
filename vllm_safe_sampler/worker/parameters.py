"""What a request's sampling parameters will do on a worker."""

import math
import operator
from itertools import chain

from vllm.sampling_params import SamplingParams

# These start no logits processor. Any other field that is set is taken to, so a new one is safe.
_PLAIN_FIELDS = """
    n temperature top_p top_k min_p seed watermarking max_tokens stop stop_token_ids ignore_eos
    logprobs prompt_logprobs prompt_logprob_token_ids prompt_logprob_start logprob_token_ids
    flat_logprobs detokenize skip_special_tokens spaces_between_special_tokens output_kind
    include_stop_str_in_output stream_interval skip_clone output_text_buffer_length extra_args
    structured_outputs skip_reading_prefix_cache repetition_detection routed_experts_prompt_start
    _eos_token_id _all_stop_token_ids _stop_token_ids_set _watermarking_skipped
    _detokenize_logprobs
"""
_processor_fields = operator.attrgetter(
    *set(SamplingParams.__struct_fields__).difference(_PLAIN_FIELDS.split())
)
_NO_PROCESSOR = _processor_fields(SamplingParams())


def starts_processors(params: SamplingParams) -> bool:
    return _processor_fields(params) != _NO_PROCESSOR


def require_usable(params: SamplingParams, vocab_size: int) -> None:
    """Raises as a request is taken on, for values that vLLM would trip over later in the step.

    By then no one request could be blamed. Admission has ruled them all out, where it runs.
    """
    for count in params.logprobs, params.prompt_logprobs:
        if count is not None and operator.index(count) > vocab_size:
            raise ValueError("more logprobs than tokens")
    # Kernels write to these unchecked: one past the row lands in a neighbour's logits.
    token_ids = [
        *(params.allowed_token_ids or ()),
        *(params.logit_bias or ()),
        *chain.from_iterable(params.bad_words_token_ids or ()),
        *(params.all_stop_token_ids if params.min_tokens else ()),
    ]
    if token_ids and not 0 <= min(token_ids) <= max(map(operator.index, token_ids)) < vocab_size:
        raise IndexError("a token outside the vocabulary")
    # These would spoil the row, and the model would get the blame.
    penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
    scales = params.temperature, *penalties, *(params.logit_bias or {}).values()
    if any(map(math.isnan, scales)):
        raise ValueError("NaN")
    if not isinstance(params.extra_args, dict | None):
        raise TypeError("no dict")
