"""Provides the SDK's protobuf messages. They are loaded by path, because `import tinker` would import torch."""

import importlib.util
from pathlib import Path
from typing import Any

CONTENT_TYPE = "application/x-protobuf"


def _load_messages() -> Any:
    package = importlib.util.find_spec("tinker")
    assert package and package.origin, "tinker is a dependency"
    source = Path(package.origin).parent / "proto" / "tinker_public_pb2.py"
    spec = importlib.util.spec_from_file_location(source.stem, source)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


messages = _load_messages()
