"""`anyattn roofline`."""

from __future__ import annotations

import argparse

from anyattn._core.errors import InputError
from anyattn.workbench import compare, peer_chart, roofline

HELP = "plot benchmark results against the machine's ceilings, the peers, or each other"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="RESULTS.csv", help="from bench or iree-kernel-benchmark")
    add("-o", "--output", metavar="PLOT.png", help="a .png or .svg file")
    measured = "(default: as the files say, or measured now)"
    add("--peak-tflops", type=float, metavar="X", help=f"the ceiling of arithmetic {measured}")
    add("--bandwidth-gbs", type=float, metavar="X", help=f"that of memory, in GB/s {measured}")
    add("--peers", action="store_true", help="draw anyattn's speed beside the peers' instead")
    add("--compare", action="store_true", help="set two files side by side by problem instead")


def execute(options: argparse.Namespace) -> int:
    peak, bandwidth = options.peak_tflops, options.bandwidth_gbs
    if options.compare:
        if len(options.files) != 2 or options.peers or peak is not None or bandwidth is not None:
            raise InputError("--compare takes two files, and no other flag than --output")
        print(compare(options.files[0], options.files[1], options.output))
        return 0
    if options.output is None:
        raise InputError("give the picture's name with -o")
    if options.peers:
        if peak is not None or bandwidth is not None:
            raise InputError("the chart of --peers has no ceilings")
        print(f"wrote {options.output}; cases: {peer_chart(options.files, options.output)}")
        return 0
    drawn = roofline(options.files, options.output, peak_tflops=peak, bandwidth_gbs=bandwidth)
    for ceiling in drawn.ceilings:
        print(f"ceiling: {ceiling}")
    left_out = f"; rows left out, as not ok: {drawn.left_out}" if drawn.left_out else ""
    print(f"wrote {options.output}; points: {drawn.points}{left_out}")
    if drawn.above:
        print(
            f"points above every ceiling: {drawn.above}; "
            "give their machine's with --peak-tflops and --bandwidth-gbs"
        )
    return 0
