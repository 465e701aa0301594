"""Joins a Ray, after starting one if need be. All of it blocks."""

import contextlib
import json
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants, services, worker

from hsastream import ArgumentError, DeviceUnavailable

_CONNECT_SECONDS = 5
_HTTP2_SETTINGS = b"\x04"  # the type of a frame, which is its fourth byte
# Ray reads these from the environment as it is imported, which the user may have done already.
_CONSTANTS: dict[str, Any] = {
    "ENABLE_RAY_CLUSTER": False,  # or it turns a loopback address into a public one: see node.py
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,  # or under `uv run`, each worker installs packages
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,  # or SIGTERM prints a native stack trace
    "NUM_REDIS_GET_RETRIES": 1,
}


@contextlib.contextmanager
def local_node(backend: str | None, head: str | None = None) -> Iterator[str]:
    """Gives its address. It has a session of its own, so that Ctrl-C reaches only the driver."""
    command = [sys.executable, "-m", "hsastream.bench.cluster.node", backend or ""]
    with subprocess.Popen(
        [*command, *filter(None, [head])],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        assert process.stdout is not None
        try:
            answer = json.loads(process.stdout.readline() or "{}")
            if "address" not in answer:
                reason = answer.get("error") or f"`{' '.join(command)}` ended, and may tell why"
                raise DeviceUnavailable(f"cannot start a local Ray: {reason}")
            yield answer["address"]
        finally:
            process.communicate(b"\n")  # a forked child of ours may hold the pipe open


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise ArgumentError(
            f'the address of a Ray is HOST:PORT, as `ray start` prints it, or "auto", '
            f"not {address!r}"
        )
    try:
        with socket.create_connection((host, port), _CONNECT_SECONDS) as peer:
            # A gRPC server speaks first, with its settings. A dashboard, say, does not.
            if "RAY_USE_TLS" not in os.environ and peer.recv(9)[3:4] != _HTTP2_SETTINGS:
                raise ConnectionError("something else listens there")
    except OSError as error:
        raise DeviceUnavailable(f"no Ray answers at {address}: {error}") from None
    if not services.find_node_ids():
        raise DeviceUnavailable(
            f"this machine is not a node of the Ray at {address}: run this on one, or join with "
            f"`ray start --address {address} --num-cpus 0 --num-gpus 0`"
        )


@contextlib.contextmanager
def _keeping_settings() -> Iterator[None]:
    """Puts back what `ray.init` changes in the process."""
    logger, hook = logging.getLogger("ray"), os.environ.get("PYTHONBREAKPOINT")
    level = logger.level
    try:
        yield
    finally:
        logger.setLevel(level)
        os.environ.pop("PYTHONBREAKPOINT", None)
        os.environ.update({} if hook is None else {"PYTHONBREAKPOINT": hook})


def _join(address: str) -> None:
    try:
        if address == "auto":
            address = services.canonicalize_bootstrap_address(address)
        _check_reachable(address)
        ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False, _skip_env_hook=True)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        raise DeviceUnavailable(f"cannot join the Ray at {address}: {error}") from error


@contextlib.contextmanager
def connected(address: str | None, backend: str | None) -> Iterator[None]:
    """If the process has joined a Ray already, that is used, and left as it is."""
    if ray.is_initialized():
        if address not in (None, "auto", joined := ray.get_runtime_context().gcs_address):
            raise ArgumentError(f"this process has joined the Ray at {joined}, not {address}")
        yield
        return
    with contextlib.ExitStack() as stack:
        if address is None:
            address = stack.enter_context(local_node(backend))
        stack.enter_context(_keeping_settings())
        stack.enter_context(patch.multiple(ray_constants, **_CONSTANTS))
        # No setting keeps Ray from printing each worker's death over the progress bar.
        stack.enter_context(patch.object(worker, "print_to_stdstream", lambda *_, **__: None))
        stack.callback(ray.shutdown)
        _join(address)
        yield
