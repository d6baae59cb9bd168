"""Python runs this first in each process that a test starts.

Full garbage collections take much of the time of importing vLLM, which then asks for several more
in each engine's life. Our models are too small to need them.
"""

import gc

_collect = gc.collect
gc.set_threshold(700, 10, 10_000)
gc.collect = lambda generation=1: _collect(generation)
