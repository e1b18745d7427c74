"""Builds converted models with TensorRT, for ``--check_build``."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from autocast.base.log import logger
from autocast.ir import save
from autocast.ir.graph import Graph
from autocast.runtime.builder import Build, EngineBuilder
from autocast.runtime.tensorrt import Profile


class BuildCheck:
    def __init__(self, builder: EngineBuilder, original: Graph, profile: Profile) -> None:
        self.title = builder.title
        self._builder = builder
        self._original = original
        self._profile = profile

    def build(self, converted: Graph) -> Build:
        build = replace(self._try(converted), builder=self.title)
        return build if build.refusal is None else replace(build, original_builds=self._original_builds)

    @cached_property
    def _original_builds(self) -> bool:
        return self._try(self._original).refusal is None

    def _try(self, graph: Graph) -> Build:
        logger.info("Building with %s.", self.title)
        with tempfile.TemporaryDirectory(prefix="autocast-") as folder:
            path = Path(folder) / "model.onnx"
            save.save(graph.proto, graph.weights, path, external_data=False)
            return self._builder.build(path, self._profile)
