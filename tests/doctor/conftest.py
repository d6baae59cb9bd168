import contextlib
import functools
import io
import json
import operator
import os
import pkgutil

import pytest

from vllm_safe_sampler.attach import hooks
from vllm_safe_sampler.doctor import __main__ as command
from vllm_safe_sampler.doctor import isolation, probes


@pytest.fixture(scope="session")
def run_command():
    """Returns the exit code, what `--json` has printed, and standard error."""

    def run(*args):
        environment, stdout, stderr = dict(os.environ), io.StringIO(), io.StringIO()
        try:
            with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(stderr):
                # Not `sys.stdout`: vLLM would bind its log to ours, for later tests too.
                to_ours = functools.partial(print, file=stdout)
                patch.setattr(command, "print", to_ours, raising=False)
                code = command.main(list(map(str, args)))
        finally:  # Our flags and vLLM's CPU platform write variables.
            for name in os.environ.keys() - environment.keys():
                del os.environ[name]
            os.environ.update(environment)
        return code, stdout.getvalue(), stderr.getvalue()

    return run


def call_in_process(function, job, *callbacks):
    from vllm.v1.attention.selector import _cached_get_attn_backend

    hooks.arm()  # vLLM loads plugins once a process, and the first engine had other settings.
    _cached_get_attn_backend.cache_clear()  # An earlier engine may have chosen another.
    return pkgutil.resolve_name(f"vllm_safe_sampler.doctor.{function}")(job, *callbacks)


@pytest.fixture(scope="session")
def run_in_process(run_command):
    """As `run_command`, but without the child processes, each of which would import vLLM anew."""
    from vllm.model_executor.models import registry

    def run(*args, call=call_in_process):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(isolation, "call", call)
            patch.setattr(registry, "_run_in_subprocess", operator.call)
            return run_command(*args)

    return run


@pytest.fixture(scope="session")
def doctor(run_in_process):
    """Returns the exit code and the JSON report of an examination with short answers."""

    from vllm_safe_sampler.audits import jobs

    def run(*args, new_tokens=3):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(probes, "_NEW_TOKENS", new_tokens)
            patch.setattr(probes, "_NEW_TOKENS_AFTER_LONG", 2)
            patch.setattr(probes, "_NEW_TOKENS_AFTER_USERS", 5)
            patch.setattr(jobs, "PROBE_LENGTH", 3)
            code, stdout, stderr = run_in_process(*args, "--kv-cache-memory-bytes=4M", "--json")
        assert code != command.COULD_NOT_RUN, stderr
        return code, json.loads(stdout)

    return run
