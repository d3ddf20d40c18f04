"""Exported objects, linked by a C compiler and compared with the oracle and the Python call."""

import re
import struct
from pathlib import Path

import numpy as np
import pytest
from backends.cpu.products import bfloat16_pairs
from optional import require_program
from processes import linux_only
from support import assert_result, exact_attention, random_mask, random_qkv
from workbench.export.c_programs import DRIVER, STRICT, Linked, execute

import anyattn
from anyattn._backends.cpu.c_library import Error
from anyattn._cli import main
from anyattn.workbench._export.c import export_c

SIZES = {"head_size": 20, "value_size": 35}
TILES = anyattn.Tiles(block_q=2, block_kv=40)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    return export_c("6x100x35x20x130xf32", folder, name="first", heads=3, kv_heads=1)


@pytest.fixture(scope="module")
def second(first):
    folder = first.object.parent
    return export_c("2x70x35x20x50xf16", folder, name="second", causal=True, tiles=TILES)


@pytest.fixture(scope="module")
def linked(first):
    return Linked(first)


def check(program, inputs, threads=3, entering=None, tiles=None, same_bits=True, **options):
    result = program.attention(*inputs, threads=threads, entering=entering, **options)
    exact = exact_attention(*inputs, **options)
    assert_result(result, exact, inputs[0].dtype, {"return_lse": True})
    if same_bits:
        expected = anyattn.attention(*inputs, return_lse=True, tiles=tiles, **options)
        np.testing.assert_equal(result, expected)


@linux_only
def test_any_lengths_and_groups_give_the_bits_of_the_python_call(linked):
    shapes = [(1, queries) for queries in (1, 2, 3, 4, 5, 15, 16, 49, 333)]
    shapes += [(3, 1), (3, 5), (3, 6), (7, 2), (7, 3), (15, 1), (16, 1), (128, 2), (257, 1)]
    for group, queries in shapes:
        for keys in (1, 512, 1100):
            inputs = random_qkv(queries, keys, heads=2 * group, kv_heads=2, **SIZES)
            check(linked, inputs, causal=keys > 512)


@linux_only
@pytest.mark.parametrize("queries", [2, 77])
def test_options_and_strides(linked, queries):
    q, k, v = random_qkv(queries, 1300, batch=2, heads=12, kv_heads=6, **SIZES)
    side_by_side = [array.swapaxes(1, 2).copy().swapaxes(1, 2) for array in (k, v)]
    check(linked, (q, *side_by_side), threads=2, scale=-0.4, window=(700, 1))
    q, k, v = q[:, :4], k[:, :2], v[:, :2]
    check(linked, (q[::-1], k[:, :, ::-2], np.broadcast_to(v[:1, :, :650], (2, 2, 650, 35))))
    check(linked, (q, k, v), causal=True, q_offset=[0, -1], window=(None, 5))
    k[1, :, 3:] = np.nan
    check(linked, (q, k, v), causal=True, kv_lengths=[530, 3], q_offset=[530 - queries, 0])
    check(linked, (q, k, v), kv_lengths=[530, 3])
    check(linked, (q, k, v), causal=True, kv_lengths=[queries, 0])
    for options in ({"causal": True}, {"window": (4, None)}, {"window": (None, 4)}):
        with pytest.raises(AssertionError, match=f"exit status 2\n{Error.LENGTHS:d}\n"):
            linked.attention(q, k, v, kv_lengths=[530, queries - 1], **options)


@linux_only
@pytest.mark.parametrize(("queries", "keys"), [(1, 5000), (200, 200)])
def test_any_number_of_threads_may_enter(linked, queries, keys):
    inputs = random_qkv(queries, keys, heads=4, **SIZES)
    for threads, entering in ((1, 1), (8, 1), (8, 8), (2, 9)):
        check(linked, inputs, threads, entering)
        assert linked.useful_threads == threads


@linux_only
def test_empty_and_tiny_calls(linked):
    for queries, keys, useful in ((0, 5, 0), (3, 0, 1), (40, 0, 1), (20, 20, 1)):
        check(linked, random_qkv(queries, keys, heads=2, **SIZES))
        assert linked.useful_threads == useful


