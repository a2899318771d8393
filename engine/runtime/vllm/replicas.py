"""Spreads samples over the vLLM servers."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import anyio

from engine.records.sampling import Progress, Sample, Samples
from engine.records.wire import Usage
from engine.runtime.vllm.client import VllmClient
from engine.runtime.vllm.command import BASE_MODEL_NAME, ProxyLaunch
from engine.runtime.vllm.completions import check_supported
from engine.runtime.vllm.probe import check_adapters_apply
from engine.runtime.vllm.registry import Registry

# A replica that has the version and its prompts cached is preferred until it has this many more sequences.
_AFFINITY_SEQUENCES = 16


@dataclass
class _VllmReplica:
    client: VllmClient
    registry: Registry
    sequences: int = 0

    def cost(self, sample: Sample) -> int:
        cold = sample.version is not None and sample.version.id not in self.registry.versions
        return self.sequences + (_AFFINITY_SEQUENCES if cold else 0)


class VllmReplicas:
    def __init__(self, launch: ProxyLaunch) -> None:
        self._folder = launch.folder
        clients = [VllmClient(url, launch.secret) for url in launch.replica_urls]
        self._replicas = [
            _VllmReplica(client, Registry(client, launch.family, launch.folder, launch.registered_versions))
            for client in clients
        ]
        self._sampled_tokens = 0

    async def check(self) -> None:
        """Checks that every replica applies adapters, since their machines may have different releases of vLLM."""
        for index, replica in enumerate(self._replicas):
            await check_adapters_apply(replica.client, replica.registry, self._folder / f"probe-source-{index}")

    async def sample(self, sample: Sample, user: str, report: Callable[[Progress], None]) -> Samples:
        check_supported(sample)
        replica = min(self._replicas, key=lambda each: each.cost(sample))
        model = replica.registry.use(sample.version, sample.tenant) if sample.version else nullcontext(BASE_MODEL_NAME)
        replica.sequences += sample.num_samples
        try:
            async with model as name:
                samples = await replica.client.complete(sample, name, user, report)
        finally:
            replica.sequences -= sample.num_samples
        self._sampled_tokens += sum(len(completion.tokens) for completion in samples.completions)
        return samples

    async def detach(self, tenant: str) -> None:
        for replica in self._replicas:
            await replica.registry.detach(tenant)

    async def wait_for_progress(self, gap_s: float) -> None:
        """Waits until every replica has made progress or has nothing to do."""
        waiting = self._replicas
        while waiting:
            await anyio.sleep(gap_s)
            waiting = [replica for replica in waiting if not await replica.client.makes_progress()]

    def usage(self) -> Usage:
        """Returns the replicas' usage. Memory is given as 0, because vLLM takes its whole share and reports none."""
        return Usage(
            device="vllm",
            memory_bytes=0,
            peak_memory_bytes=0,
            memory_limit_bytes=0,
            resident=(),
            paged_out=0,
            versions=tuple(sorted({version for replica in self._replicas for version in replica.registry.versions})),
            sequences=sum(replica.sequences for replica in self._replicas),
            trained_tokens=0,
            sampled_tokens=self._sampled_tokens,
            busy_s={},
        )
