"""Benchmarks of fastlstm. Run `python -m benchmarks [SUBCOMMAND]`, or `pytest benchmarks`."""

import os
import sys

# Two peers send telemetry on import, so it is disabled before any other module loads. ONNX Runtime
# reads an environment variable. OpenVINO falls back to a stub if its telemetry package cannot be
# imported, which does not modify the user's opt-in setting.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
