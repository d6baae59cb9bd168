"""Runs a measurement that starts vLLM in a process of its own, with no network but loopback."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.inputs import MODELS, SETTINGS
from vllm_safe_sampler import settings

MODEL = MODELS["SmolLM2"]
CASES = {"greedy": {"temperature": 0}, "top-p 0.9": SETTINGS["top-p 0.9"]}
BATCHES = (1, 8)

_SCRIPTS = Path(__file__).resolve().parents[1]
_CHILD = """
import json, pathlib, pkgutil, sys
pathlib.Path(sys.argv[2]).write_text(json.dumps(pkgutil.resolve_name(sys.argv[1])()))
"""


def in_confined_process(measure: Callable[[], Any], device: str, policy: str = "repair") -> Any:
    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(_SCRIPTS), str(_SCRIPTS.parent)]),
        "VLLM_LOGGING_LEVEL": "ERROR",
        settings.POLICY: policy,
        settings.NO_GPU: str(int(device != "cuda")),
        settings.FUSED_GPU: "1",
    }
    with tempfile.NamedTemporaryFile() as result:
        target = f"{measure.__module__}:{measure.__name__}"
        command = [_SCRIPTS / "confine", sys.executable, "-c", _CHILD, target, result.name]
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
        return json.load(result)
