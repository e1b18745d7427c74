"""Handles the files of each command: checks the outputs before any slow work, and writes them last."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

from onnx import ModelProto

from autocast.base.files import AnyPath, check_outputs, default_output, require_room
from autocast.base.log import keeping_warnings
from autocast.data.readers.objects import data_files
from autocast.data.readers.preprocessing import settings_files
from autocast.flows.arguments import (
    file_path,
    folder_path,
    input_files,
    is_folder,
    merged_statistics,
    paths_among,
)
from autocast.flows.compare import compare_models
from autocast.flows.convert import convert_model
from autocast.flows.emulate import emulated_model
from autocast.flows.folders.compare import compare_folders, paired_parts
from autocast.flows.folders.contents import Contents
from autocast.flows.folders.convert import convert_folder
from autocast.flows.folders.writing import check_folder, documents_within, write_folder
from autocast.flows.measure import Request
from autocast.flows.refusals import reporting_refusals
from autocast.flows.result import FolderResult, Result, converted_graph
from autocast.ir import save
from autocast.ir.data_files import data_path
from autocast.ir.graph import Graph
from autocast.ir.load import ModelSource, name_of
from autocast.options import Options
from autocast.plan import FolderPlan, Plan
from autocast.report.report import Report
from autocast.transforms.prepare.settle import load_original


class Destinations(NamedTuple):
    """Where a conversion is to be written, as the user gave it."""

    model: AnyPath | None
    plan: AnyPath | None
    reports: list[Path]

    @property
    def documents(self) -> list[Path]:
        return self.reports if self.plan is None else [file_path(self.plan, "an output"), *self.reports]

    def save_documents(self, result: Result) -> None:
        if self.plan is not None:
            result.plan.save(self.plan)
        for path in self.reports:
            result.report.save(path)


def convert_one(
    model: ModelSource, data: Any, options: Options, outputs: Destinations, given_plan: object, statistics: list[Any]
) -> Result:
    plan = given_plan
    if plan is not None:
        plan = plan if isinstance(plan, Plan) else Plan.load(file_path(plan, "plan"))
        options = plan.applied_to(options)
    with keeping_warnings(), reporting_refusals(outputs.reports):
        source = load_original(model)
        inputs = [*input_files(model, source, data), *paths_among(given_plan, *statistics)]
        written = [] if outputs.model is None else _files_of(outputs.model, source, options.external_data)
        check_outputs([*written, *outputs.documents], inputs)
        if written:
            size = save.weight_bytes(source.proto, source.weights) / 2
            require_room(written[0].parent, size, "the result", "Choose another --output_path.")
        source_path = model if isinstance(model, str | os.PathLike) else "model"
        output_name = os.fspath(outputs.model or default_output(source_path, options.precision.name))
        request = Request(source, options, name_of(model), output_name, data, merged_statistics(statistics), plan)
        result = Result(*convert_model(request), inputs)
    if outputs.model is not None:
        result.save(outputs.model)
    outputs.save_documents(result)
    return result


def convert_all(folder: Path, data: Any, options: Options, outputs: Destinations, given_plan: object) -> Result:
    plan = given_plan
    if plan is not None and not isinstance(plan, FolderPlan):
        plan = FolderPlan.load(file_path(plan, "a folder's plan"))
    precision = (plan.options if plan else options).precision
    is_written = outputs.model is not None
    output = folder_path(outputs.model) if is_written else default_output(folder, precision.name)
    with keeping_warnings(), reporting_refusals(outputs.reports):
        contents = Contents.read(folder)
        inputs = [*contents.files, *data_files(data), *paths_among(given_plan)]
        inputs += [] if options.preprocess is None else settings_files(options.preprocess)
        documents = outputs.documents
        if is_written:
            check_folder(contents, output, documents)
            to_be_made = [path for path in documents_within(output, documents) if not path.parent.exists()]
            documents = [path for path in documents if path not in to_be_made]
        check_outputs(documents, inputs)
        conversion = convert_folder(contents, data, options, output, plan)
        result = FolderResult(contents, conversion, options.external_data)
        if is_written:
            write_folder(contents, conversion.models, output, options.external_data, outputs.documents)
    outputs.save_documents(result)
    return result


def compare_one(
    original: ModelSource, converted: ModelSource | Result, data: Any, options: Options, reports: list[Path]
) -> Report:
    source = load_original(original)
    candidate, name = converted_graph(converted)
    check_outputs(reports, [*input_files(original, source, data), *input_files(converted, candidate)])
    return compare_models(Request(source, options, name_of(original), name, data), candidate)


def compare_all(original: Path, converted: object, data: Any, options: Options, reports: list[Path]) -> Report:
    contents = Contents.read(original)
    folder = Path(converted) if is_folder(converted) else Path("the result")
    results = converted._models if isinstance(converted, FolderResult) else paired_parts(contents, folder)
    counterparts = [folder / name for name in (*results, *contents.others)]
    check_outputs(reports, [*contents.files, *counterparts, *data_files(data)])
    return compare_folders(contents, folder, results, data, options)


def emulate_one(model: ModelSource | Result, output: AnyPath | None, options: Options) -> ModelProto | None:
    converted, name = converted_graph(model)
    emulated = emulated_model(converted, name, options)
    if output is None:
        return save.to_proto(emulated.proto, emulated.weights)
    written = _files_of(output, emulated, external_data=False)
    check_outputs(written, input_files(model, converted))
    save.save(emulated.proto, emulated.weights, written[0], external_data=False)
    return None


def emulate_all(folder: Path, output: Path, options: Options) -> None:
    contents = Contents.read(folder)
    check_folder(contents, output)
    models = {name: emulated_model(graph, name, options) for name, graph in contents.models.items()}
    write_folder(contents, models, output, external_data=False)


def _files_of(output: AnyPath, graph: Graph, external_data: bool) -> list[Path]:
    """The model's file, and its data file if it may need one."""
    path = file_path(output, "an output")
    return [path, data_path(path)] if external_data or save.is_too_large(graph.proto, graph.weights) else [path]
