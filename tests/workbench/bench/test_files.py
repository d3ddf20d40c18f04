import csv
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anyattn import InputError
from anyattn._problem.cases import DTYPES, LARGEST_SIZE, dtype_name, parse_problem, problem_name
from anyattn.workbench import compare
from anyattn.workbench._bench.files import sheets
from anyattn.workbench._bench.files.problems import read_problems
from anyattn.workbench._bench.files.results import Result, describing, read_results, write_results
from anyattn.workbench._bench.files.sheets import as_given, as_text
from anyattn.workbench._bench.suites import SUITES

VERSION_1 = Path(__file__).with_name("results-v1.csv")
GPU_VERSION_1 = Path(__file__).with_name("gpu-v1.csv")
NAME = "attention_12x4096x32x64x1024xf16"
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("sheets") / "in.csv"

    def save(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        "B,M,N,K1,K2,dtype\n12,4096,32,64,1024,f16\n",
        "\ufeffb;m;n;k1;k2;DType\r\n12;4.096;32,0;64;1 024;FP16\r\n",
        "Name, Q3 draft\n\n,B, M ,N,K1,K2,Data Type,\n,,,\n# ours\n,12,4096.0,32,64,1024,half,\n",
        "sep=;\rK2;K1;N;M;B;type\r1024;64;32;4,096E+03;12;torch.float16",
        "B\tM\tN\tK1\tK2\tdtype\n12\t4096\t32\t64\t1024\tFloat16\n".encode("utf-16"),
        'Gr\xf6\xdfen\nB,M,N,K1,K2,dtype\n12,"4,096",32,64,1024,f16\nB,M,N,K1,K2,dtype\n'.encode(
            "cp1252"
        ),
        "B,H,seq_len_q,seq_len_kv,head_dim,Dv,dtype\n1,12,4096,1024,64,32,f16\n",
        f"Problem\n{NAME}\n",
        f"name;B;M;N;K1;K2\n{NAME};;;;;\n",
        f"name,B,M,N,K1,K2\n{NAME},12,4096,32,64,1024\n",
    ],
)
def test_one_problem_as_people_save_it(saved, content):
    assert read_problems(saved(content)) == ([parse_problem(NAME)], [])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "name", ["caf\xe9", "Gr\xf6\xdfe", "\xb5s", "\u2013", "\u20ac5 \u2018a\u2019"]
)
def test_a_short_file_keeps_its_letters_in_each_encoding(saved, name, encoding):
    (case,), _ = read_problems(saved(f"name,S,D\r\n{name},8,8\r\n".encode(encoding)))
    assert case.name == name


def test_options_come_from_columns_or_flags(saved):
    path = saved('tag,name,Batch,Heads,KV heads,S,D,causal,owner\nllm,a b,2,8,2,"1,000",64,Yes,me')
    (case,), unused = read_problems(path)
    assert (case.group, case.name, case.causal, unused) == (
        "llm", "a b", True, ["Columns not used: owner"],
    )  # fmt: skip
    assert (case.shape_text, dtype_name(case.dtype)) == ("2,8,2,1000,1000,64", "f32")
    (case,), _ = read_problems(saved("B,M,N,K1,K2\n12,5,6,7,8"), heads=4, kv_heads=2, causal=True)
    assert (case.shape_text, case.causal) == ("3,4,2,5,8,7/6", True)
    (case,), notes = read_problems(saved("S,D,H\n1,2,3"), heads=4)
    assert (case.heads, notes) == (4, ["Flags override these columns: 3 (H)"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("title\n\nS;D\n1.000;64", r"row 4, column 1 \(S\): '1.000' could be 1 or 1000"),
        ("S,D,dtype\n8,8,fp8", r"row 2, column 3 \(dtype\): .* could be f8E4M3FNUZ"),
        ("S,D,dtype\n8,8,", r"row 2, column 3 \(dtype\): it is empty"),
        ("S,D\n8,8\n4k,8", r"row 3, column 1 \(S\): '4k' is not a whole number"),
        ("S,D\n8.5,8", "not a whole number"),
        ("S,D\n0,8", "from 1 to"),
        ("S,D\n8", r"row 2, column 2 \(D\): it is empty"),
        ("S,D\n4,096,8", "row 2, column 3: the row is longer"),
        ("S,D,causal\n8,8,maybe", "neither true nor false"),
        ("S,D,H,Hkv\n8,8,6,4", r"column 4 \(Hkv\): 4 key/value heads must divide 6"),
        ("S,D,head_dim\n8,8,9", r"row 2, column 3 \(head_dim\): it means the same as column 2"),
        ("B,H,M,N,D\n1,2,3,4,5", r"column 4 \(N\): without K1"),
        ("B,H,M,N,K1,K2\n2,2,3,4,5,6", r"column 1 \(B\): it could be the batch"),
        (f"name,M,K1\n{NAME},8,8", "the other columns describe attention_1x8x8x8x8xf16"),
        (f"name,K2\n{NAME},8", r"column 2 \(K2\): sizes need"),
        ("name\nbert", r"row 2, column 1 \(name\): 'bert' is not a problem name"),
        ("S,D,options\n8,8,strided=True", "only the suite"),
        ("12,4096,32,64,1024,f16", "no row of headings"),
        ("", "is empty"),
        ("S,D\n", "no problems"),
        ("PK\3\4", "save it as CSV"),
        pytest.param("S,D\n" + "8,8\n" * 10_001, "more than 10,000 rows", id="rows"),
        pytest.param(" " * (sheets.MOST_BYTES + 1), "larger than 8 MiB", id="bytes"),
        pytest.param('S,D\n"' + "8" * 200_000, "line 2: field larger", id="cell"),
    ],
)
def test_a_bad_file_gets_its_place_and_cause(saved, content, message):
    with pytest.raises(InputError, match=message):
        read_problems(saved(content))


