"""Every lifecycle decision. An event fires its first matching row, or none; then `Settle` fires until none matches."""

from statemachine import actions as do
from statemachine import guards as g
from statemachine.effects import (
    Attach,
    Backoff,
    Detach,
    IdleTimer,
    Release,
    StartFallback,
    StartRuntime,
    StartTrainer,
    StopTrainer,
)
from statemachine.events import Create, Delete, Expire, NeedFallback, Prewarm, Resume, Settle, Shutdown, Unload
from statemachine.reports import Done, Failed, RuntimeLost
from statemachine.row import Row
from statemachine.terms import State

COLD, WARM_IDLE, SERVING, DRAINING = State.COLD, State.WARM_IDLE, State.SERVING_N_TENANTS, State.DRAINING
UP = (WARM_IDLE, SERVING)
NOT_DRAINING = (COLD, *UP)
ANY = tuple(State)

# fmt: off
REQUESTS = (
    Row("R1", [Create, Resume, Prewarm], ANY, when=[g.closing], do=do.answer_closing,
        why="A closing service takes no new work."),
    Row("R2", [Resume], ANY, unless=[g.known], do=do.answer_gone,
        why="There is no such tenant to bring back."),
    Row("R3", [Create, Resume], ANY, when=[g.deleted], do=do.answer_gone,
        why="A deleted tenant never comes back."),
    Row("R4", [Create, Resume], ANY, when=[g.attached], do=do.answer_ok,
        why="The tenant is in the runtime already."),
    Row("R5", [Create], ANY, when=[g.conflicts_with_full], unless=[g.known], do=do.refuse_tenant,
        why="Full fine-tuning conflicts with every other present tenant, parked ones included."),
    Row("R6", [Create, Resume], ANY, when=[g.conflicts_with_full], do=do.answer_conflict,
        why="Nor may a tenant that was away return into such a clash."),
    Row("R7", [Create], ANY, unless=[g.known], do=do.add_tenant,
        why="A new tenant waits for a slot."),
    Row("R8", [Create, Resume], ANY, do=do.wait_for_attach,
        why="A returning tenant waits for a slot, and is no longer away."),
    Row("R9", [Delete], ANY, when=[g.known], do=do.mark_deleted,
        why="The tenant is to leave the runtime, and then the store."),
    Row("R10", [Delete], ANY, do=do.answer_ok,
        why="The tenant is gone already."),
    Row("R11", [Expire], ANY, when=[g.known], unless=[g.awaits_attach], do=do.mark_away,
        why="A silent client's tenant is to give up its slot, and conflicts with nobody."),
    Row("R12", [Prewarm], ANY, do=do.pin,
        why="The service itself wants inference up."),
    Row("R13", [Shutdown], ANY, unless=[g.closing], do=do.close,
        why="The service closes, and all who wait are told."),
    Row("R14", [Unload, Shutdown], ANY, do=do.unpin,
        why="The service no longer wants inference up."),
    Row("R15", [NeedFallback], ANY, when=[g.of_latest_epoch], do=do.wait_for_trainer,
        why="A sample that vLLM declined waits for the trainer's workers."),
    Row("R16", [NeedFallback], ANY, do=do.answer_stale,
        why="The sample was sent to an earlier runtime."),
)

REPORTS = (
    Row("C1", [Done[StartRuntime]], [COLD], when=[g.awaited], do=do.publish, to=WARM_IDLE,
        why="The runtime is up; only this row publishes a URL."),
    Row("C2", [Done[Release]], [DRAINING], when=[g.awaited], do=do.note_ended, to=COLD,
        why="Everything is freed."),
    Row("C3", [Done[StartTrainer], Done[StartFallback]], UP, when=[g.awaited], do=do.note_trainer_up,
        why="The trainer is up."),
    Row("C4", [Done[StopTrainer]], UP, when=[g.awaited], do=do.note_trainer_off,
        why="The trainer has stopped."),
    Row("C5", [Done[Attach]], [SERVING], when=[g.awaited], do=do.note_attached,
        why="The tenant has its slot."),
    Row("C6", [Done[Detach]], [SERVING], when=[g.awaited], do=do.note_detached,
        why="The tenant has left the runtime."),
    Row("C7", [Done[IdleTimer]], [WARM_IDLE], when=[g.awaited], do=do.stop_lingering,
        why="The idle timeout has passed."),
    Row("C8", [Done[Backoff]], [COLD, DRAINING], when=[g.awaited], do=do.note_ended,
        why="The pause after a fault is over."),
    Row("C9", [Done[StartRuntime], Done[StartTrainer], Done[StartFallback]], ANY,
        unless=[g.of_live_epoch], do=do.discard,
        why="A cancelled start finished anyway, and must not leak."),
    Row("C10", [Failed[Attach]], [SERVING], when=[g.awaited], do=do.fail_tenant,
        why="One tenant's trouble fails that tenant alone."),
    Row("C11", [Failed[StartRuntime], Failed[StartTrainer], Failed[StopTrainer], Failed[Detach]], NOT_DRAINING,
        when=[g.awaited], do=do.fail_runtime, to=DRAINING,
        why="The runtime cannot be trusted. Each waiter gets a strike, and fails at the limit."),
    Row("C12", [RuntimeLost], NOT_DRAINING,
        when=[g.of_latest_epoch, g.live_or_starting], do=do.drain_and_strike, to=DRAINING,
        why="The runtime is lost. Each waiter gets a strike, and fails at the limit."),
    Row("C13", [Failed[StartFallback]], UP, when=[g.awaited], do=do.fail_fallbacks,
        why="Only the declined samples fail, and vLLM serves the rest."),
)

