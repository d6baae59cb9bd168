"""Plants faults in running workers. Ray nodes get this folder, and only this, on their path."""

import gc
import itertools
import json
import random
from unittest import mock

import torch
from safetensors.torch import load_file
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform

MAX_TOKENS_IN_A_STEP = 1 << 16


def not_canaries(req_ids):
    """Their indices. An earlier failure's canary must not take a one-off that a test plants."""
    return [index for index, name in enumerate(req_ids) if "canary" not in name]


def nan_marks(layer):
    """One flag for each token of a step. The layer's next pass spoils those tokens' values.

    The flags live on the device, so that a replayed CUDA graph reads them too.
    """
    if "nan_marks" not in vars(layer):
        device = current_platform.device_type
        marks = layer.nan_marks = torch.zeros(MAX_TOKENS_IN_A_STEP, dtype=torch.bool, device=device)

        def forward(query, key, value, *args, **kwargs):
            value.masked_fill_(marks[: value.shape[0]].view(-1, *[1] * (value.ndim - 1)), torch.nan)
            marks.zero_()
            return type(layer).forward(layer, query, key, value, *args, **kwargs)

        layer.forward = forward
    return layer.nan_marks


class Faults:
    """A worker extension. Arguments come as JSON, since the HTTP route passes only strings."""

    def plant(self, description):
        options = json.loads(description)
        vars(self).setdefault("undo_faults", [])
        self.struck = vars(self).get("struck", [])
        here = self.rank, self.parallel_config.data_parallel_index
        if (options.pop("rank", here[0]), options.pop("engine", here[1])) == here:
            getattr(self, f"plant_{options.pop('kind')}")(**options)

    def cure(self):
        """Removes every fault, and returns the ids of the requests that each one-off has hit."""
        while vars(self).get("undo_faults"):
            self.undo_faults.pop()()
        return vars(self).pop("struck", [])

    def count_objects(self, class_name):
        gc.collect(2)
        return sum(type(it).__name__ == class_name for it in gc.get_objects())

    def faulty_model(self, draft):
        return self.model_runner.get_draft_model() if draft else self.model_runner.get_model()

    def plant_stale_kv(self):
        """What requests that were cancelled after a fault leave in the free blocks."""
        for cache in self.model_runner.kv_caches:
            cache[1:] = torch.nan  # Block 0 is padding, and is never handed out.

    def plant_head(self, rows, value="nan", draft=False):
        """Sets rows of this rank's share of `lm_head`: a list of them, or "all"."""
        weight = self.faulty_model(draft).lm_head.weight.data
        saved = weight.clone()
        weight[slice(None) if rows == "all" else rows] = float(value)
        self.undo_faults.append(lambda: weight.copy_(saved))

    def plant_real_sleep(self):
        """vLLM's CPU worker ignores sleep. Here memory reads as NaN while it is asleep, where a
        GPU's would kill the process, and weights that were discarded come back as zeros."""
        from vllm.v1.worker.cpu_worker import CPUWorker

        weights, kept = [weight.data for weight in self.get_model().parameters()], []

        def sleep(worker, level):
            kept[:] = [w.clone() if level == 1 else torch.zeros_like(w) for w in weights]
            for weight in weights:
                weight.fill_(torch.nan)

        def wake_up(worker, tags):
            if kept and (tags is None or "weights" in tags):
                torch._foreach_copy_(weights, kept)
                kept.clear()

        patch = mock.patch.multiple(CPUWorker, sleep=sleep, wake_up=wake_up)
        patch.start()
        self.undo_faults.append(patch.stop)

    def push_weights(self, path, prefix=""):
        """As the worker extensions of verl, TRL and OpenRLHF do."""
        for name, weight in load_file(f"{path}/model.safetensors").items():
            if name.startswith(prefix):
                self.model_runner.model.load_weights(weights=[(name, weight)])

    def write_in_place(self, name, row, value):
        self.get_model().get_parameter(name).data[row] = value

    def count_scans(self):
        """Since the last call."""
        findings, count = self.model_runner.findings, len(vars(self).get("scans", ()))
        self.scans = []
        findings.scan = lambda: (self.scans.append(None), type(findings).scan(findings))
        return count

    def plant_pooled(self, steps, value="nan"):
        """Sets a pooling model's hidden states, in these steps from now."""
        calls = itertools.count()

        def spoil(pooler, args):
            if not_canaries(self.model_runner.req_states.req_id_to_index) and next(calls) in steps:
                args[0][:] = float(value)

        self.undo_faults.append(self.get_model().pooler.register_forward_pre_hook(spoil).remove)

    def count_cached_queries(self):
        return len(self.model_runner.pooling_runner.late_interaction_runner._query_cache)

    def plant_attention(self, steps=(), every=None, seed=0, depth=0):
        """Writes NaN into one token's values: in the given steps from now, or in 1 of `every`."""
        layers = self.model_runner.compilation_config.static_forward_context.values()
        marks = nan_marks([it for it in layers if isinstance(it, Attention)][depth])
        runner, rng, calls = self.model_runner, random.Random(seed), itertools.count()
        prepare_inputs = runner.prepare_inputs

        def mark_a_token(*args, **kwargs):
            batch = prepare_inputs(*args, **kwargs)
            targets = not_canaries(batch.req_ids)
            if targets and (next(calls) in steps or (every and rng.randrange(every) == 0)):
                request = rng.choice(targets)
                # An assignment would copy from the host, and wait for that.
                marks[int(batch.query_start_loc_np[request])].fill_(True)
                name = batch.req_ids[request]
                # A fault that returns before the request has got further is no one-off.
                again = name in self.struck and batch.is_prefilling_np[request]
                self.struck.append(f"{name}-again" if again else name)
            return batch

        runner.prepare_inputs = mark_a_token
        self.undo_faults.append(lambda: delattr(runner, "prepare_inputs"))

    def plant_logit(self, token, step=None, value="nan", draft=False):
        """Sets one logit of every row: in the given step from now, or in all."""
        model, calls = self.faulty_model(draft), itertools.count()

        def compute_logits(*args, **kwargs):
            logits = type(model).compute_logits(model, *args, **kwargs)
            if step in (None, next(calls)):
                logits[:, token] = float(value)
            return logits

        model.compute_logits = compute_logits
        self.undo_faults.append(lambda: delattr(model, "compute_logits"))


class InPlaceTransfer(WeightTransferEngine):
    """For a trainer that writes into the live weights. vLLM's own such backends need a GPU."""

    def nothing(self, *args):
        pass

    init_transfer_engine = start_weight_update = finish_weight_update = nothing
    receive_weights = shutdown = nothing


WeightTransferEngineFactory.register_engine("in_place", InPlaceTransfer)
