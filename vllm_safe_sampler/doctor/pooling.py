"""The probes of a pooling model, which reads a text and writes none."""

from typing import Any

from vllm.exceptions import VLLMClientError
from vllm.outputs import PoolingRequestOutput
from vllm.pooling_params import PoolingParams
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_safe_sampler.doctor.results import Answer, BadOutput, CannotRunError, Probe, Progress
from vllm_safe_sampler.frontend.outputs import error_of


def texts_of(probe: Probe) -> list[str | list[int]]:
    given: Any = probe.body.get("input", probe.body.get("prompt"))
    texts = given if isinstance(given, list) and not _is_tokens(given) else [given]
    if not texts or not all(isinstance(text, str) or _is_tokens(text) for text in texts):
        raise CannotRunError('a request to a pooling model needs "input": texts or token ids')
    return texts


def _is_tokens(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def run(
    engine: LLMEngine, tried: list[Probe], progress: Progress
) -> dict[str, PoolingRequestOutput]:
    """One at a time, because the tracer cannot tell whose row a pooled vector is."""
    task = engine.model_config.get_pooling_task(engine.get_supported_tasks())
    if task == "plugin":
        raise CannotRunError("this model takes its input from a plugin, and the probes are text")
    outputs = {}
    for done, probe in enumerate(tried):
        progress("Running short and long probes", done / len(tried))
        for number, text in enumerate(texts := texts_of(probe), start=1):
            name = probe.name if len(texts) == 1 else f"{probe.name} {number}"
            token_ids = engine.get_tokenizer().encode(text) if isinstance(text, str) else text
            prompt = {"type": "token", "prompt_token_ids": token_ids}
            try:
                request_id = engine.add_request(name, prompt, PoolingParams(task=task))
            except (ValueError, VLLMClientError) as error:
                raise CannotRunError(f"a server would refuse the {name}: {error}") from error
            while engine.has_unfinished_requests():
                for finished in engine.step():
                    outputs[request_id] = finished
    return outputs


def answer(output: PoolingRequestOutput, first_bad: BadOutput | None) -> Answer:
    error = error_of(output.outputs)
    return Answer(
        probe=output.request_id,
        prompt_length=len(output.prompt_token_ids),
        token_ids=[],
        text="",
        error=error,
        healed=bool(getattr(output.outputs, "safe_sampler", None) and not error),
        loop_length=None,
        first_bad_output=first_bad,
    )
