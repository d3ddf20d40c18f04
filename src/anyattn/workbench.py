"""The commands of the kernel workbench as Python functions, with the types of their results."""

from anyattn.backends.protocol import KernelReport
from anyattn.bench.charts.comparison import peer_chart
from anyattn.bench.charts.roofline import Ceiling, Roofline, roofline
from anyattn.bench.files.results import Result, read_results
from anyattn.bench.running import Benchmark, bench
from anyattn.export.c import CFiles, export_c
from anyattn.export.mlir import MlirExport, TuningSpec, export_mlir
from anyattn.inspection import inspect
from anyattn.records.model import Likeness, TuningRecord
from anyattn.tuning.managing import remove_tuning_records, tuning_records
from anyattn.tuning.running import Tuning, tune
from anyattn.tuning.session import TuningResult

__all__ = [
    "Benchmark",
    "CFiles",
    "Ceiling",
    "KernelReport",
    "Likeness",
    "MlirExport",
    "Result",
    "Roofline",
    "Tuning",
    "TuningRecord",
    "TuningResult",
    "TuningSpec",
    "bench",
    "export_c",
    "export_mlir",
    "inspect",
    "peer_chart",
    "read_results",
    "remove_tuning_records",
    "roofline",
    "tune",
    "tuning_records",
]
