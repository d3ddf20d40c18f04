import copy

import numpy as np
import pytest
from optional import require
from support import assert_accurate, exact_attention, random_qkv

import anyattn
from anyattn import InputError, masks
from anyattn._call import host_arrays, parsing
from anyattn._expr.evaluate import evaluate


def dense(mask, queries, keys, batch=1):
    indices = np.ix_(range(batch), range(1), range(queries), range(keys))
    return np.broadcast_to(mask(*indices), (batch, 1, queries, keys))


def picture(mask, queries, keys, batch=1):
    """A word for each query, and a bar between batch entries."""
    marks = np.where(dense(mask, queries, keys, batch)[:, 0], "x", ".")
    return " | ".join(" ".join(map("".join, entry)) for entry in marks)


def diagonal(b, h, q_idx, kv_idx):
    return q_idx == kv_idx


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (masks.causal(), "x.. xx. xxx"),
        (masks.causal(q_offset=[2, -1]), "xxx. xxxx | .... x..."),
        (masks.causal(q_offset=[1]), "xx. | xx."),
        (masks.documents([5, 5, 0, 5]), "xx.x xx.x ..x. xx.x"),
        (masks.documents([[0, 0, 1], [0, 1, 1]]), "xx. xx. ..x | x.. .xx .xx"),
        (masks.documents([[0, 1]]), "x. .x | x. .x"),
        (masks.documents([0, 0, 1], q_offset=[1, 2]), "xx. | ..x"),
        (masks.documents([0, 0, 1], q_ids=[[1, 2], [0, 1]]), "..x ... | xx. ..x"),
        (masks.prefix_lm(2), "xx.. xx.. xxx. xxxx"),
        (masks.prefix_lm([0, 3], q_offset=1), "xx.. xxx. | xxx. xxx."),
        (masks.chunked(2), "xx... xx... ..xx. ..xx. ....x"),
        (masks.chunked(2, q_offset=-1), ".... xx.. xx.. ..xx"),
        (masks.sliding_window(1, 1), "xx.. xxx. .xxx ..xx"),
        (masks.sliding_window(0, sink_tokens=2), "x.... xx... xxx.. xx.x. xx..x"),
        (masks.sliding_window(1, sink_tokens=1, q_offset=[5, 4]), "x...xx | x..xx."),
        (masks.neighbourhood((1, 5), (1, 3)), "xxx.. xxx.. .xxx. ..xxx ..xxx"),
        (masks.neighbourhood((1, 4), 3, shift_at_edges=False), "xx.. xxx. .xxx ..xx"),
        (masks.neighbourhood((3, 3), 2, q_offset=5), ".xx.xx... ...xx.xx."),
        (masks.neighbourhood((3, 2), (2, 1), q_offset=3), ".x.x.. ..x.x."),
        (masks.causal() & masks.chunked(2), "x.. xx. ..x"),
        (~masks.causal() | diagonal, "xxx .xx ..x"),
        (diagonal | ~masks.causal(), "xxx .xx ..x"),
        (diagonal & masks.documents([0, 1], q_ids=[0, 0]), "x. .."),
        (~masks.Mask(diagonal), ".x x."),
        (~masks.Mask(lambda b, h, q_idx, kv_idx: True), ".. .."),
    ],
)
def test_what_each_mask_keeps(mask, expected):
    entries = [entry.split() for entry in expected.split("|")]
    assert picture(mask, len(entries[0]), len(entries[0][0]), len(entries)) == expected


KEYS = 150
IDS = np.sort(np.random.default_rng(0).integers(0, 4, (2, KEYS)))
AT_AN_OFFSET = {
    "causal": lambda **at: masks.causal(**at),
    "documents": lambda **at: masks.documents(IDS, **at),
    "prefix_lm": lambda **at: masks.prefix_lm(np.uint8([149, 20]), **at),
    "chunked": lambda **at: masks.chunked(37, **at) & masks.causal(**at),
    "sliding_window": lambda **at: masks.sliding_window(20, 3, sink_tokens=4, **at),
    "neighbourhood": lambda **at: masks.neighbourhood((10, 15), (3, 4), **at),
    "mixed": lambda **at: ~masks.chunked(50, **at) | masks.documents(IDS[0], **at),
}


