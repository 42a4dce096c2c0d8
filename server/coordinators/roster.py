"""Who has a seat in an experiment played in rounds, and who is overdue. The time is always passed in."""

from collections import Counter
from collections.abc import Iterator
from itertools import takewhile

from brigand.proto.rounds_pb2 import JoinRequest
from brigand.proto.stored_pb2 import Member, Run

# Only the latest are kept, so that agents that restart all day do not grow the store.
LOST_MEMBERS_KEPT = 100
# A member that sends heartbeats is absent after this long without one: as long as a ping takes to fail.
HEARTBEAT_TIMEOUT_S = 8
# Its multiples spread evenly over 64 bits.
GOLDEN_RATIO = 0x9E3779B97F4A7C15


class Roster:
    """The members of a `Run`. Seats are stored; attendance is not, so leases start afresh when the server does."""

    def __init__(self, run: Run, lease: float, now: float) -> None:
        self._run, self._lease = run, lease
        self._index()
        self._streams: Counter[int] = Counter()
        self._absent_since = dict.fromkeys(self._members, now)
        # The last heartbeat of each member that sends them, oldest first.
        self._beats: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Member]:
        """In order of rank."""
        return iter(self._members.values())

    def get(self, member_id: int) -> Member | None:
        return self._members.get(member_id)

    def seated_by(self, request: JoinRequest) -> Member | None:
        return self._by_request.get(request.request)

    def _index(self) -> None:
        self._members = {member.id: member for member in self._run.members}
        self._by_request = {member.request: member for member in self._run.members}

    def seat(self, request: JoinRequest, now: float) -> Member:
        run = self._run
        # The rank is part of the id, so that a delayed repeat of a lost member's Join cannot revive its old work.
        member_id = (request.request + (run.next_rank + 1) * GOLDEN_RATIO) % 2**64
        member = run.members.add(id=member_id, request=request.request, rank=run.next_rank, label=request.label[:100])
        member.concurrency, member.joined_round = max(request.concurrency, 1), run.round
        member.handed_in_at = run.current.clock
        run.next_rank += 1
        self._members[member_id] = self._by_request[request.request] = member
        self._absent_since[member_id] = now
        return member

    def unseat(self, member: Member, fate: str) -> None:
        run = self._run
        run.agents_lost += 1
        run.lost_regret += member.regret
        run.lost.add(rank=member.rank, label=member.label, pulls=member.pulls, fate=fate)
        del run.lost[:-LOST_MEMBERS_KEPT]
        self._absent_since.pop(member.id, None)
        del run.members[list(self._members).index(member.id)]
        self._index()

    def is_present(self, member: Member) -> bool:
        return member.id not in self._absent_since

    @property
    def anyone_present(self) -> bool:
        return len(self._absent_since) < len(self._members)

    def arrive(self, member_id: int, now: float) -> None:
        if member_id in self._members:
            self._streams[member_id] += 1
            self._mark_present(member_id, now)

    def _mark_present(self, member_id: int, now: float) -> None:
        if not self.anyone_present:
            # It may be the server that was cut off, so the others get a whole lease to follow.
            self._absent_since = dict.fromkeys(self._members, now)
        self._absent_since.pop(member_id, None)

    def beat(self, member_id: int, now: float) -> None:
        if member_id in self._members:
            self._beats.pop(member_id, None)
            self._beats[member_id] = now
            if member_id in self._streams:
                self._mark_present(member_id, now)

    def miss_beats(self, now: float) -> None:
        """A proxy keeps a frozen member's stream open, so its silence counts as a departure."""
        for member_id in list(takewhile(lambda each: now - self._beats[each] > HEARTBEAT_TIMEOUT_S, self._beats)):
            del self._beats[member_id]
            if member_id in self._members:
                self._absent_since.setdefault(member_id, now)

    def depart(self, member_id: int, now: float) -> None:
        self._streams[member_id] -= 1
        if self._streams[member_id] <= 0:
            del self._streams[member_id]
            if member_id in self._members:
                self._absent_since[member_id] = now

    def overdue(self, now: float) -> list[Member]:
        return [self._members[absent] for absent, since in self._absent_since.items() if now - since > self._lease]