def test_version_1_is_read_and_written_as_it_was(tmp_path):
    rows = read_results(VERSION_1)
    assert [row.status for row in rows] == ["ok", "ok", "ok", "skipped"]
    first = rows[0]
    assert (first.tag, first.name, first.flops) == ("-1e5", "attention_4x512x64x64x512xf32", 2**28)
    assert list(first.peer_microseconds) == ["PyTorch", "ONNX Runtime", "OpenVINO"]
    assert first.tflops == pytest.approx(first.flops / first.mean_microseconds / 1e6, rel=1e-4)
    write_results(str(tmp_path / "again.csv"), rows)
    assert (tmp_path / "again.csv").read_text() == VERSION_1.read_text()


@pytest.mark.parametrize("suite", SUITES)
def test_a_results_file_holds_every_peer_of_a_suite(tmp_path, suite):
    names = sorted({name for case in SUITES[suite].cases for name in case.rivals})
    times = {name: 1.5 + place for place, name in enumerate(names)}
    write_results(tmp_path / "out.csv", [Result(tflops=1.0, peer_microseconds=times)])
    assert [row.peer_microseconds for row in read_results(tmp_path / "out.csv")] == [times]


def test_a_file_of_the_gpu_benchmark_opens_whole(tmp_path):
    prefill, train, decode, window, wrong = rows = read_results(GPU_VERSION_1)
    assert (prefill.tag, prefill.B, prefill.M, prefill.K1) == ("prefill", 64, 4096, 128)
    assert (prefill.mean_microseconds, prefill.tflops, prefill.ratio) == (1250, 440, 0.8)
    assert prefill.peer_microseconds == {"cuDNN": 1000, "FlashAttention-2": 1500}
    assert prefill.arithmetic_intensity == pytest.approx(2048, rel=1e-3)
    assert (train.dtype, train.kv_heads, train.causal, train.ok) == ("bf16", 8, True, True)
    assert train.note == "cuDNN: failed: No available kernel. Aborting, now"
    assert decode.flops == 4 * 32 * 65536 * 128
    assert decode.bytes / decode.mean_microseconds / 1e3 == pytest.approx(2684, rel=1e-3)
    assert (window.fastest_peer, window.ratio) == ("FlexAttention", 1.5)
    assert "window" in window.options and "training" in train.options
    assert (wrong.ok, wrong.status, wrong.peer_microseconds) == (
        False,
        "wrong",
        {"FlexAttention": 800},
    )
    assert {(it.machine, it.libraries, it.memory_gbs) for it in rows} == {
        ("Example GPU", "PyTorch 2.11.0+cu128, Triton 3.6.0", 3000)
    }
    write_results(tmp_path / "again.csv", rows)
    again = read_results(tmp_path / "again.csv")
    assert [it.peer_microseconds for it in again] == [it.peer_microseconds for it in rows]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n1,decode", "\n2,decode", "row 8, column 1 .*reads version 1, not 2"),
        ("cudnn", "flash", "row 4, column 4 .*earlier row"),
        ("flex", "mine", "must be anyattn, flash"),
        ("4x16x", "0x16x", "row 2, column 3 .*not a name"),
    ],
)
def test_a_bad_file_of_the_gpu_benchmark(saved, old, new, message):
    with pytest.raises(InputError, match=message):
        read_results(saved(GPU_VERSION_1.read_text().replace(old, new)))


