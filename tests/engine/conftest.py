import functools
import os
from unittest import mock

import pytest

from tests.engine.scripted import ScriptedEngine


@pytest.fixture
def scripted(tiny_llama):
    # vLLM's CPU platform writes variables that would leak into later servers.
    with mock.patch.dict(os.environ):
        yield functools.partial(ScriptedEngine, tiny_llama.path)
