"""The constants that ``python -m benchmarks.dimension_calibration`` fits on simulated data."""

import json
from importlib.resources import files
from typing import Any

CALIBRATION: dict[str, Any] = json.loads(files("torchid.dimension").joinpath("calibration.json").read_text())
