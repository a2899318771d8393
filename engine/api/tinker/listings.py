"""Describes stored sessions, runs and checkpoints in the JSON that the SDK's REST client reads."""

from datetime import UTC, datetime
from typing import Literal

from engine.api.tinker.fields import Paging
from engine.records.requests import CheckpointKind
from engine.records.weights import AdapterSpec
from engine.store import Checkpoint, Run, Session, Store

CheckpointType = Literal["training", "sampler", "external"]

CHECKPOINT_TYPES: dict[CheckpointKind, CheckpointType] = {
    "weights": "training",
    "sampler_weights": "sampler",
    "external_weights": "external",
}


def moment(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)


def cursor(paging: Paging, total: int) -> dict[str, int]:
    return {"offset": paging.offset, "limit": total if paging.limit is None else paging.limit, "total_count": total}


def rank_of(spec: AdapterSpec) -> dict[str, object]:
    return {"is_lora": spec.rank > 0, "lora_rank": spec.rank or None}


def optimizer_of(trained: Run | Checkpoint) -> dict[str, object]:
    """Returns the field that names the optimizer. It is left out for AdamW, the only one that older SDKs know."""
    return {} if trained.optimizer == "adamw" else {"optimizer_config": {"type": trained.optimizer, "version": 1}}


def listed_checkpoint(checkpoint: Checkpoint) -> dict[str, object]:
    return {
        "checkpoint_id": f"{checkpoint.kind}/{checkpoint.name}",
        "checkpoint_type": CHECKPOINT_TYPES[checkpoint.kind],
        "tinker_path": checkpoint.path,
        "time": moment(checkpoint.created_at),
        "expires_at": None if checkpoint.expires_at is None else moment(checkpoint.expires_at),
        "size_bytes": checkpoint.size_bytes,
        "public": checkpoint.public,
        "user_metadata": checkpoint.user_metadata,
        "base_model": checkpoint.base_model,
    }


def listed_run(run: Run, store: Store) -> dict[str, object]:
    def newest(kind: CheckpointKind) -> dict[str, object] | None:
        return next(map(listed_checkpoint, store.checkpoints.page(run_id=run.id, kind=kind, limit=1).items), None)

    return {
        "training_run_id": run.id,
        "base_model": run.base_model,
        "model_owner": run.owner,
        "last_request_time": moment(run.last_request_at),
        "last_checkpoint": newest("weights"),
        "last_sampler_checkpoint": newest("sampler_weights"),
        "user_metadata": run.user_metadata,
        **rank_of(run.spec),
    }


def listed_session(session: Session, store: Store) -> dict[str, object]:
    runs = store.runs.page(session_id=session.id).items
    checkpoints = [checkpoint for run in runs for checkpoint in store.checkpoints.page(run_id=run.id).items]
    return {
        "session_id": session.id,
        "created_at": moment(session.created_at),
        "owner": session.owner,
        "project_id": session.project_id or "",
        "display_name": session.display_name,
        "user_metadata": session.user_metadata,
        "status": _status(session),
        "checkpoints_count": len(checkpoints),
        "checkpoint_storage_bytes": sum(checkpoint.size_bytes for checkpoint in checkpoints),
    }


def status_type(session: Session) -> str:
    if session.finish_reason is None:
        return "active"
    return "client_finished" if session.finish_reason in ("success", "errored", "interrupted") else "cancelled"


def _status(session: Session) -> dict[str, object]:
    return {"type": status_type(session), "reason": {"type": session.finish_reason}, "detail": session.finish_detail}
