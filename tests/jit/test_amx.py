"""LLVM has its own configuration of the tiles, and its own product in plain loops.

Both check ours, and the emulator that runs the kernels where there is no AMX.
"""

import llvmlite.binding as llvm
import numpy as np
import pytest
from backends.cpu.products import intel_amx
from jit.harness import run
from support import normal

from anyattn._jit import amx
from anyattn._jit.flow import subroutine
from anyattn._jit.ir import I8, I16, I64, constant, current, intrinsic, void_intrinsic
from anyattn._jit.memory import Buffer

TILE = 512
FACTORS = normal(2 * TILE, "bfloat16")


@pytest.fixture
def target():
    with intel_amx() as target:
        yield target


def our_product(factors, sums):
    with amx.configured():
        amx.zero(0)
        for at in range(2):
            amx.load_tile(1 + at, factors.at(at * TILE), 64)
        amx.add_product(0, 1, 2)
        amx.store_tile(0, sums.address, 64)


def llvms_product(factors, sums):
    rows, width, stride = constant(I16, 16), constant(I16, 64), constant(I64, 64)

    def tile(name, *arguments):
        return intrinsic(f"llvm.x86.{name}.internal", "x86_amx", rows, width, *arguments)

    left, right = (tile("tileloadd64", factors.at(at * TILE), stride) for at in range(2))
    product = tile("tdpbf16ps", width, tile("tileloadd64", sums.address, stride), left, right)
    void_intrinsic("llvm.x86.tilestored64.internal", rows, width, sums.address, stride, product)


def llvms_product_in_loops(factors, sums):
    def body(*addresses):
        llvms_product(Buffer(addresses[0], I16), Buffer(addresses[1], I8))

    llvm.set_option("anyattn", "-enable-x86-scalar-amx")
    subroutine("loops", body, factors.address, sums.address)
    functions = current().functions
    functions["loops"] = functions["loops"].replace("noinline", "noinline optnone")


@pytest.mark.parametrize("product", [our_product, llvms_product, llvms_product_in_loops])
def test_the_product_of_two_tiles(product, target):
    left, right = FACTORS.astype("float64").reshape(2, 16, 16, 2)
    sums = run(product, FACTORS.view("int16"), np.zeros((16, 16), "float32"), target)
    np.testing.assert_allclose(sums, np.einsum("mkp,knp->mn", left, right), atol=1e-5)


def test_the_thread_gets_its_own_configuration_back(target):
    def body(theirs, after):
        void_intrinsic("llvm.x86.ldtilecfg", theirs.address)
        with amx.configured():
            amx.zero(7)
        void_intrinsic("llvm.x86.sttilecfg", after.address)
        void_intrinsic("llvm.x86.tilerelease")

    theirs = np.zeros(64, "uint8")
    theirs[[0, 16, 48]] = 1, 8, 3
    np.testing.assert_array_equal(run(body, theirs, np.zeros_like(theirs), target), theirs)
