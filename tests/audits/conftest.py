import pytest

from vllm_safe_sampler import settings


@pytest.fixture(scope="module")
def every_request():
    """Engines that start meanwhile audit every request."""
    from vllm_safe_sampler.audits import examiner

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(settings.AUDIT, "1")
        patch.setattr(examiner, "NUM_PROBES", 1)  # Each takes seconds under the interpreter.
        yield
