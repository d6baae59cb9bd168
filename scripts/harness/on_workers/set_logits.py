"""A custom logits processor, which the V2 model runner takes from vLLM 0.31."""

from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor


class SetLogits(LogitsProcessor):
    """A custom processor: `extra_args={"fill": "inf", "start": 5, "stop": 6}`."""

    def __init__(self, vllm_config, req_states):
        self.orders = {}

    def add_request(self, req_idx, sampling_params):
        self.orders[req_idx] = sampling_params.extra_args or {}
        float(self.orders[req_idx].get("fill", 0))  # Raises on the worker if it is no number.
        return "fill" in self.orders[req_idx]

    def apply(self, logits, ctx):
        for slot in ctx.idx_mapping_np.tolist():
            if "fill" in (order := self.orders.get(slot, {})):
                # Reading the slot's rows on the host would wait for the GPU.
                rows = (ctx.expanded_idx_mapping == slot)[:, None]
                logits[:, order["start"] : order["stop"]].masked_fill_(rows, float(order["fill"]))
        return logits
