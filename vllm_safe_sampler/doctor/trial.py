"""Tries `--safe-float16` on the same probes, before the doctor recommends it."""

from vllm_safe_sampler import settings
from vllm_safe_sampler.doctor import isolation
from vllm_safe_sampler.doctor.diagnosis import OUT_OF_RANGE, Diagnosis, has_low_headroom
from vllm_safe_sampler.doctor.results import CannotRunError, Job, Progress, Trial
from vllm_safe_sampler.float16 import FLAG


def try_safe_float16(job: Job, diagnosis: Diagnosis, progress: Progress) -> Trial | None:
    """None if it has nothing to cure, or does not know the model."""
    examined = diagnosis.examined
    is_tight = diagnosis.healthy and has_low_headroom(examined)
    if not (examined.can_scale and (is_tight or diagnosis.cause in OUT_OF_RANGE)):
        return None
    progress(f"Starting vLLM with {FLAG}", None)
    job = Job(job.vllm_args, examined.probes, is_reference=True)
    try:
        with isolation.environment({settings.FLOAT16: "1"}):
            return Trial(run=isolation.examine(job, progress))
    except CannotRunError as error:  # The diagnosis without it still stands.
        return Trial(refusal=str(error))
