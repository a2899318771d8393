"""The transition table, which holds every lifecycle decision.

An event fires its first matching row, or none. Then `Settle` fires again and again until no row matches. Users read
each row's `why` on the status page, in the log and in the manual.
"""

from statemachine import guards as g
from statemachine.actions import answers, replicas, runtime, tenants, trainer
from statemachine.effects import (
    Attach,
    Backoff,
    BalanceTimer,
    Detach,
    IdleTimer,
    Release,
    ReleaseReplica,
    ReplicaBackoff,
    StartFallback,
    StartReplica,
    StartRuntime,
    StartTrainer,
    StopTrainer,
)
from statemachine.events import Create, Delete, Expire, NeedFallback, Prewarm, Resume, Settle, Shutdown, Unload
from statemachine.reports import Done, Failed, ReplicaLost, RuntimeLost
from statemachine.row import Row
from statemachine.terms import State

COLD, WARM_IDLE, SERVING, DRAINING = State.COLD, State.WARM_IDLE, State.SERVING_N_TENANTS, State.DRAINING
UP = (WARM_IDLE, SERVING)
NOT_DRAINING = (COLD, *UP)
ANY = tuple(State)

# fmt: off
REQUESTS = (
    Row("R1", [Create, Resume, Prewarm], ANY, when=[g.closing], do=answers.answer_closing,
        why="The server is shutting down, so it takes no new work."),
    Row("R2", [Resume], ANY, unless=[g.known], do=answers.answer_gone,
        why="The tenant does not exist, so it cannot be resumed."),
    Row("R3", [Create, Resume], ANY, when=[g.deleted], do=answers.answer_gone,
        why="The tenant was deleted, so it cannot come back."),
    Row("R4", [Create, Resume], ANY, when=[g.attached], do=answers.answer_ok,
        why="The tenant is already attached to the runtime."),
    Row("R5", [Create], ANY, when=[g.conflicts_with_full], unless=[g.known], do=tenants.refuse_tenant,
        why="The new tenant is refused, because full fine-tuning cannot share the model, even with a parked tenant."),
    Row("R6", [Create, Resume], ANY, when=[g.conflicts_with_full], do=answers.answer_conflict,
        why="The returning tenant is refused but keeps its state, because full fine-tuning cannot share the model."),
    Row("R7", [Create], ANY, unless=[g.known], do=tenants.add_tenant,
        why="A new tenant starts to wait for a slot."),
    Row("R8", [Create, Resume], ANY, do=tenants.wait_for_attach,
        why="A returning tenant starts to wait for a slot, and its client counts as present again."),
    Row("R9", [Delete], ANY, when=[g.known], do=tenants.mark_deleted,
        why="The tenant is marked as deleted. It will be detached, and then removed from the store."),
    Row("R10", [Delete], ANY, do=answers.answer_ok,
        why="The tenant does not exist, so there is nothing to delete."),
    Row("R11", [Expire], ANY, when=[g.known], unless=[g.awaits_attach], do=tenants.mark_away,
        why="The tenant's client has gone silent, so the tenant will give up its slot and block nobody."),
    Row("R12", [Prewarm], ANY, do=runtime.pin,
        why="A prewarm keeps inference up until the next unload, even without tenants."),
    Row("R13", [Shutdown], ANY, unless=[g.closing], do=runtime.close,
        why="The server starts to shut down, and fails the requests that wait for a runtime."),
    Row("R14", [Unload, Shutdown], ANY, do=runtime.unpin,
        why="An unload ends any prewarm, and waits until the runtime has been released."),
    Row("R15", [NeedFallback], ANY, when=[g.of_latest_epoch], do=trainer.wait_for_trainer,
        why="A sample that vLLM declined waits for the trainer's workers to take it."),
    Row("R16", [NeedFallback], ANY, do=answers.answer_stale,
        why="The declined sample was sent to an earlier runtime, so it must be sent again."),
)

