"""The code that Ray runs on the cluster's nodes."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

import ray

from engine.records.errors import StartupError
from engine.runtime.cluster.local import LocalBundle
from engine.system.toolchain import find_vllm


@dataclass(frozen=True)
class NodeRequirements:
    # The server has just made this file in its data folder. A node that sees it shares that disk.
    marker: Path
    model_folder: Path | None
    vllm_executable: str | None


def check_node(requirements: NodeRequirements) -> str | None:
    """Returns what this node lacks, if anything."""
    node = f"the Ray node {socket.gethostname()} ({ray.util.get_node_ip_address()})"
    if not requirements.marker.exists():
        return (
            f"{node} does not see the server's files in {requirements.marker.parent}; "
            "put --data-dir on a disk that every node mounts at the same path"
        )
    if requirements.model_folder and not requirements.model_folder.is_dir():
        return f"{node} has no folder {requirements.model_folder}; put --base-model on a shared disk, or use a Hub name"
    if requirements.vllm_executable:
        try:
            find_vllm(requirements.vllm_executable)
        except StartupError as error:
            return f"on {node}, {error}"
    return None


class BundleActor(LocalBundle):
    """The Ray actor that runs a bundle's processes.

    They see only the bundle's GPUs, and they end with the actor, because it holds their stdin.
    """

    def __init__(self) -> None:
        super().__init__()
        if not ray.get_gpu_ids():  # Ray hides GPUs only from an actor that has some.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""

    async def describe_node(self, requirements: NodeRequirements) -> tuple[str, str | None]:
        return ray.util.get_node_ip_address(), check_node(requirements)
