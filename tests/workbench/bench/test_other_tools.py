"""Files under other tools' headings. The rows are made up."""

import re

import pytest
from optional import require

from anyattn import InputError
from anyattn._cli import main
from anyattn._core.dtypes import FLOAT16
from anyattn._problem.cases import dtype_name, parse_problem
from anyattn.workbench import compare, read_results
from anyattn.workbench._bench.choosing import Choice, gather
from anyattn.workbench._bench.files.problems import read_problems
from anyattn.workbench._bench.files.results import Result, write_results

CUDNN = """\
backend,data_type,attn_mask,batch_size,q_seqlen,kv_seqlen,num_q_heads,num_kv_heads,head_dim_qk,\
head_dim_vo,profile_pass,sliding_window_size,time_ms
a,bfloat16,top_left,2,96,96,8,2,24,16,fwd,,1.5
b,bfloat16,top_left,2,96,96,8,2,24,16,fwd,,inf
a,bfloat16,top_left,2,96,96,8,2,24,16,bwd,,4.5
a,float16,no_mask,1,8,40,4,4,16,16,fwd,None,0.25
a,float16,bottom_right,1,8,40,4,4,16,16,fwd,32.0,0.25
a,float16,top_left,1,8,40,4,4,16,16,fwd,,0.25
"""
FLASHINFER = """\
routine,median_time,page_size,batch_size,s_qo,s_kv,num_qo_heads,num_kv_heads,head_dim_qk,\
head_dim_vo,head_dim_ckv,head_dim_kpe,causal,q_dtype,kv_dtype,m,n,k,seq_len,head_dim,case_tag
Prefill,0.1,16,3,32,64,8,2,16,16,,,True,torch.bfloat16,torch.bfloat16,,,,,,chat
gemm,0.2,,4,,,,,,,,,,,,16,32,64,,,
rope,0.2,,4,,,8,2,,,,,,,,,,,128,16,
Decode,0.1,0,3,1,64,8,2,16,16,,,False,torch.bfloat16,torch.float8_e4m3fn,,,,,,chat
MLA,0.1,0,2,1,64,8,,,,32,8,False,torch.float16,torch.float16,,,,,,
"""
AITER = """\
,BATCH,HQ,HK,N_CTX_Q,N_CTX_K,fwd(TFLOPS)
0,2.000000,6.000000,3.000000,1.000000,70.000000,9.1
"""
IREE = """\
index,tag,name,B,M,N,K1,K2,dtype,mean_microseconds,arithmetic_intensity,tflops,tflops,ok
0,llm,attention_bmnk1k2_4x32x8x16x64xfp16,4,32,8,16,64,fp16,30,20,1.5,1.5,True
1,llm,attention_bmnk1k2_4x32x8x16x64xfp8,4,32,8,16,64,fp8,20,40,2.5,2.50,True
2,unet,attention_bmnk1k2_2x8x8x8x8xbf16,2,8,8,8,8,bf16,8,4,0.5,0.5,True
"""


@pytest.fixture
def saved(tmp_path):
    def save(text, name="in.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


def described(cases):
    return [(it.shape_text, dtype_name(it.dtype), it.causal, it.window) for it in cases]


def test_cudnns_masks_windows_and_passes(saved):
    cases, notes = read_problems(saved(CUDNN))
    assert described(cases) == [
        ("2,8,2,96,96,24/16", "bf16", True, None),
        ("1,4,4,8,40,16", "f16", False, None),
        ("1,4,4,8,40,16", "f16", True, (31, 0)),
    ]
    repeated, backward, top_left, unused = notes
    assert repeated == "Rows left out, as they repeat an earlier problem: 3"
    assert re.fullmatch(r"Rows left out, as column 11 \(profile_pass\) is 'bwd'.*: 4", backward)
    assert re.fullmatch(r".* \(attn_mask\) is 'top_left', and the lengths differ .*: 7", top_left)
    assert unused == "Columns not used: backend, time_ms"
    cases, _ = read_problems(saved(CUDNN), causal=True, columns={"sliding_window_size": ""})
    assert [(it.causal, it.window) for it in cases] == [(True, None)] * 2


def test_flashinfers_routines(saved):
    cases, notes = read_problems(saved(FLASHINFER))
    assert described(cases) == [
        ("3,8,2,32,64,16", "bf16", True, None),
        ("2,8,1,1,64,40/32", "f16", False, None),
    ]
    assert [it.group for it in cases] == ["chat", "problems"]
    others, mixed, paged, unused = notes
    assert others == "Rows left out, as they are of other routines: 3, 4"
    assert "column 15 (kv_dtype) is 'torch.float8_e4m3fn'" in mixed and mixed.endswith(": 5")
    assert paged.endswith("in spite of these columns: 3 (page_size)")
    assert unused == "Columns not used: median_time"
    assert len(read_problems(saved(FLASHINFER), dtype=FLOAT16)[0]) == 3


def test_aiters_two_lists(saved):
    text = "batch,hq,hk,sq,sk,hdim_q,hdim_v,causal,window_size_left,window_size_right\n"
    cases, _ = read_problems(saved(text + "2,6,3,5,70,24,16,1.000000,-1,-1\n1,2,2,9,9,8,8,0,4,0"))
    assert described(cases) == [
        ("2,6,3,5,70,24/16", "f32", True, None),
        ("1,2,2,9,9,8", "f32", False, (4, 0)),
    ]
    with pytest.raises(InputError, match=r"row 1: .* no column for head_size; .* head_size=N"):
        read_problems(saved(AITER))
    cases, _ = read_problems(saved(AITER), columns={"head_dim": "16"})
    assert described(cases) == [("2,6,3,1,70,16", "f32", False, None)]


def test_the_command_supplies_a_column(saved, capsys):
    command = ["bench", "--problems", str(saved(AITER)), "--rounds", "1", "--set"]
    assert main([*command, "head_size=8"]) == 0
    assert "2,6,3,1,70,8" in capsys.readouterr().out
    for setting, cause in (("8", "COLUMN=VALUE"), ("hue=8", "no column 'hue'"), ("D=x", "flags")):
        assert main([*command, setting]) == 2
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "column", ["window_size", "softcap", "alibi", "dropout_p", "bias", "mask", "sliding_window"]
)
def test_a_row_that_asks_for_more_never_runs_without_it(saved, column):
    cases, (note,) = read_problems(saved(f"S,D,{column}\n8,8,0\n9,8,2\n7,8,False"))
    assert [it.keys for it in cases] == [8, 7]
    assert note.startswith(f"Rows left out, as column 3 ({column}) is '2'")
    with pytest.raises(InputError, match=f"no problem that can run.*{column}"):
        read_problems(saved(f"S,D,{column}\n9,8,2"))
    assert len(read_problems(saved(f"S,D,{column}\n9,8,2"), columns={column: ""})[0]) == 1


