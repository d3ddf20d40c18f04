"""Ring attention and sharded decoding on a GPU."""

from unittest import mock

from optional import require

require("torch")


def test_one_rank_agrees_with_the_plain_call_and_multiplies_in_16_bits(gpu):
    from gpu_check import one_rank

    from anyattn._backends.triton import execution

    with mock.patch.object(execution, "start", wraps=execution.start) as start:
        one_rank.main("gloo")
    specs = [call.args[0].arguments[-1] for call in start.call_args_list]
    assert {spec.value_operands for spec in specs} == {"float16"}
