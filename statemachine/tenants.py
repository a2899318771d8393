"""The machine's view of the tenants, and the subsets of them that guards ask about.

Each subset is defined by one predicate and kept up to date on every change, so no guard ever scans the tenants.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any

from statemachine.events import Delete, RequestEvent
from statemachine.terms import Kind


class Phase(StrEnum):
    """Where a tenant is. A *parked* tenant is stored, but has no slot in the runtime."""

    PARKED = auto()
    ATTACHING = auto()
    ATTACHED = auto()
    DETACHING = auto()


@dataclass(frozen=True)
class TenantState:
    """What the machine knows of one tenant.

    A tenant is *away* if its client has gone silent, and *present* if it is neither away nor deleted.
    """

    id: str
    kind: Kind
    phase: Phase = Phase.PARKED
    ever_attached: bool = False
    away: bool = False
    deleted: bool = False
    # A run lives on the replica with this index, unless it is parked.
    home: int | None = None
    # The run is being detached only to be attached to an emptier replica.
    moving: bool = False
    # This counts the runtimes, and the homes of its own, that failed while the tenant waited for a slot.
    strikes: int = 0
    # These requests are answered once the tenant is attached.
    waiters: tuple[RequestEvent, ...] = ()
    # These requests are answered once the tenant is removed from the store.
    deletes: tuple[Delete, ...] = ()

    @property
    def present(self) -> bool:
        return not (self.away or self.deleted)

    @property
    def queued(self) -> bool:
        return self.phase is Phase.PARKED and (bool(self.waiters) or self.moving)


class Subset:
    """The tenants that meet a condition, in the order they came to meet it."""

    def __init__(self, condition: Callable[[TenantState], bool]) -> None:
        self._condition = condition
        # A plain dict finds its first key in linear time once many have been taken from the front.
        self._members: OrderedDict[str, TenantState] = OrderedDict()

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[TenantState]:
        return iter(self._members.values())

    def first(self) -> TenantState:
        return next(iter(self))

    def last(self) -> TenantState:
        return next(reversed(self._members.values()))

    def update(self, tenant: TenantState) -> None:
        if self._condition(tenant):
            self._members[tenant.id] = tenant
        else:
            self.drop(tenant.id)

    def drop(self, tenant_id: str) -> None:
        self._members.pop(tenant_id, None)


class TenantStates:
    """Every tenant's state by its id, with the subsets that the table needs."""

    def __init__(self, tenants: Iterable[TenantState] = ()) -> None:
        self._by_id: dict[str, TenantState] = {}
        self._subsets: list[Subset] = []
        self.present = self._subset(lambda t: t.present)
        self.present_full = self._subset(lambda t: t.present and t.kind is Kind.FULL)
        self.in_runtime = self._subset(lambda t: t.phase is not Phase.PARKED)
        self.waiting = self._subset(lambda t: bool(t.waiters))
        self.queued_samplers = self._subset(lambda t: t.queued and t.kind is Kind.SAMPLER)
        self.queued_loras = self._subset(lambda t: t.queued and t.kind is Kind.LORA)
        self.queued_full = self._subset(lambda t: t.queued and t.kind is Kind.FULL)
        self.leaving = self._subset(lambda t: t.phase is Phase.ATTACHED and not t.present)
        self.forgettable = self._subset(lambda t: t.phase is Phase.PARKED and t.deleted)
        self.moving = self._subset(lambda t: t.moving)
        self._by_home: defaultdict[int, Subset] = defaultdict(lambda: Subset(lambda _: True))
        for tenant in tenants:
            self.put(tenant)

    @classmethod
    def restored(cls, kinds: Mapping[str, Kind]) -> "TenantStates":
        """Returns the tenants that an earlier server stored, all of them parked.

        A full fine-tune can be stored beside other tenants only if some were away. The store does not say which, so all
        count as away until they ask again.
        """
        away = len(kinds) > 1 and Kind.FULL in kinds.values()
        return cls(TenantState(tenant, kind, ever_attached=True, away=away) for tenant, kind in kinds.items())

    def _subset(self, condition: Callable[[TenantState], bool]) -> Subset:
        self._subsets.append(Subset(condition))
        return self._subsets[-1]

    def __contains__(self, tenant_id: str) -> bool:
        return tenant_id in self._by_id

    def __getitem__(self, tenant_id: str) -> TenantState:
        return self._by_id[tenant_id]

    def __iter__(self) -> Iterator[TenantState]:
        return iter(self._by_id.values())

    def get(self, tenant_id: str) -> TenantState | None:
        return self._by_id.get(tenant_id)

    def living_on(self, replica: int) -> Subset:
        """Returns the runs whose home this replica is, including those that are being attached or detached."""
        return self._by_home[replica]

    def put(self, tenant: TenantState) -> None:
        before = self._by_id.get(tenant.id)
        if before and before.home is not None and before.home != tenant.home:
            self._by_home[before.home].drop(tenant.id)
        if tenant.home is not None:
            self._by_home[tenant.home].update(tenant)
        self._by_id[tenant.id] = tenant
        for subset in self._subsets:
            subset.update(tenant)

    def change(self, tenant_id: str, **changes: Any) -> None:
        self.put(replace(self._by_id[tenant_id], **changes))

    def remove(self, tenant_id: str) -> None:
        del self._by_id[tenant_id]
        for subset in self._subsets:
            subset.drop(tenant_id)