@pytest.mark.parametrize(
    ("columns", "heads", "shape"),
    [
        ({"head_size": "24"}, None, "2,2,2,32,64,24/8"),
        ({"seq_len": "5"}, None, "2,2,2,5,5,16/8"),
        ({"batch": "3"}, 6, "3,6,2,32,64,16/8"),
    ],
)
def test_flags_override_the_sizes_of_a_results_file(saved, columns, heads, shape):
    text = "name,B,M,N,K1,K2,batch,heads,kv_heads\nattention_4x32x8x16x64xf16,4,32,8,16,64,2,2,2"
    (case,), _ = read_problems(saved(text), heads, columns=columns)
    assert (case.shape_text, case.dtype) == (shape, FLOAT16)
    assert parse_problem(case.name).elements >= case.elements and "4x32x8x16x64" not in case.name


def test_a_dtype_gets_past_fp8(saved):
    with pytest.raises(InputError, match=r"row 3, column 9 .*could be .* pass --dtype"):
        read_problems(saved(IREE))
    choice = Choice("1x2x3x4x5xfp8", saved(IREE), False, None, None, "f16", None, (), (), None)
    cases = gather(choice)[0].cases
    assert {it.dtype for it in cases} == {FLOAT16}
    assert [it.shape_text for it in cases[::3]] == ["1,1,1,2,5,4/3", "1,2,2,8,8,8"]
    assert not any("fp8" in it.name for it in cases)


def test_a_row_of_totals_is_no_problem(saved):
    path = saved(f"```csv\n{IREE}Total:,,,10,72,24,40,136,f16,58,64,4.5,4.5,\n```")
    cases, notes = read_problems(path, dtype=FLOAT16)
    assert (len(cases), notes) == (3, ["Rows left out, as they are totals: 6"])
    assert len(read_results(path)) == 3


def test_a_bshd_name_has_its_heads(saved):
    name = "attention_bshd_2x6x3x5x8x16x70xbf16"
    assert parse_problem(name).shape_text == "2,6,3,5,70,16/8"
    assert parse_problem(name, kv_heads=1).shape_text == "2,6,1,5,70,16/8"
    for text in (f"name\n{name}", f"name,B,H,H_KV,N_Q,D_KV,D_Q,N_KV\n{name},2,6,3,5,8,16,70"):
        assert read_problems(saved(text)) == ([parse_problem(name)], [])


def test_two_results_files_side_by_side(saved, tmp_path, capsys):
    require("matplotlib")
    theirs, ours = saved(IREE, "theirs.csv"), tmp_path / "ours.csv"
    assert [it.dtype for it in read_results(theirs)] == ["f16", "fp8", "bf16"]
    sizes = {"B": 4, "M": 32, "N": 8, "K1": 16, "K2": 64, "dtype": "f16", "heads": 4, "ok": True}
    rows = [
        Result(name="mine", mean_microseconds=10, kv_heads=4, **sizes),
        Result(name="mine again", mean_microseconds=11, kv_heads=4, **sizes),
        Result(name="gqa", mean_microseconds=1, kv_heads=2, **sizes),
        Result(name="causal", mean_microseconds=1, causal=True, **sizes),
        Result(name="attention_2x8x8x8x8xbf16", mean_microseconds=1, ok=False),
    ]
    write_results(str(ours), rows)
    found = compare(theirs, ours)
    assert [(it.problem, it.speedup) for it in found.pairs] == [("4x32x8x16x64xf16", 3)]
    assert found.unmatched == (
        ("4x32x8x16x64xfp8", "2x8x8x8x8xbf16"),
        ("4x32x8x16x64xf16 group=2", "4x32x8x16x64xf16 causal"),
    )
    picture = tmp_path / "both.svg"
    assert main(["roofline", str(theirs), str(ours), "--compare", "-o", str(picture)]) == 0
    assert "3.00x" in capsys.readouterr().out and "3.00x" in picture.read_text()
    write_results(str(ours), rows[2:])
    with pytest.raises(InputError, match="no problem is ok and has a time in both"):
        compare(theirs, ours)
