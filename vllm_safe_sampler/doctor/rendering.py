"""From request bodies to prompts and sampling parameters, by the server's own code."""

import argparse
from typing import NamedTuple

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.exceptions import VLLMClientError
from vllm.inputs import EngineInput
from vllm.lora.request import LoRARequest
from vllm.pooling_params import PoolingParams
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_safe_sampler.attach import doctor_releases
from vllm_safe_sampler.doctor.results import CannotRunError, Probe, describe


class Rendered(NamedTuple):
    name: str
    prompt: EngineInput
    params: SamplingParams | PoolingParams
    adapter: LoRARequest | None


def parse_body(probe: Probe) -> ChatCompletionRequest | CompletionRequest:
    request_class = ChatCompletionRequest if "messages" in probe.body else CompletionRequest
    try:
        return request_class.model_validate(probe.body)
    except Exception as error:
        raise CannotRunError(f"the request is not valid: {describe(error)}") from error


class Renderer:
    def __init__(self, engine: LLMEngine, args: argparse.Namespace) -> None:
        self._model_config = engine.model_config
        self._adapters = {
            lora.name: LoRARequest(lora.name, number, lora.path)
            for number, lora in enumerate(args.lora_modules or (), start=1)
        }
        self._online = OnlineRenderer(
            engine.model_config,
            engine.renderer,
            request_logger=None,
            enable_auto_tools=args.enable_auto_tool_choice,
            tool_parser=args.tool_call_parser,
            **doctor_releases.configure_chat(engine.renderer, args),
        )

    async def render(self, probe: Probe) -> list[Rendered]:
        """One for each of the body's prompts."""
        try:
            return await self._render(probe)
        except (ValueError, VLLMClientError) as error:
            raise CannotRunError(f"a server would refuse the {probe.name}: {error}") from error

    async def _render(self, probe: Probe) -> list[Rendered]:
        request = parse_body(probe)
        if is_chat := isinstance(request, ChatCompletionRequest):
            prompts = await self._online.render_chat(request)
        else:
            prompts = await self._online.render_completion(request)
        if refusal := getattr(prompts, "error", None):
            raise ValueError(refusal.message)
        prompts = prompts[1] if is_chat else prompts
        return [
            Rendered(
                probe.name if len(prompts) == 1 else f"{probe.name} {number}",
                prompt,
                self._params(request, prompt, probe.max_tokens),
                self._adapters.get(request.model),
            )
            for number, prompt in enumerate(prompts, start=1)
        ]

    def _params(
        self,
        request: ChatCompletionRequest | CompletionRequest,
        prompt: EngineInput,
        asked: int | None,
    ) -> SamplingParams:
        defaults = self._model_config.get_diff_sampling_param()
        asked = asked or getattr(request, "max_completion_tokens", None) or request.max_tokens
        length = len(prompt.get("decoder_prompt", prompt)["prompt_token_ids"])
        max_tokens = get_max_tokens(self._model_config.max_model_len, asked, length, defaults)
        request = request.model_copy(update={"n": 1, "seed": request.seed or 0})
        params = request.to_sampling_params(max_tokens, defaults)
        params.output_kind = RequestOutputKind.CUMULATIVE
        return params
