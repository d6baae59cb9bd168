"""Requests to one engine of the drill's server, and orders to its workers."""

import array
import base64
import contextlib
import json
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from vllm_safe_sampler.check.results import DrillError, NotPlantedError

NUM_TOKENS = 6
Prompt = str | list[int]


@dataclass(frozen=True)
class Reply:
    status: int | None  # None if the server did not answer.
    text: str  # Of the completion, or of the error.
    token_ids: list[int] = field(default_factory=list)
    prompt_ids: list[int] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    mark: dict[str, int] = field(default_factory=dict)
    values: list[float] = field(default_factory=list)  # A pooling model's, flattened.

    def is_error(self, status: int, *words: str) -> bool:
        return self.status == status and all(word in self.text for word in words)

    def __str__(self) -> str:
        if self.status != 200:
            return f"HTTP {self.status} {self.text}" if self.status else f"no answer ({self.text})"
        content = repr(self.text) if self.text.strip() else f"tokens {self.token_ids}"
        return f"HTTP 200 {content}" + (f", marked {json.dumps(self.mark)}" if self.mark else "")


@dataclass(frozen=True)
class Model:
    dtype: str
    is_quantised: bool
    vocab_size: int
    max_model_len: int
    block_size: int
    pools: bool = False

    @property
    def is_exact(self) -> bool:
        """Whether rounding hardly varies with the batch."""
        return self.dtype == "float32" and not self.is_quantised


class Engine:
    """Requests go to one data-parallel engine. vLLM sends orders to all, and the first answers."""

    def __init__(self, http: httpx.Client, rank: int) -> None:
        self._http = http
        self.rank = rank
        ranks = self._order("describe")
        self.model, self.num_ranks = Model(**ranks[0]), len(ranks)

    def complete(self, prompt: Prompt, **params: Any) -> Reply:
        """Greedy, and from a prefix cache of its own unless `cache_salt` is given."""
        body = {
            "prompt": prompt,
            "max_tokens": NUM_TOKENS,
            "temperature": 0,
            "repetition_penalty": 1,  # A checkpoint's generation config may set another.
            "ignore_eos": True,
            "skip_special_tokens": False,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "cache_salt": uuid.uuid4().hex,
            **params,
        }
        return self._post("/v1/completions", body, _completion)

    def pool(self, *prompts: list[int], **params: Any) -> Reply:
        """In base64, which can carry NaN where JSON cannot."""
        body = {"input": prompts, "encoding_format": "base64", "cache_salt": uuid.uuid4().hex}
        return self._post("/pooling", body | params, _pooled)

    def _post(self, route: str, body: dict[str, Any], read: Callable[[Any], Reply]) -> Reply:
        headers = {"X-data-parallel-rank": str(self.rank)}
        if request_id := body.pop("request_id", None):  # Not every route reads it from the body.
            headers["X-Request-Id"] = request_id
        try:
            response = self._http.post(route, json=body, headers=headers)
        except httpx.TransportError as error:
            return Reply(None, str(error) or type(error).__name__)
        if response.status_code == 200:
            return read(response.json())
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return Reply(response.status_code, response.json()["error"]["message"])
        return Reply(response.status_code, response.text)

    def status(self, route: str) -> int | None:
        with contextlib.suppress(httpx.TransportError):
            return self._http.get(route).status_code
        return None

    def audits(self) -> Counter[str]:
        """This engine's so far, by outcome. Empty if the server counts none."""
        try:
            families = text_string_to_metric_families(self._http.get("/metrics").text)
        except httpx.TransportError as error:
            raise DrillError(f"/metrics did not answer: {error}") from error
        return Counter(
            {
                sample.labels["outcome"]: int(sample.value)
                for family in families
                for sample in family.samples
                if sample.name == "safe_sampler_audits_total"
                and sample.labels["engine"] == str(self.rank)
            }
        )

    @contextlib.contextmanager
    def fault(self, order: str, why_not: str, **arguments: Any) -> Iterator[list[Any]]:
        """Yields each rank's answer to an order of `Saboteur`, and afterwards cures the fault."""
        try:
            if not any(answers := self._order(order, **arguments)):
                raise NotPlantedError(why_not)
            yield answers
        except Exception:  # Not on Ctrl-C, which must not wait for a server that hangs.
            self._cure()
            raise
        self._cure()

    def _cure(self) -> None:
        if self.status("/health") == 200:
            self._order("cure")

    def _order(self, order: str, **arguments: Any) -> list[Any]:
        body = {"method": "drill", "args": [order, json.dumps(arguments)]}
        try:
            ranks = self._http.post("/collective_rpc", json=body).raise_for_status().json()
        except httpx.HTTPError as error:
            raise DrillError(f"the workers took no order: {error}") from error
        for rank, answer in enumerate(ranks["results"]):
            if "error" in answer:
                raise DrillError(f"{order} failed on rank {rank}: {answer['error']}")
        return [answer["result"] for answer in ranks["results"]]


def _pooled(body: dict[str, Any]) -> Reply:
    values = array.array("f", b"".join(base64.b64decode(item["data"]) for item in body["data"]))
    start = ", ".join(f"{value:.3f}" for value in values[:3])
    text = f"[{start}, ...]" if len(values) > 3 else f"[{start}]"
    return Reply(200, text, mark=body.get("safe_sampler", {}), values=values.tolist())


def _completion(body: dict[str, Any]) -> Reply:
    (choice,) = body["choices"]
    top_logprobs = [
        {int(token.removeprefix("token_id:")): logprob for token, logprob in step.items()}
        for step in (choice.get("logprobs") or {}).get("top_logprobs", [])
    ]
    mark = choice.get("safe_sampler", {})
    return Reply(
        200, choice["text"], choice["token_ids"], choice["prompt_token_ids"], top_logprobs, mark
    )