@pytest.mark.parametrize("make", AT_AN_OFFSET.values(), ids=AT_AN_OFFSET)
def test_kernels_agree_with_the_dense_mask_in_prefill_and_decoding(make):
    q, k, v = random_qkv(KEYS, KEYS, batch=2, heads=2)
    exact, _ = exact_attention(q, k, v, mask=dense(make(), KEYS, KEYS, 2))
    assert_accurate(anyattn.attention(q, k, v, mask_mod=make()), exact)
    rows = np.array([KEYS - 1, 60])
    out = anyattn.attention(q[[0, 1], :, rows, None], k, v, mask_mod=make(q_offset=rows))
    assert_accurate(out, exact[[0, 1], :, rows, None])
    step = anyattn.attention(q[[0, 1], :, rows, None], k, v, mask_mod=make(), q_offset=rows)
    assert_accurate(step, exact[[0, 1], :, rows, None])
    assert_accurate(anyattn.attention(q[:, :, -40:], k, v, mask_mod=make()), exact[:, :, -40:])


def test_a_mask_without_tables_is_parsed_once_and_one_with_tables_is_still_checked(monkeypatch):
    window, ids = masks.sliding_window(3, sink_tokens=1), masks.documents([0] * 9)
    for mask in (window, ids):
        anyattn.attention(*random_qkv(4, 9), mask_mod=mask)
    with pytest.raises(anyattn.InputError, match="out of range"):
        anyattn.attention(*random_qkv(4, 10), mask_mod=ids)
    with pytest.raises(anyattn.InputError, match="same length"):
        anyattn.attention(*random_qkv(4, 9)[:2], random_qkv(4, 8)[2], mask_mod=window)
    monkeypatch.delattr("anyattn._call.inference.parsed")
    for keys in (5, 700):
        arrays = random_qkv(4, keys)
        exact, _ = exact_attention(*arrays, mask=dense(window, keys, keys)[:, :, -4:])
        assert_accurate(anyattn.attention(*arrays, mask_mod=window), exact)


def near(b, h, q_idx, kv_idx, *, q_pos):
    return abs(q_pos - kv_idx) <= 1


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (masks.Mask(near), "..xxx ...xx"),
        (~masks.Mask(masks.Mask(near)), "xx... xxx.."),
        (near & masks.causal(), "..xx. ...xx"),
        (masks.Mask(diagonal) | near, "x.xxx .x.xx"),
        (masks.causal(q_offset=0) | masks.chunked(2), "x.xx. xx..x"),
        (lambda b, h, i, j: masks.sliding_window(1)(b, h, i, j) | (j == 0), "x.xx. x..xx"),
        (masks.documents([0, 1, 1, 2, 2], q_ids=[1, 0]), ".xx.. x...."),
    ],
)
def test_positions_reach_every_part_of_a_mask(mask, expected):
    q, k, v = np.zeros((2, 1)), np.zeros((5, 1)), np.eye(5)
    out = anyattn.attention(q, k, v, mask_mod=mask, backend="reference")
    assert " ".join(map("".join, np.where(out > 0, "x", "."))) == expected


