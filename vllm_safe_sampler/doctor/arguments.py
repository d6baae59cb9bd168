"""From a `vllm serve` command line to the engine that the doctor runs."""

import argparse
import dataclasses
import functools
from typing import NoReturn

from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_safe_sampler.attach import doctor_releases
from vllm_safe_sampler.doctor.results import CannotRunError, describe

NUM_LOGPROBS = 5
_DTYPES = {
    "auto": "auto",
    **dict.fromkeys(("float16", "half", "fp16"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float32", "float", "fp32"), "float32"),
}
# Drafts and replicas do not change the model's output, and shared caches must not get its NaN.
_LEFT_OUT = (
    "spec_",
    "speculative_",
    "data_parallel_",
    "kv_transfer_",
    "kv_events_",
    "ec_transfer_",
)
# These describe one checkpoint, and do not carry over to another.
_OF_THE_CHECKPOINT = ("quantization", "revision", "code_revision", "hf_config_path", "load_format")


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CannotRunError(message)


def parse(vllm_args: list[str]) -> argparse.Namespace:
    args = _parser().parse_args(["serve", *vllm_args])
    args.model = args.model_tag or args.model
    if not args.model:
        raise CannotRunError("name the MODEL to examine")
    return args


@functools.cache
def _parser() -> argparse.ArgumentParser:
    parser = _Parser()
    parser.add_argument("command")  # `--config` works only after a subcommand.
    parser = doctor_releases.moved("make_arg_parser")(parser)
    parser.set_defaults(model=None)
    return parser


def engine_args(args: argparse.Namespace) -> EngineArgs:
    return dataclasses.replace(
        _with_defaults(EngineArgs.from_cli_args(args), _LEFT_OUT),
        worker_extension_cls="",  # vLLM would mix it into `worker.build_worker`, which is no class.
        enforce_eager=True,  # Compiled code does not call each module's `forward`.
        enable_prefix_caching=False,  # Cached tokens do not go through the model.
        async_scheduling=False,
        kv_offloading_size=None,
        max_logprobs=-1,
        disable_log_stats=True,
    )


def reference_args(examined: EngineArgs, against: str) -> EngineArgs:
    """The same engine with another dtype or checkpoint. Raises if the two cannot be compared."""
    if dtype := _DTYPES.get(against.strip().lower()):
        return dataclasses.replace(examined, dtype=dtype)
    size = _vocab_size(examined)
    try:
        reference = dataclasses.replace(
            _with_defaults(examined, _OF_THE_CHECKPOINT),
            model=against,
            tokenizer=examined.tokenizer or examined.model,
            tokenizer_revision=examined.tokenizer_revision or examined.revision,
        )
        other_size = _vocab_size(reference)
    except Exception as error:
        raise CannotRunError(
            f"--against takes float16, bfloat16, float32 or a checkpoint, and {against!r} "
            f"is none that loads: {describe(error)}"
        ) from error
    if abs(size - other_size) > size // 100:  # Conversions pad a vocabulary differently.
        raise CannotRunError(
            f"--against needs the same model in another form, but {against} has "
            f"{other_size:,} tokens and {examined.model} has {size:,}"
        )
    return reference


def _vocab_size(args: EngineArgs) -> int:
    return dataclasses.replace(args).create_model_config().get_vocab_size()


def _with_defaults(args: EngineArgs, prefixes: tuple[str, ...]) -> EngineArgs:
    kept = (field.name for field in dataclasses.fields(args) if not field.name.startswith(prefixes))
    return EngineArgs(**{name: getattr(args, name) for name in kept})
