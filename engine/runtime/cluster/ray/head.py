"""Runs a private Ray on loopback. As a child of the server, it ends with the server but does not get its Ctrl-C."""

import logging
import sys
import tempfile

import ray
import ray._private.node

from engine.records.launch import Launched
from engine.runtime.cluster.ray.connection import HeadLaunch
from engine.runtime.processes.parent_watchdog import answer

_SMALLEST_OBJECT_STORE_BYTES = 80 << 20  # No tensor goes through Ray.


def disable_dashboard() -> None:
    """Keeps Ray from starting its dashboard process.

    Even with the dashboard and usage statistics turned off, that process would query cloud metadata addresses.
    """
    ray._private.node.Node.start_api_server = lambda *_args, **_kwargs: None


def main() -> None:
    launch = HeadLaunch.model_validate_json(input())
    disable_dashboard()
    # This is not in the data folder, because Ray keeps sockets here, whose paths may have 107 bytes at most.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        try:
            context = ray.init(
                address="local",
                num_cpus=launch.cpus,
                object_store_memory=_SMALLEST_OBJECT_STORE_BYTES,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _temp_dir=folder,
                _system_config={"enable_worker_prestart": False, "prestart_worker_first_driver": False},
            )
        except Exception as error:
            answer(Launched(error=f"Ray cannot start: {' '.join(str(error).split())}"))
            return
        try:
            answer(Launched(url=context.address_info["gcs_address"]))
            sys.stdin.read()
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main()
