"""The commands of the kernel workbench as Python functions, with the types of their results."""

from anyattn._backends.iree.tuning import TuningSpec
from anyattn._backends.protocol import KernelReport
from anyattn._backends.records.model import Likeness, TuningRecord
from anyattn.workbench._bench.files.comparison import Comparison
from anyattn.workbench._bench.files.results import Result, read_results
from anyattn.workbench._bench.running import Benchmark, bench
from anyattn.workbench._export.c import CFiles, export_c
from anyattn.workbench._export.cuda import CudaFiles, export_cuda
from anyattn.workbench._export.mlir import MlirExport, export_mlir
from anyattn.workbench._export.mlir_batch import MlirBatch, export_mlir_batch
from anyattn.workbench._export.wgsl import WgslFiles, export_wgsl
from anyattn.workbench._inspect import inspect
from anyattn.workbench._plots import Ceiling, Roofline, compare, peer_chart, roofline
from anyattn.workbench._tune.managing import remove_tuning_records, tuning_records
from anyattn.workbench._tune.running import Tuning, TuningResult, tune

__all__ = [
    "Benchmark",
    "CFiles",
    "Ceiling",
    "Comparison",
    "CudaFiles",
    "KernelReport",
    "Likeness",
    "MlirBatch",
    "MlirExport",
    "Result",
    "Roofline",
    "Tuning",
    "TuningRecord",
    "TuningResult",
    "TuningSpec",
    "WgslFiles",
    "bench",
    "compare",
    "export_c",
    "export_cuda",
    "export_mlir",
    "export_mlir_batch",
    "export_wgsl",
    "inspect",
    "peer_chart",
    "read_results",
    "remove_tuning_records",
    "roofline",
    "tune",
    "tuning_records",
]
