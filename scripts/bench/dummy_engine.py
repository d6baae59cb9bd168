"""vLLM's engine on random weights, in a process of its own. It needs no checkpoint."""

import contextlib
import json
import multiprocessing
import os
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from scripts.harness import engine_options
from vllm_safe_sampler import settings

MAX_MODEL_LEN = 128
_BLOCK_SIZE = 16


class Shape(NamedTuple):
    """Of a Qwen3 model, in the words of its config.json."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int = 8
    head_dim: int = 128
    vocab_size: int = 151_936

    def weight_bytes(self) -> int:
        attention = 2 * self.head_dim * (self.num_attention_heads + self.num_key_value_heads)
        layer = attention + 3 * self.intermediate_size
        return 2 * self.hidden_size * (self.num_hidden_layers * layer + 2 * self.vocab_size)

    def cache_bytes(self, num_requests: int) -> int:
        num_tokens = num_requests * MAX_MODEL_LEN + _BLOCK_SIZE  # vLLM keeps one block back.
        return 4 * num_tokens * self.num_hidden_layers * self.num_key_value_heads * self.head_dim


SHAPES = {"0.6B": Shape(1024, 3072, 28, 16), "8B": Shape(4096, 12_288, 36, 32)}
SHRUNKEN = Shape(64, 128, 1, 2, num_key_value_heads=2, head_dim=32, vocab_size=512)


class DummyEngine:
    """Starts in the background, so that several can start at once."""

    def __init__(self, process: ProcessPoolExecutor, started: Future) -> None:
        self._process, self._started = process, started

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs `function(llm, *args)` beside the engine."""
        self._started.result()
        return self._process.submit(_call, function, *args).result()


@contextlib.contextmanager
def dummy_engine(
    shape: Shape, num_requests: int, options: Namespace, variables: dict[str, str], **keywords: Any
) -> Iterator[DummyEngine]:
    variables = {
        **engine_options.OFFLINE,
        "VLLM_LOGGING_LEVEL": "WARNING",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # As on a GPU, also in a rehearsal.
        settings.NO_GPU: str(int(options.device != "cuda")),
        settings.POLICY: settings.Policy.REPAIR.value,
        settings.AUDIT: "0",
        settings.FLOAT16: "0",
        **variables,
    }
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as process:
        # The real 0.6B ties its head. With random weights, it would then repeat one token.
        config = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", **shape._asdict()}
        config |= {"dtype": "bfloat16", "tie_word_embeddings": False}
        Path(folder, "config.json").write_text(json.dumps(config))
        defaults = {
            "dtype": "auto" if options.device == "cuda" else "bfloat16",
            "load_format": "dummy",
            "max_model_len": MAX_MODEL_LEN,
            "max_num_seqs": num_requests,
            "max_num_batched_tokens": 2048,
            "kv_cache_memory_bytes": shape.cache_bytes(num_requests),
            "gpu_memory_utilization": 0.01,  # Else vLLM refuses to share the GPU.
            "worker_extension_cls": "bench.random_weights.RandomWeights",
        }
        with mock.patch.dict(os.environ, variables):  # The first call starts the process.
            started = process.submit(_start, folder, defaults, options.engine_options, keywords)
        try:
            yield DummyEngine(process, started)
        finally:
            if started.exception() is None:
                process.submit(_stop)


_llm: Any = None  # In the engine's own process.


def _start(folder: str, defaults: dict, users_options: list[str], keywords: dict) -> None:
    global _llm
    from vllm import LLM

    from scripts.harness.tiny import save_tokenizer

    save_tokenizer(folder)  # Unused, but without one vLLM logs a traceback as it starts.
    _llm = LLM(folder, **defaults | engine_options.as_keywords(users_options) | keywords)
    _llm.collective_rpc("randomise_weights")


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(_llm, *args)


def _stop() -> None:
    _llm.llm_engine.engine_core.shutdown()
