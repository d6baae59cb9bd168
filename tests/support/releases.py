"""Skips the test of a feature that the installed vLLM does not have."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def is_since(release):
    return Version(version("vllm")) >= Version(release)


def since(release, feature):
    return pytest.mark.skipif(not is_since(release), reason=f"vLLM has {feature} from {release}")


needs_processors = since("0.31", "custom logits processors in its V2 model runner")
