"""The guard inside transformers' decoding loops. No step makes the host wait for the device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from transformers import InfNanRemoveLogitsProcessor, StoppingCriteriaList

from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.sampling.kernels import guard, recheck
from vllm_safe_sampler.sampling.memory import as_plain

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_MIN_TEMPERATURE = 1e-20
# Beam search keeps a place that it could not fill at a score of -1e9.
_LOWEST_REAL_SCORE = -1e8
# Stands in for -inf in a whole row, from which beam sampling could not draw.
_BANNED_SCORE = -1e30


class DecodingGuard(ABC):
    """Runs the logits processors of one `generate` call, and remembers the worst verdicts."""

    def __init__(
        self,
        model: Any,
        input_ids: torch.Tensor,
        config: Any,
        masks: list[Processor],
        warpers: list[Processor],
    ) -> None:
        temperature = config.temperature
        if config.do_sample and temperature is not None and temperature < _MIN_TEMPERATURE:
            raise ValueError(f"temperature={temperature} would overflow; use do_sample=False")
        self.model = model
        self.config = config
        # `remove_invalid_values` would make banned tokens look allowed.
        self.masks = [mask for mask in masks if not isinstance(mask, InfNanRemoveLogitsProcessor)]
        self.warpers = warpers
        self.pad_token_id = _pad_token_id(config, model.config.get_text_config().vocab_size)
        num_rows, self.prompt_length = input_ids.shape
        self.every_row = input_ids.new_ones(num_rows, dtype=torch.bool)
        self.running = input_ids.new_ones(num_rows // config.num_beams, dtype=torch.bool)
        self.verdicts = torch.zeros_like(self.running, dtype=torch.int32)
        self.positions = torch.zeros_like(self.verdicts)

    @abstractmethod
    def run(self, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call transformers' `loop` with this guard in place of its logits processors."""

    def conclude(self, sequences: torch.Tensor) -> tuple[list[Verdict], list[int]]:
        """The verdict of each returned sequence, and how many tokens came before its fault."""
        return [Verdict(verdict) for verdict in self.verdicts.tolist()], self.positions.tolist()

    def blank_failed_rows(self, sequences: torch.Tensor) -> None:
        sequences[self.verdicts >= Verdict.EMPTY, self.prompt_length :] = self.pad_token_id

    def _process(
        self, input_ids: torch.Tensor, scores: torch.Tensor, found: torch.Tensor
    ) -> torch.Tensor:
        """Apply every processor to guarded `scores`, updating this step's verdicts in `found`."""
        shape = scores.shape
        if self.masks:
            for mask in self.masks:
                scores = mask(input_ids, scores)
            scores = _repairable(scores, shape)
            # Beams compete by their scores, and torch's softmax recentres a row by itself.
            recheck(scores, found, self.every_row, keep_finite=True)
        if self.warpers:
            for warper in self.warpers:
                scores = warper(input_ids, scores)
            scores = _repairable(scores, shape)
            if self.config.do_sample:  # The temperature can overflow logits that were finite.
                torch.maximum(found, guard(scores), out=found)
        return scores

    def _record(self, found: torch.Tensor, goes_on: torch.Tensor) -> None:
        self.verdicts = torch.maximum(self.verdicts, found * self.running)
        self.running = self.running & goes_on
        self.positions += self.running


