"""`--enable-return-routed-experts`: vLLM's real connectors, fed by a router on a dense model."""

from typing import ClassVar

import numpy as np
import pytest
import torch

from scripts.harness.offline import engine, fault, generate
from scripts.harness.tiny import POISON
from tests.support.replies import RETRIED

pytestmark = pytest.mark.engine

PROMPT = "A prompt of several blocks, and of more than one chunk: "


class Router(torch.nn.Module):
    """MoE kernels need a GPU. This picks a layer's largest outputs, which NaN changes."""

    layer_id, capture_fn = 0, None

    def route(self, layer, inputs, output):
        if self.capture_fn is not None:
            self.capture_fn(output.reshape(-1, 64).topk(2).indices.int())


class Objects:
    """An object store as vLLM specifies it: the first write of a key wins."""

    stored: ClassVar[dict] = {}
    create = classmethod(lambda cls: cls())
    get = stored.get

    def put_batch(self, keys, values):
        for key, value in zip(keys, values, strict=True):
            self.stored.setdefault(key, value)

    def remove_prefix(self, prefix):
        pass

    def close(self):
        pass


@pytest.fixture(scope="module", params=["inline", "inline, sync", "objects"])
def llm(request, tiny_llama):
    connectors = pytest.importorskip("vllm.distributed.aux_output_connector.worker")
    bind = connectors.bind_routed_experts_capturer

    def add_router(model, capturer):
        model.router = Router()
        *_, last = (layer for name, layer in model.named_modules() if name.endswith(".mlp"))
        last.register_forward_hook(model.router.route)
        return bind(model, capturer)

    outputs = {"enable_return_routed_experts": True}
    if request.param == "objects":
        if not hasattr(connectors, "ObjectAuxOutputWorkerConnector"):
            pytest.skip("this vLLM returns routed experts only inline")
        outputs |= {"object_key_prefix": "test", "object_store": "any.Store"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(connectors, "bind_routed_experts_capturer", add_router)
        patch.setattr(connectors, "create_aux_object_store", lambda *_: Objects(), raising=False)
        patch.setattr("vllm.config.VllmConfig._verify_aux_output_compatibility", lambda _: None)
        patch.setattr(
            "vllm.model_executor.layers.fused_moe.routed_experts_capturer._get_routed_experts_shape",
            lambda _: (1, 64, 2),
        )
        options = {"max_num_batched_tokens": 32, "async_scheduling": "sync" not in request.param}
        with engine(tiny_llama.path, aux_output_config=outputs, **options) as llm:
            yield llm


def routing(llm, output):
    if output.routed_experts is not None:
        return output.routed_experts[:, 0]
    from vllm.distributed.aux_output_connector.object_store import read_aux_rows

    generate(llm, "x", 1)  # A finished request's last object is written in the next step.
    keys = [key for key, *_ in output.aux_objects]
    return read_aux_rows(Objects(), keys, "routed_experts", timeout_s=5)[:, 0]


def assert_right(llm, tiny_llama, prompt, output):
    assert output.token_ids == tiny_llama.greedy(prompt, len(output.token_ids))
    seen = []
    with tiny_llama.model.model.layers[-1].mlp.register_forward_hook(
        lambda *call: seen.append(call[-1])
    ):
        tiny_llama.logprobs(tiny_llama.encode(prompt) + output.token_ids[:-1])
    np.testing.assert_array_equal(routing(llm, output), seen[0][0].topk(2).indices)


@pytest.mark.parametrize("step", [0, 1, 4, 8], ids=["chunk", "prefill", "decode", "block's end"])
def test_a_healed_request_and_later_ones_get_the_right_routing(llm, tiny_llama, step):
    prompt = f"{step}{PROMPT}"
    with fault(llm, "attention", steps=[step]):
        (healed,) = generate(llm, prompt, 10)
    assert healed.safe_sampler == RETRIED
    assert_right(llm, tiny_llama, prompt, healed)
    assert_right(llm, tiny_llama, prompt, *generate(llm, prompt, 10))


def test_a_failed_requests_routing_reaches_nobody_with_its_prefix(llm, tiny_llama):
    # Attention spreads the poison's NaN to the rows before it in its chunk.
    prefix = "A shared first block"
    assert generate(llm, prefix + POISON)[0].finish_reason == "error"
    for prompt in prefix + "computes it", prefix + "finds it cached":
        assert_right(llm, tiny_llama, prompt, *generate(llm, prompt))
