"""vLLM's real scheduler with ours on top, and a script in place of the model."""

from vllm_safe_sampler.contract.reports import StepReport, Tally
from vllm_safe_sampler.contract.status import KVCacheOrigin, WeightsStatus

BLOCK = 16
TOKEN = 7


def _full_attention_group(name):
    import torch
    from vllm.v1 import kv_cache_interface as cache
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

    shape = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 8, "dtype": torch.float32}
    if hasattr(cache, "KVCacheGroupSpec"):  # Up to vLLM 0.34.
        return cache.KVCacheGroupSpec([name], cache.FullAttentionSpec(**shape))
    layer = FullAttentionManager.layer_config(cache.AttentionSpec(**shape))
    return cache.KVCacheGroup.from_layers({name: layer})


def _batch_order(output_class, names):
    """What older releases want besides the ids."""
    order = {"req_id_to_index": {name: index for index, name in enumerate(names)}}
    return order if order.keys() <= output_class.__dataclass_fields__.keys() else {}


class ScriptedEngine:
    def __init__(self, model, num_groups=1, findings=(), **options):
        from vllm.engine.arg_utils import EngineArgs
        from vllm.utils.hashing import sha256
        from vllm.v1.core import kv_cache_utils
        from vllm.v1.kv_cache_interface import KVCacheConfig
        from vllm.v1.structured_output import StructuredOutputManager

        from vllm_safe_sampler.attach.seams import adopt
        from vllm_safe_sampler.engine.scheduler import SafeScheduler

        options = {"max_model_len": 256, "async_scheduling": False, **options}
        config = EngineArgs(model, **options).create_engine_config()
        config.cache_config.num_gpu_blocks = 32
        groups = [_full_attention_group(f"layers.{i}") for i in range(num_groups)]
        stock = config.scheduler_config.get_scheduler_cls()(
            config, KVCacheConfig(32, [], groups), StructuredOutputManager(config), BLOCK
        )
        self.scheduler = adopt(stock, SafeScheduler)
        answers = {
            "safe_sampler_wait": None,
            "safe_sampler_status": WeightsStatus(0, True, len(findings)),
            "safe_sampler_findings": list(findings),
            "safe_sampler_origin": KVCacheOrigin("rank 0", num_read=1, num_unread=0),
        }
        self.scheduler.set_up(lambda method, *args: [answers[method]], None)
        kv_cache_utils.init_none_hash(sha256)
        self._hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)

    def add(self, name, prompt, **params):
        from vllm import SamplingParams
        from vllm.v1.request import Request

        params = SamplingParams(**{"max_tokens": 100, **params})
        request = Request(name, list(prompt), params, None, block_hasher=self._hasher)
        self.scheduler.add_request(request)
        return request

    def step(self, **verdicts):
        """Every request samples one token. Returns each request's last output."""
        from vllm.v1.outputs import ModelRunnerOutput

        self.scheduled = self.scheduler.schedule()
        names = list(self.scheduled.num_scheduled_tokens)
        output = ModelRunnerOutput(names, **_batch_order(ModelRunnerOutput, names))
        output.sampled_token_ids = [[TOKEN] for _ in names]
        output.num_nans_in_logits = {name: StepReport([row]) for name, row in verdicts.items()}
        results = self.scheduler.update_from_output(self.scheduled, output)
        return {out.request_id: out for client in results.values() for out in client.outputs}

    def preempt(self, request):
        self.scheduler.running.remove(request)
        self.scheduler._preempt_request(request, 0)


def tally(output):
    return Tally.unpack(output.num_nans_in_logits)
