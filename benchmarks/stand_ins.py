"""Builds stand-ins for NVIDIA's libraries, on which ONNX Runtime's real CUDA provider loads with no GPU.

    python -m benchmarks.stand_ins FOLDER     # needs gcc and binutils; then put FOLDER in LD_LIBRARY_PATH

Their functions do nothing. So the provider optimises and places a graph as on an RTX 4090, and computes no value.
"""

from __future__ import annotations

import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from tests.support.judge import ort

HANDLE = "(void **p) { *p = malloc(8); return 0; }"
MEMORY = "(void **p, size_t n) { *p = calloc(1, n + 256); return 0; }"
FREE_MEMORY = "(size_t *free, size_t *all) { *free = *all = 24ull << 30; return 0; }"
# The offsets are those of cudaDeviceProp in CUDA 13: memory, shared memory, warp, threads, capability, processors.
PROPERTIES = """(char *p) { memset(p, 0, 1008); *(size_t *)(p + 288) = 24ull << 30; *(size_t *)(p + 296) = 49152;
    *(int *)(p + 308) = 32; *(int *)(p + 320) = 1024; *(int *)(p + 360) = 8; *(int *)(p + 364) = 9;
    *(int *)(p + 384) = 128; return 0; }"""
BODIES = {  # every other function returns success
    r"cudaGetDeviceCount": "(int *n) { *n = 1; return 0; }",
    r"cudaGetDevice": "(int *n) { *n = 0; return 0; }",
    r"cudaGetDeviceProperties": PROPERTIES,
    r"cudaDeviceGetAttribute": "(int *v, int a) { *v = a == 75 ? 8 : a == 76 ? 9 : a == 16 ? 128 : 1024; return 0; }",
    r"cuda(Driver|Runtime)GetVersion": "(int *v) { *v = 13000; return 0; }",
    r"cudnnGetVersion": "() { return 91500; }",
    r"cuda(Malloc|MallocHost|HostAlloc)": MEMORY,
    r"cudaFree(Host)?": "(void *p) { free(p); return 0; }",
    r"cudaMemcpy(Async)?": "(void *to, void *from, size_t n) { memmove(to, from, n); return 0; }",
    r"cudaMemGetInfo|cuMemGetInfo_v2": FREE_MEMORY,
    r"cudaStreamIsCapturing": "(void *stream, int *v) { *v = 0; return 0; }",
    r"cu(da|blas|blasLt|dnn)(Stream|Event)?Create\w*": HANDLE,
    r"\w+Get(Error|Status)(Name|String)": '() { return (long)"a stand-in"; }',
    r"__cudaRegisterFatBinary": "() { static void *handle; return (long)&handle; }",
}


def _output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def build(folder: Path) -> None:
    """Build a library for each that the provider needs."""
    home = Path(ort.__file__).parent / "capi"
    needed: dict[str, set[str]] = defaultdict(set)
    for name in ("cuda", "tensorrt"):  # listing the kernels loads both
        provider = home / f"libonnxruntime_providers_{name}.so"
        for library in re.findall(r"NEEDED\s+(lib(?:cu|nv)\S+)", _output("objdump", "-p", provider)):
            needed.setdefault(library, set())
        for symbol, library in re.findall(r"(\w+)(?:@(\S+))?$", _output("nm", "-D", "-u", provider), re.MULTILINE):
            if library.startswith("libcu") or symbol.startswith("cu"):
                needed[library or "libcuda.so.1"].add(symbol)
            elif re.match(r"createInfer|createNvOnnx|getInferLib|getPluginRegistry|getBuilderPlugin", symbol):
                needed["libnvinfer.so.10"].add(symbol)
        opened_later = re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", provider.read_bytes())
        needed["libcudnn.so.9"].update(word.decode() for word in opened_later)
    folder.mkdir(parents=True, exist_ok=True)
    for library, names in needed.items():
        lines = ["#include <stdlib.h>", "#include <string.h>"]
        for name in sorted(names):
            body = next((text for pattern, text in BODIES.items() if re.fullmatch(pattern, name)), None)
            lines.append(f"long {name}{body or '() { return 0; }'}")
        Path(folder, "library.c").write_text("\n".join(lines))
        Path(folder, "versions").write_text(f"{library} {{ global: *; }};")
        flags = ["-w", "-shared", "-fPIC", f"-Wl,-soname,{library},--version-script=versions"]
        subprocess.run(["gcc", *flags, "-o", library, "library.c"], cwd=folder, check=True)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
