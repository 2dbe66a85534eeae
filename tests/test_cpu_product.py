"""The CPU's own matrix product, against PyTorch's in double precision."""

import itertools

import pytest
import torch

from tools.programs import PRODUCT_OP


@pytest.fixture(scope="module")
def ops():
    torch.ops.load_library(PRODUCT_OP)
    if not torch.ops.gesso.suits_cpu_product(torch.ones(16, 16), torch.ones(16, 16)):
        pytest.skip("this processor has no AVX2")
    usual = torch.get_num_threads()
    yield torch.ops.gesso
    torch.set_num_threads(usual)


def with_gaps(rows, columns):
    """A matrix whose rows lie apart and are not aligned, with NaN between them."""
    matrix = torch.full((rows, columns + 3), torch.nan)[:, 1 : 1 + columns]
    return matrix.copy_(torch.randn(rows, columns))


@pytest.mark.parametrize("transposed", [False, True])
def test_it_is_right_on_both_sides_of_a_tile_and_a_block(ops, transposed):
    torch.manual_seed(0)
    sizes = itertools.product([16, 18, 101, 768, 769, 1541], [16, 80], [4, 764, 768, 772, 1540])
    for turn, (tokens, columns, depth) in enumerate(sizes):
        torch.set_num_threads(1 + turn % 4)
        x, bias = with_gaps(tokens, depth), torch.randn(columns, 2)[:, 0] if turn % 3 else None
        weight = with_gaps(depth, columns).T if transposed else with_gaps(columns, depth)
        assert ops.suits_cpu_product(x, weight)
        exact = torch.nn.functional.linear(x.double(), weight.double(), None if bias is None else bias.double())
        assert (ops.cpu_product(x, weight, bias) - exact).abs().max() < 1e-5 * depth**0.5


def test_a_tokens_bits_depend_on_neither_the_threads_nor_the_other_tokens(ops):
    torch.manual_seed(0)
    x, weight = torch.randn(800, 1000), torch.randn(48, 1000)
    torch.set_num_threads(1)
    whole = ops.cpu_product(x, weight, None)
    torch.set_num_threads(3)
    assert torch.equal(ops.cpu_product(x[401:420], weight, None), whole[401:420])


def test_it_leaves_other_matrices_to_the_libraries(ops):
    square = torch.ones(32, 32)
    for x, weight in [
        (square, square[:24]),
        (square[:, :6], square[:, :6]),
        (square.T, square),
        (square[:, :16], square[::2, ::2]),
        (square.bfloat16(), square.bfloat16()),
    ]:
        assert not ops.suits_cpu_product(x, weight)
