"""The report's sections about TensorRT: whether the result builds, and the command that builds it."""

from __future__ import annotations

from autocast.base.errors import listing
from autocast.base.log import warn
from autocast.ir.graph import Graph
from autocast.options import Options
from autocast.report import trtexec
from autocast.report.record import Section
from autocast.runtime.builder import Build
from autocast.runtime.tensorrt import Profile
from autocast.targets.target import target_of


def build_section(build: Build | None) -> Section:
    if build is None:
        return {}
    if build.original_builds:
        warn(f"{build.builder} builds the original, but not the result: {build.refusal}.")
    details = {
        "builder": build.builder,
        "builds": build.refusal is None,
        "refusal": build.refusal,
        "original_builds": build.original_builds,
        "kernels": build.kernels,
        "fused_attention": build.fused_attention,
    }
    return {"build": details}


def command_section(
    name: str, converted: Graph, options: Options, profile: Profile, build: Build | None, tf32: bool
) -> Section:
    if not target_of(options).includes_tensorrt:
        return {}
    is_known_to_build = build is not None and build.refusal is None
    missing = [] if is_known_to_build else trtexec.missing_operators(converted)
    if missing:
        return {"trtexec_note": f"TensorRT lacks {listing(missing)}, so there is no trtexec command"}

    command = trtexec.command(name, profile, options.trt_plugins, no_tf32=not tf32)
    unknown = [value for value in converted.inputs if converted.static_shape(value) is None and value not in profile]
    note = None
    if unknown:
        note = f"No shapes of {listing(unknown, 3)} were seen, so trtexec will guess them. Give --profile_shapes"
    elif profile:
        given = " or given" if options.profile_shapes else ""
        note = f"The profile covers only the shapes that were seen{given}. --profile_shapes widens it"
    return {"trtexec": command, "trtexec_note": note}
