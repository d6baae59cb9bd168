"""The fire drill on a tiny random model, which needs no download. It takes the drill's options."""

import sys
import tempfile

from scripts.harness.tiny import TinyLlama
from vllm_safe_sampler.check.__main__ import main

with tempfile.TemporaryDirectory() as folder:
    sys.exit(main([TinyLlama(folder, poisoned=False).path, *sys.argv[1:]]))
