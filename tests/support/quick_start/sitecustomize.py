"""Python runs this first in each process that a test starts.

Full garbage collections take much of the time of importing vLLM, which then asks for several more
in each engine's life. Our models are too small to need them.
"""

import gc

_collect, _freeze, _thresholds = gc.collect, gc.freeze, gc.get_threshold()


def _end_start_up():
    """Collections are cheap once vLLM has frozen its heap, and Triton's interpreter needs them."""
    _freeze()
    gc.set_threshold(*_thresholds)


gc.set_threshold(*_thresholds[:2], 10_000)
gc.collect, gc.freeze = lambda generation=1: _collect(generation), _end_start_up
