"""These are the Prometheus metrics of one model's queue."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_WAIT_BUCKETS_S = (0.001, 0.01, 0.1, 0.5, 1, 5, 15, 60, 300, 1800)


class QueueMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.depth = Gauge("warmloop_queue_depth", "Requests that are pending", registry=registry)
        self.wait_s = Histogram(
            "warmloop_queue_wait_seconds", "From acceptance to the worker", buckets=_WAIT_BUCKETS_S, registry=registry
        )
        tokens = Counter("warmloop_tokens", "Tokens of finished requests", ["kind"], registry=registry)
        self.trained_tokens = tokens.labels("trained")
        self.sampled_tokens = tokens.labels("sampled")
        self.replayed = Counter("warmloop_replayed_requests", "Requests run again to rebuild a run", registry=registry)
        self.snapshots = Counter("warmloop_snapshots", "Snapshots of runs", registry=registry)
        self.snapshot_bytes = Counter("warmloop_snapshot_bytes", "Written as snapshots", registry=registry)
