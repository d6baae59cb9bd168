"""The notation of `table.py`: one name that we need from vLLM, and what its absence means."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

NO_STAND_IN = object()
FUSED_SAMPLING = "fused sampling"


@dataclass(frozen=True)
class Need:
    # `name`, or `name(first, second, keyword=)`: the parameters that a function must begin with,
    # and those that it must have anywhere.
    signature: str
    # Our function, which is called with the stock one in front of its arguments.
    hook: str | None = None
    # The first release that has it. Older ones get the stand-in, or lack the feature it serves.
    since: str | None = None
    stand_in: object = NO_STAND_IN
    # What we run without if it is missing, where that is no matter of safety.
    only_for: str | None = None
    # Only a server with this option needs it, so no other is refused without it.
    option: str | None = None
    # Where it is: in the first of these modules that exists, and in this class if any.
    modules: tuple[str, ...] = ()
    owner: str = ""

    @property
    def name(self) -> str:
        return self.signature.partition("(")[0]

    @property
    def is_function(self) -> bool:
        return "(" in self.signature

    @property
    def parameters(self) -> list[str]:
        return self.signature.partition("(")[2].rstrip(")").replace(",", " ").split()

    @property
    def is_essential(self) -> bool:
        """Whether every server stops without it."""
        return not (self.only_for or self.option)

    @property
    def changes_replies(self) -> bool:
        """Policy `observe` skips such a hook."""
        hook = self.hook or ""
        return hook.startswith(("frontend.", "pooling.")) and not hook.startswith("frontend.setup:")

    def __str__(self) -> str:
        return ".".join(filter(None, (self.modules[0], self.owner, self.signature)))


Table = dict[str, list[str | Need]]


def speedup(signature: str) -> Need:
    return Need(signature, only_for=FUSED_SAMPLING)


def placed(table: Table, option: str | None = None) -> Iterator[Need]:
    """A key is `module`, `module:Class` or `module | older module:Class`."""
    for place, needs in table.items():
        modules, _, owner = place.partition(":")
        for need in needs:
            need = Need(need) if isinstance(need, str) else need
            yield replace(need, modules=tuple(modules.split(" | ")), owner=owner, option=option)
