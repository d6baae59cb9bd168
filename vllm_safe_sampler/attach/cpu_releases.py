"""What `--no-gpu` needs only on older releases. Delete an item when its releases leave."""

# 0.29 and 0.30: gated activations look up their compiled op on every CPU, not only on PowerPC.
GATED_ACTIVATION_OPS = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")
