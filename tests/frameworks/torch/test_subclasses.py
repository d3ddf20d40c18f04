"""An array subclass is read for what it means, or refused. Never for what its memory holds."""

import numpy as np
import pytest
from optional import require
from support import assert_accurate, exact_attention, normal, random_qkv

import anyattn

torch = require("torch")
causal_lower_right = require("torch.nn.attention.bias").causal_lower_right

pytestmark = pytest.mark.filterwarnings("ignore:.*MaskedTensor")

REFUSED = (anyattn.InputError, anyattn.UnsupportedError)
ARRAYS = dict(zip("qkv", random_qkv(8, 8, heads=2), strict=True)) | {"bias": normal((2, 8, 8))}


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs)


class Lazy(torch.Tensor):
    """Its own memory holds NaN. Each operator sees `values` instead."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        tensor = cls._make_subclass(cls, torch.full_like(values, torch.nan))
        tensor.values_ = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return operator(*(getattr(x, "values_", x) for x in args), **kwargs or {})


class Substituted(torch.Tensor):
    """The same, one level above the dispatcher."""

    __new__ = staticmethod(Lazy.__new__)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return function(*(getattr(x, "values_", x) for x in args), **kwargs or {})


def masked(x):
    return torch.masked.masked_tensor(x, x > 0)


def tensors(trains=False):
    given = {name: torch.tensor(x) for name, x in ARRAYS.items()}
    given["v"].requires_grad_(trains)
    return given


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "wrap", [torch.nn.Parameter, lambda x: x.as_subclass(Tagged), Lazy, Substituted]
)
def test_a_subclass_with_values_is_read_for_them(wrap, trains):
    given = tensors(trains)
    with torch.set_grad_enabled(trains):
        out = anyattn.attention(**given | {name: wrap(given[name]) for name in ("k", "bias")})
    assert_accurate(out.detach().numpy(), exact_attention(**ARRAYS)[0])
    assert out.requires_grad == trains


@pytest.mark.parametrize("wrap", [Lazy, Substituted])
def test_a_subclass_with_its_values_elsewhere_is_not_written(wrap):
    with pytest.raises(anyattn.UnsupportedError, match=f"^out is a {wrap.__name__}"):
        anyattn.attention(**tensors(), out=wrap(torch.zeros(ARRAYS["q"].shape)))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("place", ["mask", "bias", "table", "indexed"])
@pytest.mark.parametrize("kind", ["CausalBias", "MaskedTensor"])
def test_a_subclass_with_no_values_is_refused(kind, place, trains):
    x = causal_lower_right(8, 8) if kind == "CausalBias" else masked(torch.randn(2, 8, 8))
    table = anyattn.table(x) if place == "table" else x
    option = {place: x}
    if place in ("table", "indexed"):
        option = {"score_mod": lambda score, b, h, i, j: score + table[h, i, j]}
    with pytest.raises(REFUSED, match=kind):
        anyattn.attention(**tensors(trains) | option)


def test_nor_does_one_pass_in_a_graph_or_a_helper():
    q, k, v, _ = tensors(trains=True).values()
    bias = causal_lower_right(8, 8)
    compiled = torch.compile(lambda x: anyattn.attention(q, k, v, mask=x), backend="aot_eager")
    for call in (
        lambda: compiled(bias),
        lambda: anyattn.quantise(bias, "int8"),
        lambda: anyattn.merge([v[0], bias], [v[0, ..., 0]] * 2),
        lambda: anyattn.integrations.torch.scaled_dot_product_attention(q, k, v, bias.clone()),
    ):
        with pytest.raises(anyattn.InputError, match="is a CausalBias"):
            call()


@pytest.mark.parametrize(
    "option",
    [
        {"kv_lengths": np.ma.array([3], mask=True)},
        {"q_offset": [np.ma.array(3, mask=True)]},
        {"window": (np.ma.array(3, mask=True), 0)},
        {"scale": np.ma.array(1.0, mask=True)},
        {"sinks": [1.0, np.ma.masked]},
        {"mask_mod": lambda b, h, i, j: anyattn.table(np.ma.arange(8))[j] > 2},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_masked_array_is_refused_in_any_argument(option):
    with pytest.raises(anyattn.InputError, match=next(iter(option))):
        anyattn.attention(**ARRAYS | option)


def test_a_table_of_masked_rows_is_refused():
    with pytest.raises(anyattn.InputError, match="masked arrays"):
        anyattn.table([np.ma.array([1, 2], mask=[False, True])])


def test_a_meta_tensor_beside_real_ones_is_refused():
    given = tensors(trains=True)
    with pytest.raises(anyattn.InputError, match=r"^bias is on device meta"):
        anyattn.attention(**given | {"bias": given["bias"].to("meta")})


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", ["q", "v"])
def test_the_result_keeps_a_subclass_as_pytorchs_operators_do(name, trains):
    given = tensors(trains)
    out = anyattn.attention(**given | {name: given[name].as_subclass(Tagged)})
    assert (type(out), out.requires_grad) == (Tagged, trains)
    assert_accurate(out.detach().numpy(), exact_attention(**ARRAYS)[0])
