import argparse
import importlib
import os
import pkgutil
import platform
import statistics
import sys

from benchmarks import suites
from benchmarks.harness import markdown


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser("python -m benchmarks", description="Times pgworld beside its peers.")
    parser.add_argument("suites", nargs="*", default=["core"], help=f"all, or some of: {', '.join(names)}")
    chosen = parser.parse_args().suites
    chosen = names if chosen == ["all"] else chosen
    if unknown := set(chosen) - set(names):
        parser.error(f"unknown suite {unknown.pop()!r}; the suites are {', '.join(names)}")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    import torch

    print(
        f"torch {torch.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores. Times in ms."
    )
    for name in chosen:
        rows = []
        for row in importlib.import_module(f"benchmarks.suites.{name}").rows():
            print(f"  {row.work}, {row.ranks} ranks: {row.ratio:.2f}x", file=sys.stderr)
            rows.append(row)
        mean = statistics.geometric_mean(row.ratio for row in rows)
        print(f"\n## {name}\n\n{markdown(rows)}\n\nGeometric mean of the ratios: {mean:.2f}x", flush=True)


if __name__ == "__main__":
    main()
