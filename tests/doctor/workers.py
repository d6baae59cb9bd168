"""Workers for `--worker-cls`, each with a fault that needs one of the server's options."""

import os
import signal

import torch

if torch.cuda.is_available():
    from vllm.v1.worker.gpu_worker import Worker
else:
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker


def cache_hits(step):
    return [new for new in step.scheduled_new_reqs if new.num_computed_tokens]


class WrongCacheHits(Worker):
    """A hit finds its first block zeroed."""

    def execute_model(self, step, *args, **kwargs):
        for new in cache_hits(step):
            for cache in self.model_runner.kv_caches:
                cache[new.block_ids[0][0]] = 0
        return super().execute_model(step, *args, **kwargs)


class DiesOfCacheHits(Worker):
    def execute_model(self, step, *args, **kwargs):
        if cache_hits(step):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().execute_model(step, *args, **kwargs)


class NanWhen(Worker):
    """The model's last norm puts out NaN whenever `strikes`."""

    step = None

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        self.model_runner.get_model().model.norm.register_forward_hook(self._spoil)

    def _spoil(self, module, args, output):
        if not self.strikes():
            return output
        # Some releases return the residual too.
        return (output[0] * torch.nan, output[1]) if type(output) is tuple else output * torch.nan

    def execute_model(self, step, *args, **kwargs):
        self.step = step
        return super().execute_model(step, *args, **kwargs)


class NanWithDrafts(NanWhen):
    def strikes(self):
        return self.step is not None and self.step.scheduled_spec_decode_tokens


class NanWithCacheHits(NanWhen):
    def strikes(self):
        return self.step is not None and cache_hits(self.step)


class NanWhenCompiled(NanWhen):
    def strikes(self):
        return torch.compiler.is_compiling()
