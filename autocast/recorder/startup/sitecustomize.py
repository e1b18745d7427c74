"""Loads the recorder into an application. Python imports this module at start-up, when its folder is on PYTHONPATH.

The recorder is loaded from its files under a private name, because autocast may not be installed in the application's
environment. This module hides any ``sitecustomize`` of the application's own, so it imports that one afterwards.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "_autocast_recorder"


def _install_the_recorder() -> None:
    spec = importlib.util.spec_from_file_location(_PACKAGE, os.path.join(os.path.dirname(_HERE), "__init__.py"))
    assert spec is not None
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    importlib.import_module(f"{_PACKAGE}.activation").start_as_the_environment_says()


def _import_the_next_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if importlib.machinery.PathFinder.find_spec(__name__) is not None:
        del sys.modules[__name__]
        importlib.import_module(__name__)


if __name__ == "sitecustomize":
    _install_the_recorder()
    _import_the_next_sitecustomize()
