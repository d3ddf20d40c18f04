"""Links an export with a C compiler, and calls it on NumPy arrays: here, or under qemu."""

import subprocess
from pathlib import Path

import numpy as np
from optional import require_program
from processes import HANG_SECONDS

from anyattn._backends.cpu.c_library import ARGUMENTS, AXES, VERSION
from anyattn._jit.target import host_target

DRIVER = Path(__file__).with_name("c_driver.c")
STRICT = ("-Wall", "-Wextra", "-Werror")


def execute(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout


class Linked:
    def __init__(self, files, emulated_cpu=None):
        compiler, self._start = ["cc"], []
        if emulated_cpu and host_target().architecture != "aarch64":
            compiler = ["aarch64-linux-gnu-gcc", "-static"]
            self._start = [require_program("qemu-aarch64"), "-cpu", emulated_cpu]
        self._program = files.object.with_suffix(".driver")
        self._memory = files.object.with_suffix(".memory")
        execute(
            require_program(compiler[0]), *compiler[1:], *STRICT, f"-DNAME={files.header.stem}",
            "-include", files.header, DRIVER, files.object, "-pthread", "-o", self._program,
        )  # fmt: skip

    def attention(
        self, q, k, v, *, threads=3, entering=None, scale=None, causal=False, window=(None, None),
        kv_lengths=None, q_offset=None, mask=None, block_table=None,
    ):  # fmt: skip
        """`(out, lse)` for views of whole arrays. The output is `(B, S, H, D)` in memory.

        With a `block_table`, k and v are `(pages, heads, page_size, D)`.
        """
        batch, heads, queries, head_size = q.shape
        dtype = q.dtype if q.itemsize > 1 else "float32"
        out = np.full((batch, queries, heads, v.shape[3]), 7, dtype).swapaxes(1, 2)
        lse = np.full(q.shape[:3], 7, "float64" if q.itemsize == 8 else "float32")
        per_batch = {"kv_lengths": kv_lengths, "q_offsets": q_offset}
        arrays = {"q": q, "k": k, "v": v, "out": out, "lse": lse}
        arrays |= {name: np.array(it, "int64") for name, it in per_batch.items() if it}
        fields = dict.fromkeys(ARGUMENTS.fields, 0) | {
            "version": VERSION, "batch": batch, "heads": heads, "kv_heads": k.shape[1],
            "queries": queries, "keys": k.shape[2], "causal": causal,
            "scale": np.float64(head_size**-0.5 if scale is None else scale).view("int64"),
            "window_left": -1 if window[0] is None else window[0],
            "window_right": -1 if window[1] is None else window[1],
        }  # fmt: skip
        if block_table is not None:
            arrays["block_table"], width = block_table, block_table.shape[1]
            fields |= {"pages": len(k), "page_size": k.shape[2], "keys": width * k.shape[2]}
            fields["block_table_stride"] = block_table.strides[0] // block_table.itemsize
        if mask is not None:
            arrays["mask"] = np.broadcast_to(mask, (batch, heads, queries, fields["keys"]))
        image, starts = bytearray(ARGUMENTS.size), {}
        for name, array in arrays.items():
            whole = array if array.base is None else array.base
            starts[name] = len(image)
            fields[name] = array.size and len(image) + array.ctypes.data - whole.ctypes.data
            for axis, stride in zip(AXES, array.strides, strict=False):
                fields[f"{name}_{axis}"] = stride // array.itemsize
            image += whole.tobytes("A") + bytes(-whole.nbytes % 8)
        image[: ARGUMENTS.size] = ARGUMENTS.pack(fields)
        self._memory.write_bytes(image)
        counts = (str(threads), str(entering or threads))
        self.useful_threads = int(execute(*self._start, self._program, self._memory, *counts))
        image = self._memory.read_bytes()
        return tuple(
            np.ndarray(it.shape, it.dtype, image, starts[name], it.strides) if it.size else it
            for name, it in (("out", out), ("lse", lse))
        )
