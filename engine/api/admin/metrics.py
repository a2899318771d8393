"""Serves `/metrics` for Prometheus. No label holds a user's name or a tenant's id."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from engine.api.admin.inspection import measure_usage
from engine.api.admin.viewer import Viewer
from engine.api.common.services import services_of
from engine.lifecycle.lifecycle import Lifecycle
from engine.lifecycle.models import ServedModel
from engine.records.wire import Usage
from statemachine import Kind, State
from statemachine.replicas import ReplicaPhase
from statemachine.tenants import Phase

router = APIRouter()


@router.get("/metrics")
async def metrics(request: Request, _: Viewer) -> Response:
    services = services_of(request)
    usages = await asyncio.gather(*(measure_usage(model.lifecycle) for model in services.models))
    by_model = {model.info.name: _of_model(model, usage) for model, usage in zip(services.models, usages, strict=True)}
    families = _merged(by_model, "model")
    store = GaugeMetricFamily(
        "warmloop_store_busy_seconds", "Time spent in transactions", services.store.database.busy_s
    )
    collectors: tuple[Collector, ...] = (_Collected([*families, store]), PROCESS_COLLECTOR)
    return Response(b"".join(map(generate_latest, collectors)), media_type=CONTENT_TYPE_LATEST)


@dataclass(frozen=True)
class _Collected(Collector):
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def _of_model(model: ServedModel, usages: list[Usage | None]) -> list[Metric]:
    by_replica = {str(index): list(_of_worker(usage)) if usage else [] for index, usage in enumerate(usages)}
    return [
        *_of_machine(model.lifecycle),
        *_merged(by_replica, "replica"),
        *model.lanes.metrics.registry.collect(),
    ]


def _merged(by_source: dict[str, list[Metric]], label: str) -> list[Metric]:
    """Merges several sources' metrics into one family for each name. If there is more than one, `label` names it."""
    if len(by_source) == 1:
        return next(iter(by_source.values()))
    merged: dict[str, Metric] = {}
    for source, families in by_source.items():
        for family in families:
            samples = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type)).samples
            samples += [sample._replace(labels=sample.labels | {label: source}) for sample in family.samples]
    return list(merged.values())


def _of_machine(lifecycle: Lifecycle) -> Iterator[Metric]:
    data = lifecycle.data
    states = GaugeMetricFamily("warmloop_state", "1 for the runtime's present state", labels=["state"])
    for state in State:
        states.add_metric([state.name], state is data.state)
    yield states

    yield GaugeMetricFamily("warmloop_epoch", "The number of the latest runtime", data.epoch)

    transitions = CounterMetricFamily(
        "warmloop_transitions", "Transitions of the state machine", labels=["row", "source", "dest"]
    )
    for labels, count in lifecycle.history.counts.items():
        transitions.add_metric(labels, count)
    yield transitions

    tenants = GaugeMetricFamily("warmloop_tenants", "Tenants by kind and phase", labels=["kind", "phase"])
    counts = Counter((tenant.kind, tenant.phase) for tenant in data.tenants)
    for kind, phase in product(Kind, Phase):
        tenants.add_metric([kind, phase], counts[kind, phase])
    yield tenants

    up = GaugeMetricFamily("warmloop_replica_up", "1 for a replica that is up", labels=["replica"])
    runs = GaugeMetricFamily("warmloop_replica_runs", "Runs whose home is this replica", labels=["replica"])
    restarts = CounterMetricFamily(
        "warmloop_replica_restarts", "Restarts of a replica in this epoch", labels=["replica"]
    )
    for replica in data.replicas:
        label = [str(replica.id.index)]
        up.add_metric(label, replica.phase is ReplicaPhase.UP)
        runs.add_metric(label, len(data.tenants.living_on(replica.id.index)))
        restarts.add_metric(label, replica.id.restarts)
    yield from (up, runs, restarts)


def _of_worker(usage: Usage) -> Iterator[Metric]:
    for name, meaning, value in (
        ("memory_bytes", "Device memory in use", usage.memory_bytes),
        ("memory_peak_bytes", "The most device memory that this worker has used", usage.peak_memory_bytes),
        ("memory_limit_bytes", "Device memory that the worker may use", usage.memory_limit_bytes),
        ("resident_adapters", "Slots on the device", len(usage.resident)),
        ("paged_out_adapters", "Slots in host memory or on disk", usage.paged_out),
        ("sequences", "Sequences that are being sampled, or wait to be", usage.sequences),
    ):
        yield GaugeMetricFamily(f"warmloop_{name}", meaning, value)

    busy = CounterMetricFamily("warmloop_worker_busy_seconds", "Time spent on each kind of work", labels=["work"])
    for work, seconds in usage.busy_s.items():
        busy.add_metric([work], seconds)
    yield busy

    for name, meaning, by_drafter in (
        ("drafts", "Drafts that were verified, each of one sequence in one forward pass", usage.drafts),
        ("drafted_tokens", "Tokens in the drafts that were verified", usage.drafted_tokens),
        ("accepted_tokens", "Draft tokens that the model drew too", usage.accepted_tokens),
    ):
        counter = CounterMetricFamily(f"warmloop_{name}", meaning, labels=["drafter"])
        for drafter, count in by_drafter.items():
            counter.add_metric([drafter], count)
        yield counter
