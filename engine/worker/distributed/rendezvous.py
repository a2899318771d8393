"""How the ranks of a runtime find each other, on one machine or on several."""

import ipaddress
import os
import socket
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from engine.records.launch import Launch

_POLL_S = 0.05


def meet(launch: Launch, ranks: int, timeout: timedelta) -> Any:
    """Returns the store for `init_process_group`. A `FileStore` would need locks, which NFS may not have."""
    assert launch.rendezvous
    if interface := interface_of(launch.host):
        # Otherwise gloo would listen on what the host's name resolves to, which on Debian is a loopback address.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    tcp_store = dist.TCPStore  # type: ignore[attr-defined]
    if launch.rank:
        host, _, port = _wait_for(launch.rendezvous).rpartition(":")
        return tcp_store(host, int(port), ranks, timeout=timeout)
    # The socket is made here, because a store that makes its own listens on every interface.
    listener = socket.create_server((launch.host, 0))
    own_port = listener.getsockname()[1]
    draft = launch.rendezvous.with_suffix(".partial")
    draft.write_text(f"{launch.host}:{own_port}")
    draft.rename(launch.rendezvous)
    return tcp_store(launch.host, own_port, ranks, is_master=True, timeout=timeout, master_listen_fd=listener.detach())


def interface_of(host: str) -> str | None:
    """Returns the name of the network interface that has this address."""
    if ipaddress.ip_address(host).is_loopback:
        host = "127.0.0.1"
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(each.address == host for each in addresses)), None)


def _wait_for(file: Path) -> str:
    # The folder is listed, because NFS remembers that a file is missing until its folder is opened again.
    while file.name not in os.listdir(file.parent):
        time.sleep(_POLL_S)
    return file.read_text()
