"""Makes one block of a request's KV cache wrong but finite, if the request's id asks for it."""

import random
import re
from collections import deque

import torch
from planted_faults import Faults

KINDS = ("zeroed", "swapped", "stale")
_ASKS = re.compile(rf"block-({'|'.join(KINDS)})")


class BlockFaults(Faults):
    def plant_jitter(self):
        """No fault: a GPU's kernels round by the batch, where a CPU's always round alike."""

        def flip_last_bits(layer, inputs, output):
            flipped = (output.view(torch.int16) ^ 1).view(output.dtype)
            return torch.where(torch.rand(output.shape) < 0.01, flipped, output)

        layers = self.model_runner.compilation_config.static_forward_context.values()
        self.undo_faults.append(next(iter(layers)).register_forward_hook(flip_last_bits).remove)

    def plant_blocks(self, seed=0):
        """Strikes right after the request's first step, in a block that this step has filled."""
        rng, stock, size = random.Random(seed), self.execute_model, self.cache_config.block_size
        caches = self.model_runner.kv_caches
        earlier = deque(maxlen=64)  # Other requests' blocks, each with its place in its request.

        def strike(block_ids, kind):
            index = rng.randrange(len(block_ids))
            own = caches[0][block_ids[index]]
            # A block with the same tokens at the same positions would be no fault.
            others = [(at, kv) for at, kv in earlier if not torch.equal(kv[0], own)]
            if kind == "swapped":  # With the nearest positions of the latest request.
                wrong = min(reversed(others), key=lambda other: abs(other[0] - index))[1]
            elif kind == "stale":  # Whatever an earlier owner has left there.
                wrong = rng.choice(others)[1]
            else:
                wrong = [0] * len(caches)
            for cache, values in zip(caches, wrong, strict=True):
                cache[block_ids[index]] = values

        def execute_model(step, *args, **kwargs):
            output = stock(step, *args, **kwargs)
            for new in step.scheduled_new_reqs:
                length = new.num_computed_tokens + step.num_scheduled_tokens[new.req_id]
                if "safe-sampler" in new.req_id or length < size:
                    continue
                block_ids = new.block_ids[0][: length // size]
                if asks := _ASKS.search(new.req_id):
                    strike(block_ids, asks[1])
                    self.struck.append(new.req_id)
                else:
                    copies = ([cache[id].clone() for cache in caches] for id in block_ids)
                    earlier.extend(enumerate(copies))
            return output

        self.execute_model = execute_model
        self.undo_faults.append(lambda: delattr(self, "execute_model"))
