"""What is asked of one run of a model, and what comes back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

# Called with what is going on, and if that has a length, how much of it is done.
Progress = Callable[[str, float | None], None]


class CannotRunError(Exception):
    """The doctor has no diagnosis. The message tells the user why."""


class EngineError(CannotRunError):
    """An engine raised an error, or its process died."""


def describe(error: Exception) -> str:
    """One of vLLM's errors as a plain message, without the dump that pydantic puts around it."""
    if callable(errors := getattr(error, "errors", None)):
        first = errors()[0]
        field_name = "".join(f"{name}: " for name in first["loc"][:1])
        return field_name + first["msg"].removeprefix("Value error, ").strip()
    return str(error).strip() or type(error).__name__


@dataclass(frozen=True)
class Probe:
    name: str
    body: dict[str, Any]  # A request to /v1/completions or /v1/chat/completions.
    is_users: bool = False
    max_tokens: int | None = None  # In place of the body's, and cut to what fits.


@dataclass(frozen=True)
class Job:
    vllm_args: list[str]
    probes: list[Probe]
    against: str | None = None
    is_reference: bool = False  # Run exactly these probes, and on the `against` side if any.
    switched_off: tuple[str, ...] = ()  # Only for a run as served.


@dataclass(frozen=True)
class BadWeight:
    tensor: str
    rank: int
    rows: tuple[tuple[int, int], ...]
    rows_are_tokens: bool
    num_nans: int
    num_infs: int
    adapter: str | None
    description: str


@dataclass(frozen=True)
class BadOutput:
    """The first output of a module that was not finite."""

    module: str
    module_type: str
    ranks: list[int]
    position: int | None  # Counts through the prompt and on into the output.
    has_nan: bool
    has_inf: bool


@dataclass(frozen=True)
class Layer:
    name: str
    peak: float  # The largest finite magnitude in any output of its modules.
    module: str  # Where that was.
    headroom: float | None  # The dtype's maximum over the peak; None if every output was 0.
    is_finite: bool


@dataclass(frozen=True)
class Answer:
    probe: str
    prompt_length: int
    token_ids: list[int]
    text: str
    error: str | None
    healed: bool  # Its fault went away when the request was computed again.
    loop_length: int | None
    first_bad_output: BadOutput | None
    # Only for a comparison: each token's text, and the likeliest tokens' logprobs at each step.
    pieces: list[str] = field(default_factory=list, metadata={"internal": True})
    logprobs: list[dict[int, float]] = field(default_factory=list, metadata={"internal": True})


@dataclass(frozen=True)
class Examination:
    model: str
    dtype: str
    dtype_max: float
    wider_dtype: str | None  # What to try on this device, if the dtype is one that overflows.
    is_scaled: bool  # It ran with `--safe-float16`.
    can_scale: bool  # It ran in plain float16, and that flag knows the model.
    quantization: str | None
    kv_cache_dtype: str
    trained_length: int
    num_ranks: int
    bad_weights: list[BadWeight]
    missing_weights: list[str] | None  # None if this model or load format cannot tell.
    weights_beyond_dtype: list[str]  # Finite in the checkpoint, infinite once converted.
    answers: list[Answer]
    layers: list[Layer]
    probes: list[Probe] = field(metadata={"internal": True})

    @property
    def faulty_answers(self) -> list[Answer]:
        return [answer for answer in self.answers if answer.first_bad_output]

    @property
    def tightest_layer(self) -> Layer:
        return max(self.layers, key=lambda layer: layer.peak)


@dataclass(frozen=True)
class Trial:
    """The same probes with `--safe-float16`, or why they could not be run."""

    run: Examination | None = None
    refusal: str | None = None
