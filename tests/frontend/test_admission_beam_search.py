"""Every request model that offers beam search obeys a constraint or refuses it."""

import io

import pytest
from fastapi import UploadFile
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.speech_to_text.transcription.protocol import TranscriptionRequest
from vllm.entrypoints.speech_to_text.translation.protocol import TranslationRequest
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import BeamSearchParams

from vllm_safe_sampler.attach import hooks

AUDIO = {"file": UploadFile(io.BytesIO())}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
BODIES = {
    CompletionRequest: {"prompt": "hi"},
    ChatCompletionRequest: {"messages": [{"role": "user", "content": "hi"}], "tools": TOOLS},
    TranscriptionRequest: AUDIO,
    TranslationRequest: AUDIO,
}
# A value that constrains, and one that does not.
VALUES = {
    "structured_outputs": ({"regex": "[0-9]{3}"}, None),
    "response_format": ({"type": "json_object"}, {"type": "text"}),
    "tool_choice": ("required", "auto"),
    "allowed_token_ids": ([5], None),
    "bad_words": (["a"], []),
    "logit_bias": ({"5": -100}, {"5": 0}),
    "stop": ("a", []),
    "stop_token_ids": ([5], []),
    "ignore_eos": (True, False),
    "min_tokens": (1, 0),
    "presence_penalty": (1, 0),
    "frequency_penalty": (1, 0),
    "repetition_penalty": (1.2, 1),
    "repetition_detection": ({"max_pattern_size": 1, "min_count": 2}, {}),
    "thinking_token_budget": (0, -1),
    "vllm_xargs": ({"a": 1}, {}),
}
OBEYED = {"allowed_token_ids", "ignore_eos"} & set(
    BeamSearchParams.__struct_fields__
)  # On text routes.
FIELDS = [
    pytest.param(model, name, id=f"{model.__name__}.{name}")
    for model, body in BODIES.items()
    for name in VALUES
    if name in model.model_fields and (name, body) != ("response_format", AUDIO)
]


def beam_params(model, **fields):
    hooks.arm()
    return model(**BODIES[model], **fields, use_beam_search=True).to_beam_search_params(3, {})


@pytest.mark.parametrize(("model", "name"), FIELDS)
def test_a_constraint_is_obeyed_or_refused(model, name):
    constraining, neutral = VALUES[name]
    assert beam_params(model, **{name: neutral}).max_tokens == 3
    if name in OBEYED and BODIES[model] is not AUDIO:
        assert getattr(beam_params(model, **{name: constraining}), name) == constraining
    else:
        with pytest.raises(VLLMValidationError) as caught:
            beam_params(model, **{name: constraining})
        assert caught.value.parameter == name


@pytest.mark.parametrize("model", BODIES)
def test_the_settings_of_a_random_draw_are_no_constraints(model):
    assert beam_params(model, n=2, top_p=0.9, top_k=5, min_p=0.1, seed=1).beam_width == 2
