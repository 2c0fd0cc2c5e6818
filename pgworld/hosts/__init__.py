"""Where ranks live."""

import pkgutil
from typing import Any

from pgworld.hosts.base import Host
from pgworld.options import Options

_KINDS = {
    "threads": "threads:ThreadHost",
    "processes": "processes:ProcessHost",
    "torchrun": "torchrun:TorchrunHost",
    "ipyparallel": "cluster:ClusterHost",
}


def start_host(options: Options, namespace: dict[str, Any] | None) -> Host:
    if options.host == "processes":
        from pgworld.hosts import forkserver

        forkserver.server()  # So that it imports torch while this process does.
    return pkgutil.resolve_name(f"{__name__}.{_KINDS[options.host_name]}")(options, namespace)
