"""Where ranks live."""

from typing import Any

from pgworld.hosts.base import Host
from pgworld.options import Options


def start_host(options: Options, namespace: dict[str, Any] | None) -> Host:
    from pgworld.hosts.threads import ThreadHost

    return ThreadHost(options, namespace)
