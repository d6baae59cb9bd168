import contextlib
import gc
import operator
import os
from unittest import mock

import pytest

from scripts.harness.offline import engine
from vllm_safe_sampler import settings


@pytest.fixture(scope="session")
def start():
    """Starts an engine in this process: in float16 and with the flag, unless told otherwise."""
    from vllm.model_executor.models import registry

    @contextlib.contextmanager
    def start(checkpoint, *policy, flag=True, dtype="float16", **options):
        options = {"max_model_len": 64, "enable_prefix_caching": False, **options}
        with (
            mock.patch.dict(os.environ, {settings.FLOAT16: str(int(flag))}),
            # These tests start many engines. vLLM would import itself anew for each architecture,
            # and collect garbage several times for each engine.
            mock.patch.object(registry, "_run_in_subprocess", operator.call),
            mock.patch.object(gc, "collect", lambda *generation: 0),
            engine(checkpoint.path, *policy, dtype=dtype, **options) as llm,
        ):
            yield llm

    return start
