import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.published import assert_matches, exact, reference
from tuneyard.trainer.compression.basis_sharing.factorisation import factorise, rank_for, refit


def test_ranks_are_the_authors():
    for row in reference("ranks")["rows"]:
        assert rank_for(row["d_in"], row["d_out"], row["group_size"], row["ratio_percent"] / 100) == row["rank"], row


def test_a_rank_that_floats_would_put_one_too_low():
    assert rank_for(768, 768, 5, 0.3) == 448


@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(1, 8), st.integers(1, 999))
def test_the_rank_is_the_largest_that_removes_enough(inputs, outputs, layers, thousandths):
    rank = rank_for(inputs, outputs, layers, thousandths / 1000)
    per_rank, allowed = 1000 * (inputs + layers * outputs), (1000 - thousandths) * inputs * outputs * layers
    assert rank * per_rank <= allowed < (rank + 1) * per_rank


@pytest.mark.parametrize("case", reference("factorisation")["cases"], ids=lambda case: case["name"])
def test_reconstruction_is_the_authors(case):
    count = len(case["weights"])
    weights = torch.cat(list(exact(case["weights"])), 1)
    basis, coefficients = factorise(weights, exact(case["grams"]).sum(0), case["rank"])
    assert_matches(torch.stack((basis @ coefficients).chunk(count, 1)), case["reconstructed_weights"], 1e-7)
    assert_matches(basis.norm(dim=0), case["basis_column_norms"], 1e-7)
    if "update_grams" in case:
        refitted = refit(weights, exact(case["update_grams"]).sum(0), basis, coefficients)
        assert_matches(
            torch.stack((basis @ refitted).chunk(count, 1)), case["reconstructed_weights_after_update"], 1e-7
        )


@pytest.mark.parametrize("scale", [1, 1e7])
def test_fewer_tokens_than_the_rank_are_reproduced_and_leave_the_rest_alone(scale):
    random = torch.Generator().manual_seed(0)
    weights, inputs, others = (torch.randn(count, 12, generator=random, dtype=torch.float64) for count in (12, 3, 2))
    basis, coefficients = factorise(weights, (scale * inputs).T @ (scale * inputs), 5)
    torch.testing.assert_close(inputs @ basis @ coefficients, inputs @ weights, atol=1e-4, rtol=0)
    refitted = refit(weights, (others.float().T @ others.float()).double(), basis, coefficients)
    torch.testing.assert_close(others @ basis @ refitted, others @ weights, atol=1e-4, rtol=0)
    assert torch.linalg.matrix_rank(refitted - coefficients, atol=1e-4) == 2
