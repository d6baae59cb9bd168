"""A worker extension for an engine that has loaded dummy weights."""

import torch

from bench.inputs import SPREADS


class RandomWeights:
    @torch.inference_mode()
    def randomise_weights(self) -> None:
        """vLLM's dummy weights are so small that every token is equally likely.

        These give peaked logits, as a trained model does. They are written in place, for the
        CUDA graphs.
        """
        torch.manual_seed(0)
        model = self.get_model()
        for weight in model.parameters():
            if weight.ndim == 1:  # A norm's.
                weight.fill_(1)
            else:
                weight.normal_(std=0.02)
        head = model.lm_head.weight
        head.normal_(std=SPREADS["peaked"] / head.shape[1] ** 0.5)

    def sampler_name(self) -> str:
        return type(self.model_runner.sampler).__name__
