"""vLLM's CPU platform, without the compiled ops that the CUDA wheel lacks."""

import os
import sys
from typing import Any

import torch
import wrapt
from vllm.platforms.cpu import CpuPlatform

from vllm_safe_sampler.attach import cpu_releases
from vllm_safe_sampler.no_gpu import interpreter

_START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"

interpreter.install()
for hook in cpu_releases.filter_in_torch, cpu_releases.share_the_memory_node:
    wrapt.register_post_import_hook(hook, "vllm.v1.worker.cpu_worker")
for module in cpu_releases.CPU_OPS_MODULES:
    wrapt.register_post_import_hook(cpu_releases.keep_convolution_weights, module)
wrapt.register_post_import_hook(
    cpu_releases.skip_adapters_on_prompt_rows, "vllm.lora.punica_wrapper.punica_cpu"
)


class NoGpuPlatform(CpuPlatform):
    ray_device_key = "GPU"  # Only a number to Ray: `ray start --num-gpus 2` works anywhere.
    simple_compile_backend = "eager"  # Or each rank calls a C++ compiler for a few small helpers.

    def is_cpu(self) -> bool:
        """On a CPU, vLLM's Mamba ops swap their Triton kernels for C++ that this wheel lacks."""
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return not caller.startswith("vllm.model_executor.layers.mamba.ops.")

    @classmethod
    def import_kernels(cls) -> None:
        ops = vars(torch.ops._C)
        ops["init_cpu_memory_env"] = lambda numa_nodes: None
        # Layers look these up as they are built, and then run their plain torch form.
        ops.update(dict.fromkeys(["gelu_new", "gelu_fast", "gelu_quick"]))
        ops.update(dict.fromkeys(cpu_releases.GATED_ACTIVATION_OPS))

    @classmethod
    def device_control_id_to_physical_device_id(cls, device_id: str) -> int:
        return int(device_id)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """Schedule and execute as on a GPU: those are the paths that people come here to try."""
        async_scheduling = vllm_config.scheduler_config.async_scheduling
        executor = vllm_config.parallel_config.distributed_executor_backend
        start_method = os.environ.get(_START_METHOD)
        super().check_and_update_config(vllm_config)
        if start_method:  # The CPU platform always spawns, which imports vLLM once more.
            os.environ[_START_METHOD] = start_method
        vllm_config.scheduler_config.async_scheduling = async_scheduling
        vllm_config.parallel_config.distributed_executor_backend = executor
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False  # The interpreter compiles nothing.
        if executor == "ray":
            # A Ray worker may import Triton before it loads plugins or gets the driver's variables.
            runtime_env = dict(vllm_config.parallel_config.ray_runtime_env or {})
            runtime_env["env_vars"] = {**runtime_env.get("env_vars", {}), "TRITON_INTERPRET": "1"}
            vllm_config.parallel_config.ray_runtime_env = runtime_env

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Called in each worker before it is built."""
        from vllm.utils import cpu_resource_utils as resources
        from vllm.v1.sample.ops import topk_topp_sampler

        # vLLM wants a NUMA node for each data-parallel rank, and a laptop has one.
        resources.get_worker_memory_nodes = lambda gpu_ids: resources.get_visible_memory_node()
        topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, *args: Any, **kwargs: Any) -> str:
        """Plain torch, or with `--attention-backend TRITON_ATTN` the real, far slower kernel."""
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        from vllm_safe_sampler.no_gpu import attention

        attention.install(keep_kernel=selected_backend is AttentionBackendEnum.TRITON_ATTN)
        return AttentionBackendEnum.TRITON_ATTN.get_path()
