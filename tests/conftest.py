import os
import runpy
from pathlib import Path

import pytest
import torch

from scripts.harness.engine_options import UNDER_GPU_CHECK

QUICK_START = Path(__file__).parent / "support/quick_start"

if not torch.cuda.is_available():
    # Not on a GPU, whose memory and graphs only a full garbage collection frees.
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(QUICK_START), os.getenv("PYTHONPATH")])
    )
    runpy.run_path(QUICK_START / "sitecustomize.py")
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["SAFE_SAMPLER_NO_GPU"] = "1"


# These take longest, so they start first and the two processes finish together.
LONGEST = ("test_ray.py", "server", "check", "test_installing.py", "doctor", "test_parameters.py")


@pytest.hookimpl(tryfirst=True)  # Before pytest-xdist reads the groups.
def pytest_collection_modifyitems(items):
    """Tests that share an engine stay in one process: a folder with its server, or a file."""
    for item in items:
        shares_server = item.path.parent.name == "server"
        item.add_marker(pytest.mark.xdist_group("server" if shares_server else item.path.stem))
        if UNDER_GPU_CHECK and (mark := item.get_closest_marker("cpu_only")):
            item.add_marker(pytest.mark.skip(*mark.args))
    items.sort(key=lambda item: [name not in item.path.parts for name in LONGEST])


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from scripts.harness.tiny import TinyLlama

    return TinyLlama(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def drafter(tiny_llama, tmp_path_factory):
    """The target itself, so that most drafts are accepted, on releases that can run it so."""
    from tests.support.releases import is_since

    if is_since("0.31"):
        return {"method": "draft_model", "model": tiny_llama.path}
    return {"method": "eagle", "model": tiny_llama.save_eagle(tmp_path_factory.mktemp("eagle"))}


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    from transformers import AutoModel

    from tests.support.pooling import Poisoned

    name = "sentence-transformers/all-MiniLM-L6-v2"
    return Poisoned(name, tmp_path_factory.mktemp("embedder"), AutoModel)


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    from transformers import AutoModelForSequenceClassification

    from tests.support.pooling import Poisoned

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    return Poisoned(name, tmp_path_factory.mktemp("reranker"), AutoModelForSequenceClassification)


@pytest.fixture
def log(monkeypatch):
    """Our warnings from an engine in this process, with no rate limit."""
    from vllm_safe_sampler.engine import fault_log

    lines = []
    monkeypatch.setattr(fault_log, "WINDOW_SECONDS", 0)
    monkeypatch.setattr(fault_log.logger, "warning", lambda text, *args: lines.append(text % args))
    return lines
