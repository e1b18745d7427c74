"""One job, in a process of its own. It reads the job from stdin, and answers with a line of JSON."""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
from contextlib import redirect_stdout
from typing import Any

from autocast import api
from autocast.base.errors import explain
from autocast.base.log import configure_logging
from autocast.base.signals import explain_bus_errors
from autocast.batch import stamps
from autocast.batch.jobs import Job
from autocast.transforms.prepare.normalize import load_graph


def _run(job: Job) -> dict[str, Any]:
    """Convert the job's model, record the job as finished, and return its figures for the summary."""
    arguments = dict(job.arguments)
    configure_logging(arguments.pop("log_level", "WARNING"))
    source = arguments.pop("onnx_path")
    weights = stamps.states([] if os.path.isdir(source) else load_graph(source).weights.files)
    inputs = stamps.input_states(job)
    report = api.convert(source, **arguments).report.to_dict()
    figures = {
        "passed": report["passed"],
        "error": report["error"],
        "warnings": report["warnings"],
        "low_share": report["totals"]["low_share"] if "totals" in report else None,  # a folder has one for each part
    }
    stamps.write(job, inputs, weights, figures)
    return figures


def _end_with_parent(pipe: int) -> None:
    """Interrupt this process when the parent dies, which closes stdin. Dask then gives the job to another worker."""
    while os.read(pipe, 1):
        pass
    signal.raise_signal(signal.SIGINT)


def main() -> None:
    job = Job(**json.loads(sys.stdin.readline()))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    explain_bus_errors()
    # On Windows, loading a library waits for any thread that is reading stdin, so the pipe moves out of its place.
    pipe = os.dup(sys.stdin.fileno())
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    threading.Thread(target=_end_with_parent, args=[pipe], daemon=True).start()
    try:
        with redirect_stdout(sys.stderr):
            answer = {"figures": _run(job)}
    except KeyboardInterrupt:
        return
    except Exception as error:
        exit_code, message = explain(error)
        answer = {"failure": {"exit_code": exit_code, "message": message}}
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    print("\n" + json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
