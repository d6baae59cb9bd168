"""On a worker: watches the output of every module, in every step."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from vllm_safe_sampler.doctor.patches import Patches
from vllm_safe_sampler.doctor.results import BadOutput, Layer

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch

_LAYER = re.compile(r".*?\.\d+(?=\.|$)")


class Sighting(NamedTuple):
    when: tuple[int, int, int]  # Step, pipeline stage and call: comparable between ranks.
    output: BadOutput


class Tracer:
    def __init__(self, model: torch.nn.Module, dtype: torch.dtype, rank: int, stage: int) -> None:
        self.sightings: dict[str, Sighting] = {}  # The first for each request.
        self.layers: dict[str, Layer] = {}
        self._dtype, self._rank, self._stage = dtype, rank, stage
        self._batch: InputBatch | None = None
        self._step = self._call = 0
        # -inf is an overflow if NaN follows in the same step, and a mask if none does.
        self._minus_infs: dict[str, dict[str, Sighting]] = {}
        self._masks: set[str] = set()
        self._overflowed = False
        self._running = [""]
        self._patches = Patches()
        names = defaultdict(list)
        for name, module in model.named_modules(remove_duplicate=False):
            names[module].append(name)
        del names[model]
        for module, aliases in names.items():
            # Not a forward hook: vLLM calls the `forward` of some modules directly.
            self._patches.replace(module, "forward", self._traced(module, aliases))

    def stop(self) -> None:
        self._patches.close()

    def follow(
        self, prepare_inputs: Callable[..., "InputBatch"], *args: Any, **kwargs: Any
    ) -> "InputBatch":
        """Wraps the runner's method, to learn whose token each row of this step is."""
        if not self._overflowed:
            self._masks.update(self._minus_infs)
        self._minus_infs, self._overflowed = {}, False
        self._step, self._call = self._step + 1, 0
        self._batch = prepare_inputs(*args, **kwargs)
        return self._batch

    def _traced(self, module: torch.nn.Module, aliases: list[str]) -> Callable[..., Any]:
        forward = module.forward

        @functools.wraps(forward)
        def traced(*args: Any, **kwargs: Any) -> Any:
            # Layers share some modules, such as the rotary embedding: name it after its caller.
            caller = f"{self._running[-1]}."
            name = next((alias for alias in aliases if alias.startswith(caller)), aliases[0])
            self._running.append(name)
            output = forward(*args, **kwargs)
            self._running.pop()
            self._observe(name, module, output)
            return output

        return traced

    def _observe(self, name: str, module: torch.nn.Module, output: object) -> None:
        if self._batch is None:
            return
        self._call += 1
        for tensor in tree_leaves(output):
            if not (torch.is_tensor(tensor) and tensor.is_floating_point()):
                continue
            if tensor.itemsize == 1 or not tensor.numel():
                continue
            low, high = torch.stack(tensor.aminmax()).tolist()
            is_finite = high < math.inf  # But for -inf, that is. NaN makes both ends NaN.
            if not (is_finite and low > -math.inf):
                self._note(name, module, tensor, only_minus_inf=is_finite)
                low, high = 0, tensor.nan_to_num(0, 0, 0).abs().amax().item()
            self._measure(name, module, tensor.dtype, max(-low, high), is_finite)

    def _measure(
        self, name: str, module: torch.nn.Module, dtype: torch.dtype, peak: float, is_finite: bool
    ) -> None:
        if match := _LAYER.match(name):
            layer = match.group()
        elif any(isinstance(child, torch.nn.ModuleList) for child in module.modules()):
            return  # It holds the layers, and only passes on what they gave.
        else:
            layer = name
        if dtype != self._dtype:
            peak = 0  # What a model keeps in float32 on purpose has another limit.
        headroom = torch.finfo(self._dtype).max / peak if peak else None
        keep_highest(self.layers, Layer(layer, peak, name, headroom, is_finite))

    def _note(
        self, name: str, module: torch.nn.Module, tensor: torch.Tensor, only_minus_inf: bool
    ) -> None:
        if only_minus_inf and name in self._masks:
            return
        found = {}
        for request, (position, values) in self._first_bad_rows(tensor).items():
            kinds = bool(values.isnan().any()), bool(values.isinf().any())
            output = BadOutput(name, type(module).__name__, [self._rank], position, *kinds)
            found[request] = Sighting((self._step, self._stage, self._call), output)
        if only_minus_inf:
            self._minus_infs.setdefault(name, found)
            return
        self._overflowed = True
        for request, sighting in found.items():
            earlier = (seen[request] for seen in self._minus_infs.values() if request in seen)
            self.sightings.setdefault(request, next(earlier, sighting))

    def _first_bad_rows(self, tensor: torch.Tensor) -> dict[str, tuple[int | None, torch.Tensor]]:
        """For each request that has one: the token's position, and its part of the tensor."""
        batch = self._batch
        assert batch is not None
        if batch.num_tokens_after_padding in tensor.shape[:-1]:
            tokens = torch.arange(batch.num_tokens)
            rows = tensor.movedim(tensor.shape.index(batch.num_tokens_after_padding), 0)
        elif tensor.shape[:-1] == batch.logits_indices.shape:
            tokens, rows = batch.logits_indices.cpu(), tensor
        else:  # As the patches of an image.
            return dict.fromkeys(batch.req_ids, (None, tensor))
        is_bad = ~rows[: len(tokens)].isfinite().flatten(1).all(dim=1).cpu()
        found: dict[str, tuple[int | None, torch.Tensor]] = {}
        bounds = batch.query_start_loc_np.tolist()
        for request, start, stop in zip(batch.req_ids, bounds, bounds[1:], strict=False):
            if bad := (is_bad & (tokens >= start) & (tokens < stop)).nonzero()[:1, 0].tolist():
                found[request] = int(batch.positions[tokens[bad[0]]]), rows[bad[0]]
        return found


def keep_highest(layers: dict[str, Layer], seen: Layer) -> None:
    known = layers.setdefault(seen.name, seen)
    best = seen if seen.peak > known.peak else known
    is_finite = seen.is_finite and known.is_finite
    layers[seen.name] = Layer(best.name, best.peak, best.module, best.headroom, is_finite)
