"""The conditions of the table's rows. A guard changes nothing, and its cost does not grow with the tenants."""

from statemachine.data import Data, ServicePhase, TrainerPhase
from statemachine.effects import SlowEffect
from statemachine.events import Create, Delete, Event, Expire, NeedFallback, Resume
from statemachine.replicas import ReplicaPhase
from statemachine.reports import Done, Failed, ReplicaLost, RuntimeLost
from statemachine.tenants import Phase
from statemachine.terms import Kind

# About the event's tenant


def known(data: Data, event: Create | Resume | Delete | Expire) -> bool:
    return event.tenant in data.tenants


def deleted(data: Data, event: Create | Resume) -> bool:
    return known(data, event) and data.tenants[event.tenant].deleted


def attached(data: Data, event: Create | Resume) -> bool:
    return known(data, event) and data.tenants[event.tenant].phase is Phase.ATTACHED


def awaits_attach(data: Data, event: Expire) -> bool:
    return bool(data.tenants[event.tenant].waiters)


def conflicts_with_full(data: Data, event: Create | Resume) -> bool:
    """Returns whether another tenant is present, and one of the two is a full fine-tune."""
    tenants = data.tenants
    kind = event.kind if isinstance(event, Create) and not known(data, event) else tenants[event.tenant].kind
    rivals = tenants.present if kind is Kind.FULL else tenants.present_full
    return any(other.id != event.tenant for other in rivals)


# About a report


def awaited(data: Data, event: Done[SlowEffect] | Failed[SlowEffect]) -> bool:
    return event.effect.ticket in data.awaited


def of_live_epoch(data: Data, event: Done[SlowEffect]) -> bool:
    return data.runtime is not None and data.runtime.epoch == event.effect.epoch


def of_latest_epoch(data: Data, event: RuntimeLost | ReplicaLost | NeedFallback) -> bool:
    return event.epoch == data.epoch


def of_running_replica(data: Data, event: ReplicaLost) -> bool:
    replica = data.replicas[event.replica.index]
    return of_latest_epoch(data, event) and replica.id == event.replica and replica.phase is ReplicaPhase.UP


# About the replicas


def one_replica_up(data: Data, _: Event) -> bool:
    return len(data.up_replicas()) == 1


def unbalanced(data: Data, _: Event) -> bool:
    """Returns whether moving the fullest replica's newest run would spread the runs better, and may begin now."""
    up = data.up_replicas()
    fewest, most = (data.tenants.living_on(replica.id.index) for replica in (up[0], up[-1]))
    return len(most) - len(fewest) >= 2 and most.last().phase is Phase.ATTACHED and not data.tenants.moving


def balancing(data: Data, _: Event) -> bool:
    return data.balancing


# About the service and its runtime


def closing(data: Data, _: Event) -> bool:
    return data.service is not ServicePhase.OPEN


def closed(data: Data, _: Event) -> bool:
    return data.service is ServicePhase.CLOSED


def live_or_starting(data: Data, _: Event) -> bool:
    return data.runtime is not None or data.starting


def busy(data: Data, _: Event) -> bool:
    return bool(data.awaited)


def pinned(data: Data, _: Event) -> bool:
    return data.pinned


def lingering(data: Data, _: Event) -> bool:
    return data.lingering


def dedicated(data: Data, _: Event) -> bool:
    return data.dedicated


def trainer_off(data: Data, _: Event) -> bool:
    return data.trainer is TrainerPhase.OFF


def trainer_up(data: Data, _: Event) -> bool:
    return data.trainer is TrainerPhase.UP


def prewarm_waits(data: Data, _: Event) -> bool:
    return bool(data.prewarms)


def fallback_waits(data: Data, _: Event) -> bool:
    return bool(data.fallbacks)


def unload_waits(data: Data, _: Event) -> bool:
    return bool(data.unloads)


# About all the tenants


def empty(data: Data, _: Event) -> bool:
    return not data.tenants.in_runtime


def tenant_waits(data: Data, _: Event) -> bool:
    return bool(data.tenants.waiting)


def sampler_queued(data: Data, _: Event) -> bool:
    return bool(data.tenants.queued_samplers)


def lora_queued(data: Data, _: Event) -> bool:
    return bool(data.tenants.queued_loras)


def full_queued(data: Data, _: Event) -> bool:
    return bool(data.tenants.queued_full)


def training_queued(data: Data, event: Event) -> bool:
    return lora_queued(data, event) or full_queued(data, event)


def tenant_leaving(data: Data, _: Event) -> bool:
    return bool(data.tenants.leaving)


def deleted_parked(data: Data, _: Event) -> bool:
    return bool(data.tenants.forgettable)
