"""Hands MAX's tensors to anyattn's native code, with MAX's threads or its GPU's stream."""

import extensibility
from extensibility import InputTensor, OutputTensor
from max.algorithm import sync_parallelize
from max.gpu.host._nvidia_cuda import CUDA
from max.gpu.host.device_context import DeviceContext, DeviceContextBase
from max.runtime.asyncrt import parallelism_level
from std.ffi import external_call
from std.sys import CompilationTarget
from std.utils.index import IndexList

comptime HostContext = DeviceContextBase[CompilationTarget()]
comptime SizeQuery = def(Int, Int) thin abi("C") -> Int
comptime Prepare = def(Int, Int, Int, Int) thin abi("C") -> Int
comptime Work = def(Int) thin abi("C") -> Int
comptime Launch = def(Int, Int, Int) thin abi("C") -> Int


@fieldwise_init
struct Entries(ImplicitlyCopyable):
    var workspace_size: SizeQuery
    var prepare: Prepare
    var work: Work


@fieldwise_init
struct Settings(ImplicitlyCopyable):
    """The op's constant operand. An axis that the tensors lack is -1."""

    var kernel: Int
    var batch_axis: Int
    var head_axis: Int
    var row_axis: Int
    var scale_bits: Int
    var causal: Int
    var window_left: Int
    var window_right: Int


@fieldwise_init
struct Axes(ImplicitlyCopyable):
    var batch: Int
    var head: Int
    var row: Int


@fieldwise_init
struct Tensor(ImplicitlyCopyable):
    var data: Int
    var strides: Axes


@fieldwise_init
struct Arguments(ImplicitlyCopyable):
    """The `anyattn_arguments` of the C header."""

    var version: Int
    var batch: Int
    var heads: Int
    var kv_heads: Int
    var queries: Int
    var keys: Int
    var q: Tensor
    var k: Tensor
    var v: Tensor
    var output: Tensor
    var lse: Int
    var scale_bits: Int
    var causal: Int
    var window_left: Int
    var window_right: Int
    var kv_lengths: Int
    var q_offsets: Int
    var mask: Tensor
    var block_table: Int
    var block_table_stride: Int
    var pages: Int
    var page_size: Int


def axes_of[rank: Int](numbers: IndexList[rank], settings: Settings, absent: Int) -> Axes:
    return Axes(
        numbers[settings.batch_axis] if settings.batch_axis >= 0 else absent,
        numbers[settings.head_axis] if settings.head_axis >= 0 else absent,
        numbers[settings.row_axis],
    )


def tensor_of[
    rank: Int
](data: Int, shape: IndexList[rank], strides: IndexList[rank], settings: Settings) raises -> Tensor:
    if strides[rank - 1] != 1 and shape[rank - 1] > 1:
        raise Error("anyattn: MAX gave the op a tensor whose last axis is not contiguous")
    return Tensor(data, axes_of(strides, settings, 0))


def entries_of(kernel: Int) raises -> Int:
    """Python files them under a name, since an address in a graph would not outlive the process."""
    var name = String("anyattn ", kernel)
    var address = external_call["KGEN_CompilerRT_GetGlobalOrNull", Int](
        name.unsafe_ptr(), name.byte_length()
    )
    _ = name^
    if address == 0:
        raise Error(
            "anyattn: this process has no kernel for the graph; build the graph here with"
            " fused_attention before running it"
        )
    return address


def checked(status: Int) raises -> Int:
    if status < 0:
        raise Error(
            "anyattn: q's heads must be a multiple of k's, and no axis may exceed 2^30 (error ",
            status,
            ")",
        )
    return status


@no_inline
def attend(var arguments: Arguments, kernel: Int, ctx: HostContext) raises:
    var entries = Pointer[Entries, MutUntrackedOrigin](unsafe_from_address=entries_of(kernel))[]
    var held: List[Arguments] = [arguments]
    var address = Int(held.unsafe_ptr())
    var threads = parallelism_level(ctx)
    var size = checked(entries.workspace_size(address, threads))
    var memory = List[UInt8](unsafe_uninit_length=size)
    var workspace = Int(memory.unsafe_ptr())
    var useful = checked(entries.prepare(address, threads, workspace, size))

    def work(number: Int) {var entries, var workspace}:
        _ = entries.work(workspace)

    sync_parallelize(work, useful, ctx)
    # Mojo frees a value after its last use, and an address is no use of it.
    _ = held^
    _ = memory^


@no_inline
def launch(var arguments: Arguments, kernel: Int, ctx: DeviceContext) raises:
    """The first of a GPU kernel's entries is the function, which takes them all."""
    var entries = entries_of(kernel)
    var function = Pointer[Launch, MutUntrackedOrigin](unsafe_from_address=entries)[]
    var held: List[Arguments] = [arguments]
    var stream = ctx.stream()
    var handle = CUDA(stream)
    var status = function(entries, Int(held.unsafe_ptr()), Pointer(to=handle).unsafe_bitcast[Int]()[])
    _ = held^
    _ = stream^
    if status < 0:
        raise Error(
            "anyattn: q's heads must be a multiple of k's, no axis may exceed 2^29, and tensors"
            " must be aligned to 16 bytes"
        )
    if status > 0:
        raise Error("anyattn: NVIDIA's driver gave error ", status, " in cuLaunchKernel")


@extensibility.register("anyattn_attention")
struct Attention:
    @staticmethod
    def execute[
        target: StaticString,
    ](
        output: OutputTensor,
        q: InputTensor[rank=output.rank, ...],
        k: InputTensor[rank=output.rank, ...],
        v: InputTensor[rank=output.rank, ...],
        constants: InputTensor[dtype=DType.int64, rank=1, ...],
        ctx: DeviceContext,
    ) raises:
        var settings = constants.unsafe_ptr().unsafe_bitcast[Settings]()[]
        var queries = axes_of(q.shape(), settings, 1)
        var keys = axes_of(k.shape(), settings, 1)
        var values = axes_of(v.shape(), settings, 1)
        if queries.batch != keys.batch or keys.batch != values.batch:
            raise Error("anyattn: q, k and v must have the same batch size")
        if keys.head != values.head or keys.row != values.row:
            raise Error("anyattn: k and v must have the same heads and length")
        var arguments = Arguments(
            2,
            queries.batch,
            queries.head,
            keys.head,
            queries.row,
            keys.row,
            tensor_of(Int(q.unsafe_ptr()), q.shape(), q.strides(), settings),
            tensor_of(Int(k.unsafe_ptr()), k.shape(), k.strides(), settings),
            tensor_of(Int(v.unsafe_ptr()), v.shape(), v.strides(), settings),
            tensor_of(Int(output.unsafe_ptr()), output.shape(), output.strides(), settings),
            0,
            settings.scale_bits,
            settings.causal,
            settings.window_left,
            settings.window_right,
            0,
            0,
            Tensor(0, Axes(0, 0, 0)),
            0,
            0,
            0,
            0,
        )
        comptime if target == "cpu":
            # Every op gets a context typed for the machine's accelerator, even a CPU's.
            attend(arguments, settings.kernel, Pointer(to=ctx).unsafe_bitcast[HostContext]()[])
        else:
            launch(arguments, settings.kernel, ctx)
