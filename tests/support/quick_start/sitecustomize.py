"""Python runs this first in each process that a test starts.

The garbage collector takes a quarter of the time of importing vLLM, which then asks for several
full collections in each engine's life. Our models are too small to need them.
"""

import gc

_collect = gc.collect
gc.set_threshold(200_000, 50, 100)
gc.collect = lambda generation=1: _collect(generation)