def test_every_good_row_of_the_gpu_benchmark_pairs_with_the_gpu_suite(tmp_path):
    rows = [replace(describing(it), ok=True, mean_microseconds=1.0) for it in SUITES["gpu"].cases]
    write_results(tmp_path / "new.csv", rows)
    comparison = compare(GPU_VERSION_1, tmp_path / "new.csv")
    assert (len(comparison.pairs), comparison.unmatched[0]) == (4, ())


def test_results_survive_a_spreadsheet_with_decimal_commas(saved):
    def localised(cell):
        return cell.replace(".", ",") if cell[:1].isdigit() else cell.replace("True", "WAHR")

    lines = csv.reader(VERSION_1.read_text().splitlines())
    text = "\r\n".join(";".join(map(localised, cells)) for cells in lines)
    assert read_results(saved(text)) == read_results(VERSION_1)


def test_only_a_file_beyond_ascii_starts_with_a_byte_order_mark(tmp_path):
    for tag, start in (("plain", b"index"), ("Gr\u00f6\u00dfe", b"\xef\xbb\xbfindex")):
        write_results(tmp_path / "out.csv", [Result(tag=tag)])
        assert (tmp_path / "out.csv").read_bytes().startswith(start)
        assert read_results(tmp_path / "out.csv")[0].tag == tag


def test_a_later_version_is_refused(saved):
    with pytest.raises(InputError, match="reads version 1, not 2"):
        read_results(saved(VERSION_1.read_text().replace(",1\n", ",2\n")))


@pytest.mark.parametrize(
    "tag", ["=A1", "+1", "-x", "@x", "007", "1e5", "1-2", "TRUE", "Mar-3", "'"]
)
def test_a_tag_that_a_spreadsheet_would_change_gets_an_apostrophe(tag):
    assert as_text(tag) == f"'{tag}"
    assert (as_text("mi300x"), as_text("a;=A1")) == ("mi300x", "a;'=A1")


@seeded
@given(st.text("=+-@';, \"a1é", max_size=8).map(str.strip))
def test_any_tag_comes_back(saved, tag):
    assert as_given(as_text(tag)) == tag
    write_results(str(path := saved("")), [Result(tag=tag)])
    assert read_results(path) == [Result(tag=tag)]


@seeded
@given(
    st.lists(st.integers(1, LARGEST_SIZE), min_size=5, max_size=5),
    st.sampled_from(list(DTYPES)),
    st.permutations(range(6)),
    st.sampled_from(",;\t|"),
    st.sampled_from([str.upper, str.lower]),
)
def test_any_problem_comes_back_from_its_name_and_its_row(saved, sizes, dtype, order, mark, cased):
    name = f"attention_{'x'.join(map(str, sizes))}x{dtype}"
    case = parse_problem(cased(name))
    assert problem_name(case) == name
    rows = (["B", "M", "N", "K1", "K2", "dtype"], [*sizes, dtype])
    text = "\n".join(mark.join(cased(str(row[place])) for place in order) for row in rows)
    assert read_problems(saved(text))[0] == [replace(case, name=name)]


@seeded
@given(
    st.lists(st.sampled_from(["8", "0", "-1", "٣", "9" * 12, "f16", "fp8", "", "\0"]), max_size=7)
)
def test_any_name_is_a_problem_or_one_line_of_error(parts):
    try:
        case = parse_problem("x".join(parts))
    except InputError as error:
        assert str(error).isprintable()
    else:
        assert problem_name(case) == "attention_8x8x8x8x8xf16"


HEADINGS = ["B", "M", "N", "K1", "K2", "S", "D", "H", "Hkv", "batch", "name", "dtype", "ok", "x"]
CELLS = [
    "",
    "8",
    "8",
    "2",
    "0",
    "1e999",
    "1,000",
    ".5",
    "-",
    '"',
    "\0",
    "\udcff",
    "f16",
    "yes",
    NAME,
]


@settings(seeded, max_examples=200)
@given(
    st.sampled_from([["S", "D"], ["M", "K1"], ["name"], ["tflops", "arithmetic_intensity"]]),
    st.lists(st.sampled_from(HEADINGS), max_size=3),
    st.lists(st.lists(st.sampled_from(CELLS), min_size=1, max_size=5), max_size=2),
    st.sampled_from(",;"),
)
def test_any_sheet_is_read_or_gets_one_line_of_error(saved, needed, more, rows, mark):
    path = saved("\n".join(map(mark.join, [needed + more, *rows])).encode(errors="surrogateescape"))
    try:
        if "tflops" in needed:
            assert all(0 <= (row.tflops or 0) < 1e300 for row in read_results(path))
        else:
            assert all(
                case.request().q.shape[1] % case.kv_heads == 0 for case in read_problems(path)[0]
            )
    except InputError as error:
        assert str(error).startswith(str(path)) and str(error).isprintable()
