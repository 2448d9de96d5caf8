"""Many sessions' transactions inside one real transaction. No I/O.

What the sessions do is a stack of segments, each of which begins at a savepoint and has one owner.
A commit marks its owner's segments kept, and sends nothing. A rollback marks them dead, and the dead are
undone once they are on top. A session's own savepoints are only positions in the stack. Plain reads leave
no segment, so readers come and go freely.

One order has no equivalent on a single connection: a write is rolled back after another session has
committed on top of it. `check` finds that, and then nothing may commit.
"""

from enum import Enum, auto
from operator import attrgetter

from msgspec import field

from onceward.core.errors import SetupError
from onceward.core.transient import Transient
from onceward.db.drivers.sqlalchemy.statements import Kind, depends_on, tables_written

_OWNER = attrgetter("owner")
_COMPACT_EVERY = 8
_MAX_SEGMENTS = 2000


class Party(Transient):
    """One session's transaction."""

    given: bool = False  # its connection was given to work or a block, which commits by returning
    # Its savepoints: a name, and the next segment's number.
    marks: list[tuple[str, int]] = field(default_factory=list)
    failed: bool = False  # PostgreSQL would refuse its statements until it rolls back
    lost: bool = False  # its writes were undone without its asking
    changed: bool = False
    unlocked: bool = False  # its locks ended with the real transaction
    worker: object = None  # the task or thread that last wrote for it

    @property
    def since(self) -> int:
        return self.marks[-1][1] if self.marks else 0


class State(Enum):
    PENDING = auto()
    KEPT = auto()
    DEAD = auto()
    RIDING = auto()  # Onceward's own statements, and spent locks: undone with whatever is beneath
    BLOCK = auto()  # an open block, whose savepoint must survive


class Segment(Transient):
    number: int
    savepoint: str | None
    state: State
    owner: Party | None = None
    kind: Kind = Kind.READ
    writes: set[str] = field(default_factory=set)
    has_own_write: bool = False  # Onceward's, which the end of a reader's locks must not undo
    awaits_write: bool = False  # an event lies on it, and counts as part of whatever its owner writes


def interleaved() -> SetupError:
    return SetupError(
        "Two sessions wrote in turn inside protected work, where they share one connection, and the result "
        "could differ from what each asked for. Nothing was committed. Commit or roll back one session "
        "before the other writes."
    )


