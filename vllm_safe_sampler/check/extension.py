"""The worker extension that plants the faults. Only the drill's own server loads it."""

import functools
import json
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from vllm_safe_sampler.check import weights

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
    from vllm.v1.core.sched.output import SchedulerOutput


class DrillExtension:
    """vLLM makes this a base of its worker, and calls no constructor."""

    vllm_config: "VllmConfig"
    get_model: Callable[[], torch.nn.Module]
    execute_model: Callable[..., Any]

    def drill(self, order: str, arguments: str) -> dict[str, Any]:
        """/collective_rpc takes only strings, and returns only dicts and lists unchanged."""
        if "saboteur" not in vars(self):
            self.saboteur = Saboteur(self)
        try:
            return {"result": getattr(self.saboteur, order)(**json.loads(arguments))}
        except Exception as error:
            # If one rank raises, the executor leaves the others' answers in their queues.
            return {"error": f"{type(error).__name__}: {error}"}


class Saboteur:
    """One rank's share of each fault. An order returns something true if it wrote on this rank."""

    def __init__(self, worker: DrillExtension) -> None:
        self._worker = worker
        self._config = worker.vllm_config
        self._cures = ExitStack()

    def describe(self) -> dict[str, Any]:
        model, cache = self._config.model_config, self._config.cache_config
        return {
            "dtype": str(model.dtype).removeprefix("torch."),
            "is_quantised": model.quantization is not None,
            "vocab_size": model.get_vocab_size(),
            "max_model_len": model.max_model_len,
            "block_size": cache.block_size,
            "pools": model.runner_type == "pooling",
        }

    def spoil_prompt(self, request_id: str, token_ids: list[int], value: str, once: bool) -> bool:
        """Overwrites these tokens' embeddings in the steps that run this request, or in its first.

        The model's own kernels then write NaN to the KV cache, whatever its layout. vLLM computes
        logits after `execute_model` has returned, so a head with tied weights never sees the fault.
        """
        rows = [row for table in self._embeddings for row in weights.token_rows(table, token_ids)]
        worker, execute_model = self._worker, self._worker.execute_model
        is_armed = True

        def execute_with_fault(step: "SchedulerOutput", *args: Any, **kwargs: Any) -> Any:
            nonlocal is_armed
            # vLLM adds a prefix and a suffix to the id that a client gives.
            if not (is_armed and any(request_id in name for name in step.num_scheduled_tokens)):
                return execute_model(step, *args, **kwargs)
            is_armed = not once
            overwrite = weights.Overwrite(rows, float(value))
            try:
                return execute_model(step, *args, **kwargs)
            finally:
                overwrite.undo()

        worker.execute_model = execute_with_fault
        self._cures.callback(setattr, worker, "execute_model", execute_model)
        return bool(rows)

    def spoil_few_logits(self, token_id: int) -> list[int]:
        if self._head is None:
            return []
        dtype = self._config.model_config.dtype
        overwrite, spoiled = weights.spoil_few_logits(self._head, token_id, dtype)
        self._cures.callback(overwrite.undo)
        return spoiled

    def spoil_all_logits(self) -> bool:
        return self._head is not None and self._spoil_column(self._head)

    def spoil_all_prompts(self) -> bool:
        """For a pooling model, which may have no head."""
        return bool(self._embeddings) and self._spoil_column(self._embeddings[0])

    def cure(self) -> None:
        self._cures.close()

    def _spoil_column(self, table: "VocabParallelEmbedding") -> bool:
        overwrite, worked = weights.spoil_all_logits(table, self._config.model_config.dtype)
        self._cures.callback(overwrite.undo)
        return worked

    @functools.cached_property
    def _embeddings(self) -> list["VocabParallelEmbedding"]:
        return self._token_tables(heads=False)

    @functools.cached_property
    def _head(self) -> "VocabParallelEmbedding | None":
        from vllm.distributed import get_pp_group

        # Some models with tied weights have no head, and compute logits with their embedding.
        tables = self._token_tables(heads=True) or self._embeddings
        return tables[0] if tables and get_pp_group().is_last_rank else None

    def _token_tables(self, heads: bool) -> list["VocabParallelEmbedding"]:
        # Not at import: vLLM resolves the extension before the worker has set its platform up.
        from vllm.model_executor.layers import vocab_parallel_embedding as layers

        tables = [
            module
            for module in self._worker.get_model().modules()
            if isinstance(module, layers.VocabParallelEmbedding)
            and isinstance(module, layers.ParallelLMHead) == heads
        ]
        # Smaller ones hold positions, or the codes of another modality.
        size = max((table.org_vocab_size for table in tables), default=0)
        return [table for table in tables if table.org_vocab_size == size]
