"""The folder that holds the benchmark's environments, models and results. Each is made on first use."""

from __future__ import annotations

import subprocess
import sys
import venv
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent

# For each environment, what pip installs, in order.
_ENVIRONMENTS = {
    "models": [
        "torch==2.14.1 torchvision==0.29.1",
        "transformers timm onnxruntime onnxscript scikit-image",
    ],
    "optimum": ["torch==2.14.1", "optimum-onnx==0.1.0 onnxruntime onnxscript"],
    "modelopt": [
        "torch==2.13.0",
        "nvidia-modelopt==0.49.0 onnx~=1.21.0 onnxruntime<1.31 cppimport lief ml_dtypes onnx-graphsurgeon "
        "onnxconverter-common onnxscript onnxslim polygraphy safetensors scipy tqdm",
    ],
    "onnxruntime": ["onnxruntime==1.32.0 onnx sympy"],
}


@dataclass(frozen=True)
class Workspace:
    folder: Path

    def python(self, environment: str) -> Path:
        home = self.folder / "environments" / environment
        python, done = home / "bin" / "python", home / "installed"
        if not done.exists():
            print(f"Installing the environment '{environment}'", file=sys.stderr)
            if not python.exists():
                venv.create(home, with_pip=True)
            for packages in _ENVIRONMENTS[environment]:
                subprocess.run([python, "-m", "pip", "install", "--quiet", *packages.split()], check=True)
            done.touch()
        return python

    def model(self, name: str) -> Path:
        """The folder of a real model, with its calibration and evaluation data."""
        home = self.folder / "models" / name
        if not any(home.glob("eval*")):
            python = self.python("optimum" if name == "smollm2_with_cache" else "models")
            subprocess.run([python, HERE / "zoo.py", home.parent, name], stdout=sys.stderr, check=True)
        return home

    def stress_model(self, kind: str, size: int) -> Path:
        home = self.folder / "models" / f"{kind}{size}"
        if not (home / "eval.npz").exists():
            subprocess.run([sys.executable, HERE / "scale.py", kind, str(size), home], check=True)
        return home

    def scratch(self, name: str) -> Path:
        (self.folder / "runs").mkdir(parents=True, exist_ok=True)
        return self.folder / "runs" / name


def data(home: Path, name: str) -> Path:
    """The folder or the .npz file of that name."""
    return home / name if (home / name).is_dir() else home / f"{name}.npz"