@linux_only
def test_tiles_and_half_precision(second):
    program = Linked(second)
    for queries in (3, 37):
        check(program, random_qkv(queries, 601, dtype="float16", **SIZES), tiles=TILES)


@linux_only
def test_a_boolean_mask_in_any_broadcast_shape(tmp_path):
    files = export_c("4x30x35x20x70xf32", tmp_path, mask="bool", causal=True, heads=2)
    run_example(files)
    program = Linked(files)
    for queries, keys in ((1, 1100), (3, 65), (77, 130)):
        inputs = random_qkv(queries, keys, batch=2, heads=4, kv_heads=2, **SIZES)
        for rows in ((queries,), (2, 1, 1), (1, 4, queries), (2, 4, queries)):
            check(program, inputs, mask=random_mask((*rows, keys)), causal=queries > 1)
    with pytest.raises(AssertionError, match=f"exit status 2\n{Error.NULL:d}\n"):
        program.attention(*inputs)


@linux_only
def test_pages_with_an_additive_mask(tmp_path, capsys):
    arguments = ["6x9x35x20x50xf16", "--heads", "3", "--mask", "additive", "--page-size", "16"]
    assert main(["export", "c", *arguments, "-o", str(tmp_path)]) == 0
    files = anyattn.workbench.CFiles(*map(Path, capsys.readouterr().out.splitlines()))
    run_example(files)
    program, rng = Linked(files), np.random.default_rng(0)
    for queries, page_size, width in ((1, 16, 70), (2, 1, 600), (40, 17, 9)):
        keys, sizes = page_size * width, {"heads": 4, "kv_heads": 2, "dtype": "float16", **SIZES}
        q = random_qkv(queries, 1, batch=5, **sizes)[0]
        pages = random_qkv(1, page_size, batch=3 * width, **sizes)[1:]
        table = rng.integers(3 * width, size=(5, width + 2), dtype=np.int32)[:, :width]
        table[1:, : width // 2] = table[0, : width // 2]  # A shared prefix.
        k, v = (np.hstack(x[table.T].transpose(0, 1, 3, 2, 4)).swapaxes(1, 2) for x in pages)
        options = {"kv_lengths": [keys, keys - 1, 0, 47, keys], "causal": True}
        options["mask"] = random_mask((5, 1, queries, keys), "float16")
        table[2], table[3, -1] = -1, 2**31 - 1  # No sequence uses these.
        result = program.attention(q, *pages, block_table=table, **options)
        assert_result(result, exact_attention(q, k, v, **options), q.dtype, {"return_lse": True})
    table[4, -1] = 3 * width
    with pytest.raises(AssertionError, match=f"exit status 2\n{Error.LENGTHS:d}\n"):
        program.attention(q, *pages, block_table=table, **options)


@linux_only
def test_bfloat16_pairs_give_way_at_extreme_scales(tmp_path):
    with bfloat16_pairs():
        program = Linked(export_c("1x1x35x20x1xbf16", tmp_path, tiles=TILES))
    for queries in (1, 20):
        q, k, v = random_qkv(queries, 200, dtype="bfloat16", **SIZES)
        for size, scale in ((1, 0.2), (2.0**64, -(2.0**-126)), (2.0**-64, 2.0**125), (1e19, 0)):
            inputs = (*((x * size).astype(x.dtype) for x in (q, k)), v)
            check(program, inputs, same_bits=False, scale=scale)


def test_an_object_for_another_system_replaces_the_earlier_one(tmp_path, monkeypatch):
    monkeypatch.setattr("anyattn.workbench._export.c.object_code", lambda *_: b"code")
    for target in ("avx2-linux", "avx2-windows", "avx2-linux"):
        files = export_c("1x8x8x8x8xf32", tmp_path, target=target)
        assert set(tmp_path.iterdir()) == set(files)


@linux_only
def test_aarch64_prefill_and_decode(tmp_path):
    files = export_c("1x1x35x20x1xf32", tmp_path, target="aarch64-linux")
    program = Linked(files, emulated_cpu="cortex-a53")
    for queries in (1, 2, 3, 4, 77):
        inputs = random_qkv(queries, 1100, batch=2, heads=2, **SIZES)
        check(program, inputs, same_bits=False, causal=True, kv_lengths=[1100, 530])
        assert program.useful_threads > 1


@linux_only
@pytest.mark.parametrize(("compiler", "standard"), [("cc", "c99"), ("c++", "c++11")])
def test_two_exports_in_one_program_and_every_refusal(first, second, compiler, standard):
    folder, source = first.object.parent, DRIVER.with_name("c_refusals.c")
    flags = (*STRICT, "-pedantic", f"-std={standard}", f"-I{folder}", "-o", folder / compiler)
    execute(require_program(compiler), *flags, source, first.object, second.object)
    execute(folder / compiler)


@linux_only
def test_an_object_needs_nothing_and_shows_only_its_own_names(first):
    symbols = execute(require_program("nm"), "--extern-only", first.object).split()
    assert symbols[1::3] == ["T"] * 3
    assert symbols[2::3] == ["first_prepare", "first_work", "first_workspace_size"]
    library = first.object.with_suffix(".so")
    execute(require_program("cc"), "-shared", "-nostdlib", "-Wl,-z,defs,-z,text", first.object,
            "-o", library)  # fmt: skip


def run_example(files, *flags):
    program = files.example.with_suffix("")
    flags = (*STRICT, "-pedantic", "-std=c99", *flags)
    execute(require_program("cc"), *flags, files.example, files.object, "-lm", "-o", program)
    assert "relative error" in execute(program)


def test_no_export_name_can_clash_with_one_of_the_examples_own(first):
    endings = set(re.findall(r"\bfirst(_\w+)", first.header.read_text()))
    words = re.findall(r"\b(?!first_|anyattn_)\w+", first.example.read_text())
    assert "_input" in endings and not [it for it in words if it.endswith(tuple(endings))]


@linux_only
def test_the_examples_check_their_numbers(first, second):
    run_example(first, "-fopenmp")
    run_example(second)
    text = first.example.read_text()
    wrong = first.example.with_name("wrong.c")
    wrong.write_text(text.replace("* d->scale", "* d->scale * 1.001"))
    with pytest.raises(AssertionError, match="exit status 1\nthreads"):
        run_example(first._replace(example=wrong))


@pytest.mark.parametrize(
    ("target", "suffix", "start"),
    [
        ("arm64-apple-darwin", ".o", struct.pack("<II", 0xFEEDFACF, 0x0100000C)),
        ("avx2-windows", ".obj", struct.pack("<H", 0x8664)),
    ],
    ids=["Mach-O", "COFF"],
)
def test_the_command_writes_objects_for_other_systems(tmp_path, capsys, target, suffix, start):
    folder, name = tmp_path / "new", "attention_2x9x8x8x9xi8"
    arguments = ["export", "c", "2x9x8x8x9xI8", "--target", target, "--block-q", "1"]
    assert main([*arguments, "-o", str(folder)]) == 0
    paths = [folder / f"{name}{ending}" for ending in (suffix, ".h", "_example.c")]
    assert capsys.readouterr().out.splitlines() == list(map(str, paths))
    code = paths[0].read_bytes()
    assert b"__chkstk" not in code, "a frame of over a page needs the C runtime"
    assert code.startswith(start) and f"{name}_prepare".encode() in code
    assert f"typedef int8_t {name}_input" in paths[1].read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["1x8x8x8xf32"], "not a problem name"),
        (["1x8x8x2000x8xf32"], "head sizes above"),
        (["1x8x8x8x8xf32", "--target", "gfx942"], "unknown CPU target"),
        (["1x8x8x8x8xf32", "--name", "../a"], "letters, digits"),
        (["1x8x8x8x8xf32", "--name", "a(){}"], "letters, digits"),
        (["1x8x8x8x8xf32", "--name", "anyattn"], "is taken"),
        (["1x8x8x8x8xf32", "--block-kv", "99999"], "block_kv"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(tmp_path, capsys, arguments, message):
    assert main(["export", "c", *arguments, "-o", str(tmp_path / "new")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("wrong", [{"problem": 3}, {"heads": -1}, {"kv_heads": "2"}], ids=str)
def test_the_problem_and_its_heads_are_checked(wrong, tmp_path):
    with pytest.raises(anyattn.InputError, match=next(iter(wrong))):
        export_c(**{"problem": "2x8x8x8x8xf32", "directory": tmp_path} | wrong)