SETTLING = (
    Row("S1", [Settle], NOT_DRAINING, when=[g.unload_waits, g.live_or_starting], do=do.drain, to=DRAINING,
        why="An unload or a shutdown was asked for."),
    Row("S2", [Settle], [SERVING], when=[g.dedicated, g.empty], do=do.drain, to=DRAINING,
        why="A full fine-tune took memory that was planned for all. Only new workers are sure to have it back."),
    Row("S3", [Settle], NOT_DRAINING, when=[g.deleted_parked], do=do.forget,
        why="The deleted tenant holds no slot, and is not being saved."),
    Row("S4", [Settle], [COLD], when=[g.unload_waits], do=do.answer_unloads,
        why="Nothing is left to unload."),
    Row("S5", [Settle], [COLD], when=[g.closing], unless=[g.closed], do=do.exit_service,
        why="The service has closed."),
    Row("S6", [Settle], [COLD], when=[g.tenant_waits], unless=[g.busy], do=do.start_runtime,
        why="A tenant needs a runtime."),
    Row("S7", [Settle], [COLD], when=[g.pinned], unless=[g.busy], do=do.start_runtime,
        why="The service wants inference up."),
    Row("S8", [Settle], UP, when=[g.prewarm_waits], do=do.answer_prewarms,
        why="Inference is up."),
    Row("S9", [Settle], [WARM_IDLE], when=[g.tenant_waits], do=do.disarm_timer, to=SERVING,
        why="A tenant has come."),
    Row("S10", [Settle], [WARM_IDLE], unless=[g.lingering, g.pinned], do=do.drain, to=DRAINING,
        why="Nobody wants the runtime."),
    Row("S11", [Settle], [WARM_IDLE], when=[g.trainer_up], unless=[g.lingering], do=do.stop_trainer,
        why="Only inference is pinned."),
    Row("S12", [Settle], [SERVING], when=[g.tenant_leaving], do=do.detach,
        why="A deleted or away tenant gives up its slot."),
    Row("S13", [Settle], [SERVING], when=[g.training_queued, g.trainer_off], do=do.start_trainer,
        why="A tenant needs the trainer, and the last one has stopped."),
    Row("S14", [Settle], [SERVING], when=[g.sampler_queued], unless=[g.dedicated], do=do.attach_sampler,
        why="Sampling needs no trainer."),
    Row("S15", [Settle], [SERVING], when=[g.lora_queued, g.trainer_up], unless=[g.dedicated], do=do.attach_lora,
        why="LoRA needs the trainer, and a runtime that is shared."),
    Row("S16", [Settle], [SERVING], when=[g.full_queued, g.trainer_up, g.empty], do=do.attach_full,
        why="Full fine-tuning needs the trainer, and the runtime to itself."),
    Row("S17", [Settle], [SERVING], when=[g.empty], unless=[g.tenant_waits], do=do.start_lingering, to=WARM_IDLE,
        why="The last tenant has left."),
    Row("S18", [Settle], [SERVING], when=[g.fallback_waits, g.trainer_off], do=do.start_fallback,
        why="A declined sample needs the trainer's workers."),
    Row("S19", [Settle], [SERVING], when=[g.fallback_waits, g.trainer_up], do=do.answer_fallbacks,
        why="The trainer's workers can take the declined samples."),
    Row("S20", [Settle], [COLD, WARM_IDLE, DRAINING], when=[g.fallback_waits], do=do.refuse_fallbacks,
        why="The declined samples have left the runtime with their tenants."),
)
# fmt: on

TABLE = (*REQUESTS, *REPORTS, *SETTLING)
