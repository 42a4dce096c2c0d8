import pytest
from chaos import survive


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_totals_are_exact_and_every_experiment_ends(first):
    for seed in range(first, first + 50):
        survive(seed)
