"""These actions restart a lost replica, and spread the runs evenly over the replicas."""

from statemachine.actions.tenants import begin_detach, park, strike
from statemachine.data import Data
from statemachine.effects import BalanceTimer, ReleaseReplica, ReplicaBackoff, SlowEffect, StartReplica
from statemachine.events import Event
from statemachine.replicas import ReplicaPhase
from statemachine.reports import Done, Failed, ReplicaLost
from statemachine.tenants import Phase
from statemachine.terms import ReplicaId, backoff_s

BALANCE_AFTER_S = 2.0


def release_replica(data: Data, lost: ReplicaLost) -> None:
    """Takes a lost replica out of service. Its runs count as detaching until their lanes have been closed."""
    data.replicas[lost.replica.index].phase = ReplicaPhase.RELEASING
    data.cancel(SlowEffect, home=lost.replica)
    runs = list(data.tenants.living_on(lost.replica.index))
    for run in runs:
        data.tenants.change(run.id, phase=Phase.DETACHING, moving=False)
    data.begin(ReleaseReplica, replica=lost.replica, runs=tuple(run.id for run in runs))
    strike(data, runs, lost.cause)


def park_runs(data: Data, done: Done[ReleaseReplica]) -> None:
    for run in done.effect.runs:
        park(data, run)
    back_off_replica(data, done)


def back_off_replica(data: Data, report: Done[ReleaseReplica] | Failed[StartReplica]) -> None:
    data.end(report.effect)
    replica = data.replicas[report.effect.replica.index]
    replica.phase = ReplicaPhase.BACKING_OFF
    data.begin(ReplicaBackoff, replica=replica.id, delay_s=backoff_s(replica.faults))
    replica.faults += 1


def start_replica(data: Data, done: Done[ReplicaBackoff]) -> None:
    data.end(done.effect)
    replica = data.replicas[done.effect.replica.index]
    replica.phase = ReplicaPhase.STARTING
    replica.id = ReplicaId(replica.id.index, replica.id.restarts + 1)
    data.begin(StartReplica, replica=replica.id)


def note_replica_up(data: Data, done: Done[StartReplica]) -> None:
    data.end(done.effect)
    data.replicas[done.effect.replica.index].phase = ReplicaPhase.UP


def start_balancing(data: Data, _: Event) -> None:
    data.balancing = True
    data.begin(BalanceTimer, delay_s=BALANCE_AFTER_S)


def stop_balancing(data: Data, done: Done[BalanceTimer]) -> None:
    data.end(done.effect)
    data.balancing = False


def move_run(data: Data, done: Done[BalanceTimer]) -> None:
    stop_balancing(data, done)
    run = data.tenants.living_on(data.up_replicas()[-1].id.index).last()
    data.tenants.change(run.id, moving=True)
    begin_detach(data, run)
