"""Where ranks live."""

import pkgutil
import sys
from typing import Any

from pgworld.errors import UsageError
from pgworld.hosts.base import Host
from pgworld.options import Options

_KINDS = {
    "threads": "threads:ThreadHost",
    "processes": "processes:ProcessHost",
    "torchrun": "torchrun:TorchrunHost",
    "ipyparallel": "cluster:ClusterHost",
}


def start_host(options: Options, namespace: dict[str, Any] | None) -> Host:
    recording = sys.modules.get("pgworld.collectives.recording")
    if options.host == "threads" and getattr(recording, "process_endpoint", None) is not None:
        raise UsageError(
            "cannot start a world of threads inside a rank, and this process is one of a world's ranks"
        )
    if options.host == "processes":
        from pgworld.hosts import forkserver

        forkserver.server()  # So that it imports torch while this process does.
    return pkgutil.resolve_name(f"{__name__}.{_KINDS[options.host_name]}")(options, namespace)
