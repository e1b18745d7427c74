"""The public ``Result``: a converted model or folder, with its plan and its report.

A result does not hold its weights in memory. They stay in the original's files until it is saved.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from onnx import ModelProto

from autocast.apps.folder_files import Contents, write_folder
from autocast.apps.folders import FolderConversion
from autocast.conversion import Conversion
from autocast.errors import UsageError
from autocast.files import AnyPath, check_writable
from autocast.graph import save
from autocast.graph.graph import Graph
from autocast.graph.load import ModelSource, name_of
from autocast.graph.save import data_path
from autocast.passes.normalize import load_graph
from autocast.plan import FolderPlan, Plan
from autocast.report import Report


class Result:
    """A converted model, with its ``plan`` and its ``report``.

    Its weights are read from the source's files when it is saved.
    """

    def __init__(self, conversion: Conversion, inputs: Sequence[Path]) -> None:
        self.plan: Plan | FolderPlan = conversion.plan
        self.report = Report(conversion.record)
        self._model = conversion.graph.proto
        self._weights = conversion.graph.weights
        self._inputs = inputs

    def save(self, path: AnyPath, *, external_data: bool = False) -> None:
        """Write the model to ``path``. Above 2 GB, or with ``external_data``, its weights go to ``path`` + ".data"."""
        path = Path(path)
        check_writable(path, self._inputs)
        if self.plan.options.external_data or save.is_too_large(self._model, self._weights):
            external_data = True
        if external_data:
            check_writable(data_path(path), self._inputs)
        save.save(self._model, self._weights, path, external_data=external_data)

    def to_proto(self) -> ModelProto:
        """Return the model with all its weights in memory."""
        return save.to_proto(self._model, self._weights)


class FolderResult(Result):
    """The converted models of a folder. Its ``plan`` holds one for each part."""

    def __init__(self, contents: Contents, conversion: FolderConversion, external_data: bool) -> None:
        self.plan = conversion.plan
        self.report = Report(conversion.record)
        self._contents = contents
        self._models = conversion.models
        self._external_data = external_data

    def save(self, path: AnyPath, *, external_data: bool = False) -> None:
        """Write the whole folder to ``path``."""
        write_folder(self._contents, self._models, Path(path), external_data or self._external_data)

    def to_proto(self) -> ModelProto:
        raise UsageError("A folder holds several models, so it is no one proto. Save it, and load the part you need.")


def converted_graph(model: ModelSource | Result) -> tuple[Graph, str]:
    """Return the graph of a converted model, and the name that messages give it."""
    if isinstance(model, FolderResult):
        raise UsageError("A folder holds several models. Save it, and give its path.")
    if isinstance(model, Result):
        return Graph(model._model, model._weights), "the result"
    return load_graph(model), "the result" if isinstance(model, ModelProto) else name_of(model)
