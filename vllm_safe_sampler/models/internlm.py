"""First-generation InternLM: Llama, once `InternLMOptions` has translated its config."""

from vllm.config import VllmConfig
from vllm.model_executor.models.llama import LlamaForCausalLM


class InternLMForCausalLM(LlamaForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        # `bias` defaults to true, and vLLM would leave one that the checkpoint lacks uninitialised.
        for name, parameter in self.named_parameters():
            if name.endswith(".bias"):
                parameter.data.zero_()
