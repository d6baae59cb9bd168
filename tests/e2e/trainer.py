"""Uses vLLM as RL trainers do: Ray is already up, and each `LLM` lives in the trainer's actor."""

import json
import os
import sys
from pathlib import Path

import ray
import wrapt

import vllm_safe_sampler


def users_setup_hook():
    os.environ["USERS_HOOK_RAN"] = "1"


@ray.remote
class Rollouts:
    def run(self, model, env, **options):
        os.environ.update(env)
        import vllm_safe_sampler  # noqa: I001
        from vllm import LLM, SamplingParams

        llm = LLM(model, worker_extension_cls="planted_faults.Faults", **options)
        assert all(llm.collective_rpc(lambda _: os.environ.get("USERS_HOOK_RAN")))
        last_rank = options.get("tensor_parallel_size", 1) - 1
        fault = {"kind": "attention", "steps": [2], "rank": last_rank}
        params = SamplingParams(temperature=0, max_tokens=6)
        llm.collective_rpc("plant", args=(json.dumps(fault),))
        output = llm.generate("hello", params)[0].outputs[0]
        try:
            llm.generate(["hello", "~"], params)
        except vllm_safe_sampler.FailedRequestsError as error:
            failed = error.failed_indices
        return {"tokens": output.token_ids, "mark": output.safe_sampler, "failed": failed}


def main(model, port):
    settings = {"SAFE_SAMPLER_POLICY": "strict", "SAFE_SAMPLER_NO_GPU": "1"}
    ray.init(
        runtime_env={
            "py_modules": [vllm_safe_sampler, wrapt],
            "env_vars": {**settings, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
            "worker_process_setup_hook": users_setup_hook,
        }
    )
    actors = [Rollouts.remote() for _ in range(2)]
    launch = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    options = {"distributed_executor_backend": "external_launcher", "tensor_parallel_size": 2}
    results = ray.get(
        [
            actor.run.remote(model, {**launch, "RANK": str(i), "LOCAL_RANK": str(i)}, **options)
            for i, actor in enumerate(actors)
        ]
    )
    del actors
    nested = Rollouts.remote()
    results.append(ray.get(nested.run.remote(model, {}, distributed_executor_backend="ray")))
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
