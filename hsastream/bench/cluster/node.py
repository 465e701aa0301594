"""The program that runs a Ray node for this machine alone, until its standard input ends.

`ray.init()` cannot start such a node. Even with its dashboard and usage reports off, it starts a
server that asks the metadata addresses of three clouds which of them it is in.
"""

import contextlib
import json
import os
import select
import sys
import tempfile
from typing import Any
from unittest.mock import patch

from hsastream import DeviceUnavailable
from hsastream.backends import HOST, NAMES
from hsastream.bench.cluster.devices import VISIBILITY, gpus

_SETTINGS = {
    # Despite its name it works on Linux. Ray then listens on loopback, and does not look for its
    # own address by connecting a socket to a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
}
# The driver has these too, and the two must agree on how they know each other.
_SHARED = ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_USE_TLS", "RAY_TLS_")
_EXIT_SECONDS = 10


def _seal_environment() -> None:
    """The user's settings are for other clusters, and may name a Redis or a collector of events."""
    for name in list(os.environ):
        if name.startswith(("RAY_", "TPU_DEVICE_PLUGIN")) and not name.startswith(_SHARED):
            del os.environ[name]
    os.environ.update(_SETTINGS)


def _count_gpus(backend: str | None) -> int:
    """Ray's own count needs the vendor's management library, which a working GPU may lack."""
    try:
        found = [] if backend == HOST else gpus(backend)
    except DeviceUnavailable:
        if backend is not None:
            raise
        return 0
    if found and found[0].backend == NAMES[0]:
        # Ray reads one or the other, by whether it has noticed that they are AMD's.
        listings = [os.environ[name] for name in VISIBILITY if name in os.environ]
        listing = listings[0] if listings else ",".join(map(str, range(len(found))))
        os.environ.update(dict.fromkeys(VISIBILITY, listing))
    return len(found)


def _start(folder: str, backend: str | None, head: str | None) -> Any:
    gpu_count = _count_gpus(backend)
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    ensure_token_if_auth_enabled()  # or any user of this machine could run code in it
    settings = RayParams(
        gcs_address=head,
        num_cpus=1,
        num_gpus=gpu_count,
        resources={"TPU": 0},  # Ray would ask a metadata server about any that it found
        temp_dir=folder,
        plasma_store_socket_name=f"{folder}/store",  # Ray's own names leave little for $TMPDIR
        raylet_socket_name=f"{folder}/raylet",
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
    )
    with patch.object(Node, "start_api_server"):  # which raises if Ray has renamed it
        return Node(settings, head=head is None, shutdown_at_exit=False)


def _end_descendants() -> None:
    """Ray's own way leaves the workers to notice by themselves."""
    if psutil := sys.modules.get("psutil"):  # it comes with Ray, and is there if any were started
        processes = psutil.Process().children(recursive=True)
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for process in processes:
            with contextlib.suppress(OSError):
                _await_exit(process.pid)


def _await_exit(pid: int) -> None:
    """`psutil.wait_procs` would also wait for an orphan to be reaped, which may never happen."""
    descriptor = os.pidfd_open(pid)
    select.select([descriptor], [], [], _EXIT_SECONDS)
    os.close(descriptor)


def main(backend: str = "", head: str | None = None) -> None:
    """Prints one line of JSON, with the ``address`` or an ``error``. With a `head`, it joins it."""
    answer = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    _seal_environment()
    with tempfile.TemporaryDirectory(prefix="hsastream-", ignore_cleanup_errors=True) as folder:
        try:
            node = _start(folder, backend or None, head)
        except Exception as error:
            print(json.dumps({"error": str(error) or repr(error)}), file=answer)
        else:
            print(json.dumps({"address": node.gcs_address}), file=answer)
            sys.stdin.readline()
        finally:
            _end_descendants()


if __name__ == "__main__":
    main(*sys.argv[1:])
