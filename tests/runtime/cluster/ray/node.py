"""One node of a test cluster on loopback: `python -m tests.runtime.cluster.ray.node CPUS GPUS FOLDER [HEAD]`.

It prints the cluster's address, and ends with stdin. Its GPUs exist only as numbers.
"""

import os
import sys

from engine.runtime.cluster.ray.connection import QUIET_RAY

os.environ |= QUIET_RAY


def main(cpus, gpus, folder, head_address=None):
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    from engine.runtime.cluster.ray.head import disable_dashboard

    disable_dashboard()
    prompt_and_frugal = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 500,
        "enable_worker_prestart": False,
        "prestart_worker_first_driver": False,
    }
    params = RayParams(
        num_cpus=int(cpus),
        num_gpus=int(gpus),
        object_store_memory=80 << 20,
        node_ip_address="127.0.0.1",
        gcs_address=head_address,
        temp_dir=folder,
        no_monitor=True,
        _system_config={} if head_address else prompt_and_frugal,
    )
    print(Node(params, head=not head_address).gcs_address, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
