"""Builds the models, installs the peers, and prints the tables of docs/benchmarks.md."""

from __future__ import annotations

import argparse
from pathlib import Path

from benchmarks import accumulation, cuda, engines, growth, large, peers, published, quantized, tolerances
from benchmarks.workspace import Workspace

_PARTS = {
    "peers": peers.run,
    "published": published.run,
    "engines": engines.run,
    "cuda": cuda.run,
    "quantized": quantized.run,
    "growth": growth.run,
    "large": large.run,
    "tolerances": tolerances.run,
    "accumulation": accumulation.run,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--folder", type=Path, default=".benchmarks", help="for environments, models and results")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--models", nargs="+", choices=(*peers.MODELS, *peers.MORE_MODELS), default=peers.MODELS)
    arguments = parser.parse_args()
    space = Workspace(arguments.folder.absolute())
    for part in arguments.parts:
        print(f"## {part}\n\n{_PARTS[part](space, arguments.models)}\n", flush=True)


if __name__ == "__main__":
    main()
