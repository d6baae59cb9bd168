import json
import os
from unittest import mock

import pytest


@pytest.fixture
def doctor(monkeypatch, capsys):
    """The command with `--json`, but with its engines in this process, where they start fast."""
    from vllm_safe_sampler.doctor import __main__ as command
    from vllm_safe_sampler.doctor import examination, isolation, probes

    def run(*args, new_tokens=3):
        monkeypatch.setattr(probes, "_NEW_TOKENS", new_tokens)
        monkeypatch.setattr(probes, "_NEW_TOKENS_AFTER_LONG", 2)
        monkeypatch.setattr(probes, "_NEW_TOKENS_AFTER_USERS", 5)
        with mock.patch.dict(os.environ):
            code = command.main([*map(str, args), "--kv-cache-memory-bytes=4M", "--json"])
        printed = capsys.readouterr().out  # vLLM's log is in it too, here.
        return code, json.loads(printed[printed.rindex('{\n  "healthy"') :])

    monkeypatch.setattr(isolation, "examine", examination.examine)
    return run