REPORTS = (
    Row("C1", [Done[StartRuntime]], [COLD], when=[g.awaited], do=runtime.publish, to=WARM_IDLE,
        why="The runtime has started, so its proxy URL is published."),
    Row("C2", [Done[Release]], [DRAINING], when=[g.awaited], do=runtime.note_ended, to=COLD,
        why="The runtime has been released, and its devices are free."),
    Row("C3", [Done[StartTrainer], Done[StartFallback]], UP, when=[g.awaited], do=trainer.note_trainer_up,
        why="The trainer has started."),
    Row("C4", [Done[StopTrainer]], UP, when=[g.awaited], do=trainer.note_trainer_off,
        why="The trainer has stopped."),
    Row("C5", [Done[Attach]], [SERVING], when=[g.awaited], do=tenants.note_attached,
        why="The tenant has been attached, and has its slot."),
    Row("C6", [Done[Detach]], [SERVING], when=[g.awaited], do=tenants.note_detached,
        why="The tenant has been detached, and is parked."),
    Row("C7", [Done[IdleTimer]], [WARM_IDLE], when=[g.awaited], do=runtime.stop_lingering,
        why="The runtime has had no tenant for the whole idle timeout."),
    Row("C8", [Done[Backoff]], [COLD, DRAINING], when=[g.awaited], do=runtime.note_ended,
        why="The backoff after a failure is over, so a new runtime may start."),
    Row("C9", [Done[StartRuntime], Done[StartTrainer], Done[StartFallback]], ANY,
        unless=[g.of_live_epoch], do=runtime.discard,
        why="A cancelled start finished anyway, so what it allocated is freed."),
    Row("C10", [Failed[Attach]], [SERVING], when=[g.awaited], do=tenants.fail_tenant,
        why="A tenant could not be attached. Its request fails, and the other tenants carry on."),
    Row("C11", [Failed[StartRuntime], Failed[StartTrainer], Failed[StopTrainer], Failed[Detach],
                Failed[ReleaseReplica]], NOT_DRAINING,
        when=[g.awaited], do=runtime.fail_runtime, to=DRAINING,
        why="A start, stop or detach failed, so the runtime is released. Waiting requests use up one attempt."),
    Row("C12", [RuntimeLost], NOT_DRAINING,
        when=[g.of_latest_epoch, g.live_or_starting], do=runtime.drain_and_strike, to=DRAINING,
        why="The runtime has crashed or hung, so it is released. Waiting requests use up one attempt."),
    Row("C13", [Failed[StartFallback]], UP, when=[g.awaited], do=trainer.fail_fallbacks,
        why="The trainer could not start for the samples that vLLM declined. They fail, and vLLM serves the rest."),
    Row("C14", [ReplicaLost], UP, when=[g.of_running_replica, g.one_replica_up],
        do=runtime.drain_and_strike, to=DRAINING,
        why="The only running replica has crashed or hung, so the runtime is released, as if it had been lost."),
    Row("C15", [ReplicaLost], UP, when=[g.of_running_replica], do=replicas.release_replica,
        why="A replica has crashed or hung, so it alone is released. Its waiting runs use up one attempt."),
    Row("C16", [Done[ReleaseReplica]], UP, when=[g.awaited], do=replicas.park_runs,
        why="The lost replica has been released. Its runs are parked, and may get another home."),
    Row("C17", [Done[ReplicaBackoff]], UP, when=[g.awaited], do=replicas.start_replica,
        why="The backoff after a replica's failure is over, so it is started again."),
    Row("C18", [Done[StartReplica]], UP, when=[g.awaited], do=replicas.note_replica_up,
        why="The replica is up again, and takes runs and samples."),
    Row("C19", [Failed[StartReplica]], UP, when=[g.awaited], do=replicas.back_off_replica,
        why="The replica could not start, and is tried again after a longer backoff. The others carry on."),
    Row("C20", [Done[BalanceTimer]], UP, when=[g.awaited, g.unbalanced], do=replicas.move_run,
        why="The runs are still spread unevenly, so the fullest replica's newest run is saved and moved."),
    Row("C21", [Done[BalanceTimer]], UP, when=[g.awaited], do=replicas.stop_balancing,
        why="No run needs to be moved any longer."),
)

