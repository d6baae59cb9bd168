"""The notation of `table.py`: one name that we need from vLLM, and what its absence means."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

NO_STAND_IN = object()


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
    # Without it we only lose speed.
    is_speedup: bool = False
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

    def __str__(self) -> str:
        return ".".join(filter(None, (self.modules[0], self.owner, self.signature)))


def speedup(signature: str) -> Need:
    return Need(signature, is_speedup=True)


def placed(table: dict[str, list[str | Need]]) -> Iterator[Need]:
    """A key is `module`, `module:Class` or `module | older module:Class`."""
    for place, needs in table.items():
        modules, _, owner = place.partition(":")
        for need in needs:
            need = Need(need) if isinstance(need, str) else need
            yield replace(need, modules=tuple(modules.split(" | ")), owner=owner)