def test_blocks_are_skipped_at_the_calls_positions():
    q, k, v = random_qkv(64, 4096)
    call = {"mask_mod": masks.documents(np.arange(4096) // 4000), "tiles": anyattn.Tiles(64, 64)}
    assert anyattn.explain(q, k, v, **call).skipped == 62 / 64
    assert anyattn.explain(q, k, v, q_offset=0, **call).skipped == 1 / 64


def test_a_query_before_the_first_key_has_no_document():
    arrays, mask = random_qkv(9, 8), masks.documents(np.zeros(8, int))
    with pytest.raises(InputError, match="out of range"):
        anyattn.attention(*arrays, mask_mod=mask)
    out = anyattn.attention(*arrays, mask_mod=mask, causal=True)
    assert_accurate(out, exact_attention(*arrays, causal=True)[0])


@pytest.mark.parametrize(
    "mask",
    [
        masks.documents(np.arange(4096) // 500),
        masks.chunked(512),
        masks.sliding_window(256, sink_tokens=4),
        masks.neighbourhood((64, 64), 7),
        masks.prefix_lm(100) & ~masks.causal(q_offset=-500),
    ],
)
def test_hidden_blocks_are_skipped(mask):
    q, k, v = random_qkv(4096, 4096)
    assert anyattn.explain(q, k, v, mask_mod=mask, tiles=anyattn.Tiles(64, 64)).skipped > 0.8


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_arrays_are_read_at_each_call(kind):
    convert = np.array if kind == "numpy" else require("torch").tensor
    ids, offset = convert([0, 0, 1, 1]), convert(0)
    mask = masks.documents(ids, q_offset=offset)
    q, k, v = np.zeros((1, 4)), np.zeros((4, 4)), np.eye(4)
    assert anyattn.attention(q, k, v, mask_mod=mask).tolist() == [[0.5, 0.5, 0, 0]]
    ids[2] = 0
    offset += 3
    assert anyattn.attention(q, k, v, mask_mod=mask).tolist() == [[0, 0, 0, 1]]


def seen(mask, keys=4):
    q, k = np.zeros((1, 4)), np.zeros((keys, 4))
    out = anyattn.attention(q, k, np.eye(keys), mask_mod=mask)
    return "".join(np.where(out[0] > 0, "x", "."))


def test_a_tensor_is_followed_when_it_moves_or_changes_its_form():
    torch = require("torch")
    ids, length = torch.tensor([0, 1, 0, 1]), torch.tensor([1])
    mask = copy.deepcopy(masks.documents(ids) | masks.prefix_lm(length, q_offset=0))
    assert seen(mask) == "xx.x"
    ids.data = torch.tensor([0, 0, 1, 1])
    assert seen(mask) == "x.xx"
    ids.resize_(5000).copy_(torch.arange(5000))
    assert seen(mask, 6) == "x....x"
    length += 2
    assert seen(mask, 6) == "xxx..x"
    ids.data = torch.tensor([[0, 0, 0, 1, 2, 1]], dtype=torch.int8)
    assert seen(mask, 6) == "xxxx.x"
    ids.data = torch.zeros(6)
    with pytest.raises(InputError, match="ids must hold integers"):
        seen(mask, 6)


def test_a_users_part_of_a_mask_runs_at_each_call():
    class Limited(masks.Mask):
        def __call__(self, b, h, q_idx, kv_idx, q_pos=None):
            return kv_idx < limit

    def own(b, h, q_idx, kv_idx):
        return kv_idx < limit

    causal = masks.causal()
    cases = [masks.Mask(own), causal & own, ~~(own & causal), Limited(causal) & causal]
    for limit in (1, 3):
        assert {seen(mask) for mask in cases} == {"x" * limit + "." * (4 - limit)}


def test_a_mask_of_plain_numbers_is_made_once_and_still_checked():
    assert masks.chunked(1) & masks.causal() is masks.chunked(1) & masks.causal()
    masks.neighbourhood((1, 1), 1)
    for make in (lambda: masks.chunked(True), lambda: masks.neighbourhood((True, 1), 1)):
        with pytest.raises(InputError, match="whole number"):
            make()


def test_too_few_ids_are_refused():
    with pytest.raises(InputError):
        anyattn.attention(*random_qkv(9, 9), mask_mod=masks.documents(np.zeros(8, int)))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: masks.causal() and masks.chunked(2), "combine with &"),
        (lambda: masks.causal() & np.ones((2, 2), bool), "must be a function"),
        (lambda: np.ones((2, 2), bool) | masks.causal(), "must be a function"),
        (lambda: masks.causal(q_offset=1.0), "q_offset must hold integers"),
        (lambda: masks.causal(q_offset=[[1, 2]]), "one for each batch entry"),
        (lambda: masks.causal(q_offset=[0, 2**40]), "q_offset must be a whole number"),
        (lambda: masks.documents(np.zeros(4)), "ids must hold integers"),
        (lambda: masks.documents([[0], [0, 1]]), "ids must hold integers"),
        (lambda: masks.documents(3), r"\(S,\) or \(B, S\)"),
        (lambda: masks.documents([0], q_ids=[[[0]]]), "q_ids must have shape"),
        (lambda: masks.documents([0], q_offset=-1), "from 0"),
        (lambda: masks.documents([0], q_ids=[0], q_offset=1), "must be left out"),
        (lambda: masks.prefix_lm([3, -1]), "length must be"),
        (lambda: masks.chunked(0), "size must be"),
        (lambda: masks.sliding_window(-1), "left must be"),
        (lambda: masks.sliding_window(1, sink_tokens=True), "sink_tokens must be"),
        (lambda: masks.neighbourhood(8, 3), r"grid must be \(height, width\)"),
        (lambda: masks.neighbourhood((8, 4), 5), "the width of size .* from 1 to 4"),
    ],
)
def test_bad_arguments(make, cause):
    with pytest.raises(InputError, match=cause):
        make()


@pytest.mark.parametrize("size", [1, 2])
def test_a_mask_over_an_array_on_a_gpu_follows_its_changes(size, monkeypatch):
    """Such an array is read through a copy on the host, which a kept trace must not hold."""
    offsets = np.zeros(size, np.int16)
    monkeypatch.setattr(host_arrays, "on_host", lambda name, array: array.copy())

    def borrow(name, array):
        found = parsing.borrow(name, array)
        on_gpu = found._replace(form=found.form._replace(device="cuda:0"))
        return on_gpu if array is offsets else found

    mask = anyattn.masks.causal(q_offset=offsets)
    for offset in (0, 3):
        offsets[:] = offset
        kept = evaluate(mask._kept.of(mask, borrow), {"b": 0, "h": 0, "q": 0, "kv": range(5)}, True)
        assert kept.sum() == offset + 1