SETTLING = (
    Row("S1", [Settle], NOT_DRAINING, when=[g.unload_waits, g.live_or_starting], do=runtime.drain, to=DRAINING,
        why="An unload or a shutdown was asked for, so the tenants are saved and the runtime is released."),
    Row("S2", [Settle], [SERVING], when=[g.dedicated, g.empty], do=runtime.drain, to=DRAINING,
        why="A full fine-tune has left. Only new workers are sure to get back the shared memory that it took."),
    Row("S3", [Settle], NOT_DRAINING, when=[g.deleted_parked], do=tenants.forget,
        why="The deleted tenant holds no slot and is not being saved, so it is removed from the store."),
    Row("S4", [Settle], [COLD], when=[g.unload_waits], do=answers.answer_unloads,
        why="No runtime is left, so the unload is complete."),
    Row("S5", [Settle], [COLD], when=[g.closing], unless=[g.closed], do=runtime.exit_service,
        why="No runtime is left, so the shutdown is complete."),
    Row("S6", [Settle], [COLD], when=[g.tenant_waits], unless=[g.busy], do=runtime.start_runtime,
        why="A tenant is waiting, so a runtime is started."),
    Row("S7", [Settle], [COLD], when=[g.pinned], unless=[g.busy], do=runtime.start_runtime,
        why="The model is to be prewarmed, so a runtime is started."),
    Row("S8", [Settle], UP, when=[g.prewarm_waits], do=answers.answer_prewarms,
        why="Inference is up, so the prewarm is complete."),
    Row("S9", [Settle], [WARM_IDLE], when=[g.tenant_waits], do=runtime.disarm_timer, to=SERVING,
        why="A tenant is waiting, so the idle runtime starts to serve."),
    Row("S10", [Settle], [WARM_IDLE], unless=[g.lingering, g.pinned], do=runtime.drain, to=DRAINING,
        why="The runtime has no tenant and is neither prewarmed nor kept warm, so it is released."),
    Row("S11", [Settle], [WARM_IDLE], when=[g.trainer_up], unless=[g.lingering], do=trainer.stop_trainer,
        why="A prewarm keeps only inference up, so the idle trainer is stopped."),
    Row("S12", [Settle], [SERVING], when=[g.tenant_leaving], do=tenants.detach,
        why="A tenant was deleted or its client has gone silent, so it gives up its slot."),
    Row("S13", [Settle], [SERVING], when=[g.training_queued, g.trainer_off], do=trainer.start_trainer,
        why="A training tenant is waiting and the trainer is off, so the trainer is started."),
    Row("S14", [Settle], [SERVING], when=[g.sampler_queued], unless=[g.dedicated], do=tenants.attach_sampler,
        why="A sampling tenant is attached at once, because it needs no trainer."),
    Row("S15", [Settle], [SERVING], when=[g.lora_queued, g.trainer_up], unless=[g.dedicated], do=tenants.attach_lora,
        why="A LoRA tenant is attached to the running replica that has the fewest runs."),
    Row("S16", [Settle], [SERVING], when=[g.full_queued, g.trainer_up, g.empty], do=tenants.attach_full,
        why="A full fine-tune is attached, because the trainer is up and the runtime has no other tenant."),
    Row("S17", [Settle], [SERVING], when=[g.empty], unless=[g.tenant_waits], do=runtime.start_lingering, to=WARM_IDLE,
        why="The last tenant has left, so the runtime is idle."),
    Row("S18", [Settle], [SERVING], when=[g.fallback_waits, g.trainer_off], do=trainer.start_fallback,
        why="A sample that vLLM declined is waiting, so the trainer's workers are started."),
    Row("S19", [Settle], [SERVING], when=[g.fallback_waits, g.trainer_up], do=answers.answer_fallbacks,
        why="The trainer's workers are up, so they take the samples that vLLM declined."),
    Row("S20", [Settle], [COLD, WARM_IDLE, DRAINING], when=[g.fallback_waits], do=answers.refuse_fallbacks,
        why="The runtime has stopped serving, so the samples that vLLM declined must be sent again."),
    Row("S21", [Settle], [SERVING], when=[g.unbalanced], unless=[g.balancing], do=replicas.start_balancing,
        why="One replica has at least two runs more than another, so a run will be moved if that lasts."),
)
# fmt: on

TABLE = (*REQUESTS, *REPORTS, *SETTLING)


def edges() -> dict[tuple[State, State], list[Row]]:
    """Returns the rows that lead from one state to another, for the diagrams in the manual and on the status page."""
    found: dict[tuple[State, State], list[Row]] = {}
    for source in State:
        for row in TABLE:
            if row.to and source in row.at:
                found.setdefault((source, row.to), []).append(row)
    return found
