"""What `--no-gpu` needs only on older releases. Delete an item when its releases leave."""

from types import ModuleType
from typing import Any

# 0.29 and 0.30: gated activations look up their compiled op on every CPU, not only on PowerPC.
GATED_ACTIVATION_OPS = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")
# Up to 0.33, and from 0.34.
CPU_OPS_MODULES = ("vllm._custom_ops", "vllm._cpu_ops")


def filter_in_torch(cpu_worker: ModuleType) -> None:
    """0.29 to 0.34 give top-k and top-p to a Triton kernel that the interpreter cannot run."""
    from vllm.v1.sample.ops import topk_topp_sampler as ops

    ops.apply_top_k_top_p_triton = lambda logits, k, p, **hints: ops.apply_top_k_top_p_pytorch(
        logits, k, p
    )


def share_the_memory_node(cpu_worker: ModuleType) -> None:
    """0.33 and 0.34 want a NUMA node for each data-parallel rank, and a laptop has one."""
    if stock := getattr(cpu_worker, "get_visible_memory_node", None):
        vars(cpu_worker)["get_visible_memory_node"] = lambda *gpu_ids: stock()


def skip_adapters_on_prompt_rows(punica_cpu: ModuleType) -> None:
    """Older releases map only sampled rows to adapters. On a CPU, prompt logprobs then raise."""
    stock = punica_cpu.PunicaWrapperCPU.add_lora_logits

    def add_lora_logits(wrapper: Any, logits: Any, *args: Any, **kwargs: Any) -> None:
        if len(logits) == len(wrapper.sampler_indices):
            stock(wrapper, logits, *args, **kwargs)

    punica_cpu.PunicaWrapperCPU.add_lora_logits = add_lora_logits


def keep_convolution_weights(custom_ops: ModuleType) -> None:
    """Up to 0.35, a CPU with AVX-512 repacks them for a C++ kernel, if this name is there."""
    vars(custom_ops).pop("causal_conv1d_weight_pack", None)