class Journal(Transient):
    spare: str | None  # a savepoint after which there have only been plain reads
    segments: list[Segment] = field(default_factory=list)
    next_number: int = 0
    dead: bool = False
    _compact_at: int = _COMPACT_EVERY

    def continues(self, party: Party, sql: str) -> bool:
        """Add a write, if it is the usual one: the only party so far has written, and goes on."""
        if len(self.segments) != 1 or self.spare or party.marks:
            return False
        (only,) = self.segments
        if only.owner is not party or only.kind is not Kind.WRITE:
            return False
        only.writes.add(sql)
        return True

    def on_top(self, party: Party) -> bool:
        """Whether `party` can go on without a new savepoint."""
        if self.spare is not None or not self.segments:
            return False
        top = self.segments[-1]
        return top.owner is party and not (party.marks and top.number < party.since)

    def add(self, party: Party, kind: Kind, sql: str) -> None:
        segments = self.segments
        if kind is Kind.WRITE:
            for each in segments:
                other = each.owner
                if other is party:
                    if each.awaits_write:
                        each.kind = Kind.WRITE
                elif other and not other.given and self._meets(sql, each):
                    raise interleaved()
        if self.on_top(party):
            top = segments[-1]
        elif len(segments) > _MAX_SEGMENTS:
            raise interleaved()
        else:
            top = self._push(State.PENDING, party)
        if kind > top.kind:
            top.kind = kind
        if kind is Kind.WRITE:
            top.writes.add(sql)

    @staticmethod
    def _meets(sql: str, segment: Segment) -> bool:
        """Unprotected, `sql` would not see that segment's rows."""
        return depends_on(sql, {table for write in segment.writes for table in tables_written(write)})

    def add_own(self, kind: Kind) -> None:
        """Onceward's own write, such as an outbox message, shares the fate of the session that is writing."""
        unsure = self.dead or any(each.owner and each.kind is Kind.CALL for each in self.segments)
        if kind is Kind.WRITE and unsure:
            self._push(State.KEPT)
        elif self.spare or not self.segments or self.segments[-1].state is not State.RIDING:
            self._push(State.RIDING)
        self.segments[-1].has_own_write |= kind is Kind.WRITE

    def _push(self, state: State, owner: Party | None = None) -> Segment:
        segment = Segment(self.next_number, self.spare, state, owner)
        self.segments.append(segment)
        self.next_number += 1
        self.spare = None
        return segment

    def pending(self, party: Party) -> Kind:
        """The most that `party` has done and not committed."""
        most = Kind.READ
        for each in self.segments:
            if each.owner is party and each.kind > most:
                most = each.kind
        return most

    def parties(self) -> set[Party]:
        """Those that have anything pending."""
        return set(filter(None, map(_OWNER, self.segments)))

    def end(self, party: Party, *, keep: bool, since: int = 0) -> None:
        for each in self.segments:
            if each.owner is party and each.number >= since:
                each.owner = None
                if each.kind < Kind.CALL and (keep or each.has_own_write or each is not self.segments[-1]):
                    each.state = State.RIDING
                elif keep:
                    each.state = State.KEPT
                else:
                    each.state, self.dead = State.DEAD, True

    def take_dead(self) -> str | None:
        """Forget the dead segments that can be undone now, and give the savepoint that undoes them."""
        lowest = None
        for position in reversed(range(len(self.segments))):
            each = self.segments[position]
            if each.state not in (State.DEAD, State.RIDING):
                break
            if each.state is State.DEAD and each.savepoint:
                lowest = position
        if lowest is None:
            return None
        savepoint = self.segments[lowest].savepoint
        self._cut(lowest, savepoint)
        return savepoint

    def _cut(self, position: int, savepoint: str | None) -> None:
        del self.segments[position:]
        self.spare = savepoint
        self.dead = any(each.state is State.DEAD for each in self.segments)

    def check(self) -> None:
        """Raise if something kept lies on top of something dead."""
        dead = False
        for each in self.segments:
            dead = dead or each.state is State.DEAD
            if dead and each.state is State.KEPT:
                raise interleaved()

    def open_block(self, savepoint: str) -> Segment:
        if self.spare:
            self._push(State.RIDING)
        block = self._push(State.BLOCK)
        self.spare = savepoint
        return block

    def undo_block(self, block: Segment, savepoint: str) -> None:
        position = self.segments.index(block)
        for each in self.segments[position:]:
            if each.owner:
                each.owner.lost = True
        self._cut(position, savepoint)

    def compact(self) -> str | None:
        """Merge top segments that share a fate, and give the savepoint to release. Loops stay shallow so."""
        segments = self.segments
        if len(segments) < self._compact_at:
            return None
        lowest, shared = len(segments), None
        for position in reversed(range(len(segments))):
            each = segments[position]
            if each.state is State.RIDING:
                lowest = lowest if shared else position
                continue
            if each.state in (State.DEAD, State.BLOCK):
                break
            fate = (each.owner, each.owner and sum(number <= each.number for _, number in each.owner.marks))
            if shared not in (None, fate):
                break
            lowest, shared = position, fate
        merged = segments[lowest + 1 :]
        del segments[lowest + 1 :]
        for each in merged:
            segments[-1].kind = max(segments[-1].kind, each.kind)
            segments[-1].writes |= each.writes
            segments[-1].has_own_write |= each.has_own_write
            segments[-1].awaits_write |= each.awaits_write
        self._compact_at = len(segments) + _COMPACT_EVERY
        return next((each.savepoint for each in merged if each.savepoint), None)