class TokenGuard(DecodingGuard):
    """Sampling and greedy search, where each row is a sequence."""

    def run(self, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        stopping_criteria = _EndFailedRows(kwargs["stopping_criteria"], self)
        kwargs.update(logits_processor=self._step, stopping_criteria=stopping_criteria)
        return loop(self.model, *args, **kwargs)

    def _step(self, input_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        logits = _repairable(logits, logits.shape)
        if self.config.output_logits:  # The caller wants them as the model made them.
            logits = logits.clone()
        found = guard(logits)
        scores = self._process(input_ids, logits, found)
        self._record(found, found < Verdict.EMPTY)
        unusable = torch.maximum(found, self.verdicts) >= Verdict.EMPTY
        scores[:, self.pad_token_id].masked_fill_(unusable, torch.finfo(scores.dtype).max)
        return scores


class _EndFailedRows(StoppingCriteriaList):
    def __init__(self, criteria: StoppingCriteriaList, token_guard: TokenGuard) -> None:
        super().__init__(criteria)
        self.guard = token_guard

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        # A finished row stays in the batch, and what the model makes of its padding is no fault.
        self.guard.running = self.guard.running & ~super().__call__(*args, **kwargs)
        return ~self.guard.running


class BeamGuard(DecodingGuard):
    """Beam search, where each row is a beam and a verdict belongs to the whole prompt.

    A dead beam fails its prompt, since it might have been the best. An empty beam only drops
    out: that is how constraints steer the search.
    """

    def run(self, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.is_real = self.every_row.view(-1, self.config.num_beams)
        kwargs["logits_processor"] = self._step
        return loop(_WatchedBeamSearch(self.model, self), *args, **kwargs)

    def judge_model(self, logits: torch.Tensor) -> torch.Tensor:
        """Returns them repaired, and in float32 as the search takes them."""
        logits = _repairable(logits, logits.shape)
        self.found = guard(logits).to(self.verdicts.device)
        return logits

    def _step(self, input_ids: torch.Tensor, log_probs: torch.Tensor) -> torch.Tensor:
        scores = self._process(input_ids, log_probs, self.found)
        beams = self.found.view_as(self.is_real)
        unusable = beams >= Verdict.EMPTY
        worst = (beams * (self.is_real & (beams != Verdict.EMPTY))).amax(dim=1)
        # With no beam left the search is over, and it failed only if nothing had finished.
        self._record(worst, (worst != Verdict.DEAD) & (self.is_real & ~unusable).any(dim=1))
        return scores.add_(unusable.view(-1, 1) * _BANNED_SCORE)

    def watch_search(self, can_improve: torch.Tensor, search: dict[str, Any]) -> torch.Tensor:
        """Note which beams are real. Returns the prompts whose search goes on."""
        self.search = search
        self.is_real = search["running_beam_scores"] > _LOWEST_REAL_SCORE
        self.running = self.running & can_improve[:, 0]
        if self.config.early_stopping is True:
            self.running &= ~search["is_sent_finished"].all(dim=1)
        return self.running[:, None]

    def conclude(self, sequences: torch.Tensor) -> tuple[list[Verdict], list[int]]:
        length = self.search["cur_len"] - self.prompt_length
        lowest = _LOWEST_REAL_SCORE / max(1, length**self.config.length_penalty)
        is_answer = self.search["is_sent_finished"] & (self.search["beam_scores"] > lowest)
        returned = self.config.num_return_sequences
        unfilled = torch.where(is_answer[:, :returned], Verdict.HEALTHY, Verdict.EMPTY)
        self.verdicts = torch.maximum(self.verdicts[:, None], unfilled).flatten()
        self.positions = self.positions.repeat_interleave(returned)
        self.blank_failed_rows(sequences)
        return super().conclude(sequences)


class _WatchedBeamSearch(wrapt.CallableObjectProxy):
    """The model, as one beam search sees it. Other threads keep the model itself."""

    def __init__(self, model: Any, beam_guard: BeamGuard) -> None:
        super().__init__(model)
        self._self_guard = beam_guard

    def _update_model_kwargs_for_generation(self, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        # The last stop before a log-softmax spreads one NaN over its whole row.
        outputs.logits = self._self_guard.judge_model(outputs.logits[:, -1])[:, None]
        return self.__wrapped__._update_model_kwargs_for_generation(outputs, *args, **kwargs)

    def _check_early_stop_heuristic(self, **search: Any) -> torch.Tensor:
        can_improve = self.__wrapped__._check_early_stop_heuristic(**search)
        return self._self_guard.watch_search(can_improve, search)


def _repairable(scores: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """What a model or a processor returned, as float32 rows that each have their own memory."""
    scores = as_plain("logits", scores)
    if scores.shape != shape:  # The kernels write one verdict for each row.
        raise ValueError(f"a logits processor turned shape {list(shape)} into {list(scores.shape)}")
    return scores.float().contiguous()


def _pad_token_id(config: Any, vocab_size: int) -> int:
    for tokens in (config._pad_token_tensor, config._eos_token_tensor):
        if tokens is not None and 0 <= (token := int(tokens.flatten()[0])) < vocab_size:
            return token
    raise ValueError("the guard needs a pad_token_id or eos_token_id to end a failed sequence")
