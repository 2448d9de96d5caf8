"""The base of the objects that each request makes."""

import msgspec


class Transient(msgspec.Struct, eq=False):
    """A struct gets its fields and defaults in C. A request makes twenty, and `__init__`s would add up."""

    # Fields hold keys and bodies, which must stay out of tracebacks.
    __repr__ = object.__repr__

    def __rich_repr__(self) -> list[tuple[str, object]]:
        return []
