"""Pooling the pulls of machines that differ, without blaming an arm for the machine that it ran on.

    a cell's mean = the arm's mean + the machine's offset + noise,   offset ~ N(0, τ²)

Only arms that ran on several machines tell offsets from arms, so algorithms give the leader to every agent.
"""

from dataclasses import dataclass

import numpy as np

from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.packing import pack_rows, unpack_rows

# Machines count as alike until Cochran's Q is this many standard deviations above its mean.
DEVIATIONS = 2.5
# The variance within cells starts from that within arms, with the weight of this many pulls.
BORROWED_PULLS = 4
FADED_PULLS = 0.1


@dataclass(frozen=True, slots=True)
class AdjustedEvidence:
    """`evidence` is as if every pull had been made on the average machine, and worth less where offsets are unsure."""

    evidence: Evidence
    # By rank, in the rewards' units: each machine's offset and its standard error. Empty if machines seem alike.
    offsets: dict[int, float]
    errors: dict[int, float]


class EvidenceByAgent:
    """A cell for each arm that each agent has pulled, in order of rank and then of arm."""

    def __init__(self, arms: int, packed: bytes = b"") -> None:
        keys, *rows = unpack_rows(packed, 4).copy()
        self._size, self.evidence = arms, Evidence(*rows)
        self._index(keys.astype(np.int64))

    def _index(self, keys: Array) -> None:
        self._keys, (self.ranks, self.arms) = keys, np.divmod(keys, self._size)
        self._distinct_ranks, self._machines = np.unique(self.ranks, return_inverse=True)

    def packed(self) -> bytes:
        return pack_rows([self._keys.astype(float), *self.evidence.rows])

    def add(self, ranks: Array, arms: Array, evidence: Evidence) -> None:
        """No pair of a rank and an arm may come twice."""
        keys = ranks * self._size + arms
        if not evidence.pulls.all():
            keys, evidence = keys[evidence.pulls > 0], evidence[evidence.pulls > 0]
        new = self._keys.searchsorted(keys) == self._keys.searchsorted(keys, side="right")
        if new.any():
            merged = np.concatenate([self._keys, keys[new]])
            order = merged.argsort(kind="stable")
            self.evidence = self.evidence.padded(len(merged))[order]
            self._index(merged[order])
        cells = self._keys.searchsorted(keys)
        self.evidence[cells] = self.evidence[cells] + evidence

    def fade(self, factor: float) -> None:
        """Let all that it holds count for that much less. A cell that has next to nothing left goes."""
        self.evidence = Evidence(*(factor * row for row in self.evidence.rows))
        self._keep(self.evidence.pulls > FADED_PULLS)

    def forget(self, ranks: list[int]) -> None:
        self._keep(~np.isin(self.ranks, ranks))

    def _keep(self, cells: Array) -> None:
        if not cells.all():
            self.evidence = self.evidence[cells]
            self._index(self._keys[cells])

    def pulls_by_rank(self) -> Array:
        return np.bincount(self._machines, self.evidence.pulls)

    def compared(self, totals: Evidence) -> AdjustedEvidence:
        """`totals` is the cells' sum by arm.

        With n a cell's pulls and N its arm's, a machine's residual u = Σ n·(the cell's mean − the arm's) has variance
        σ²·d if machines are alike, d being Σ n·(1 − n/N). Their Q gives τ² (DerSimonian and Laird, 1986).
        """
        cells, arms, ranks, machines = self.evidence, self.arms, self._distinct_ranks, self._machines
        fractions = cells.pulls / totals.pulls[arms]
        shared = cells.pulls * (1 - fractions)
        overlap = np.bincount(machines, shared)
        freedom = np.count_nonzero(overlap) - 1
        if freedom < 1:
            return AdjustedEvidence(totals, {}, {})
        noise = self._noise(totals, shared)
        residuals = np.bincount(machines, cells.total - fractions * totals.total[arms])
        q = (residuals**2 / np.maximum(overlap, 1e-9)).sum() / noise * freedom / (freedom + 1)
        excess = q - freedom - DEVIATIONS * (2 * freedom) ** 0.5
        if excess <= 0:
            return AdjustedEvidence(totals, {}, {})

        ridge = overlap.sum() / excess  # σ²/τ²
        offsets = _solved(machines, arms, cells.pulls, fractions, overlap, ridge, residuals)
        variances = 1 / (overlap + ridge)  # In units of σ².
        shifted = Evidence(cells.pulls, cells.total - cells.pulls * offsets[machines], cells.m2).grouped(
            arms, len(totals)
        )
        # An arm that is spread evenly gains no error, since the mean offset moves all arms alike.
        added = np.bincount(arms, fractions * (fractions - 1 / len(ranks)) * variances[machines], len(totals))
        kept = 1 / (1 + totals.pulls * np.maximum(added, 0))
        by_rank = (
            dict(zip(ranks.tolist(), row.tolist(), strict=True)) for row in (offsets, (noise * variances) ** 0.5)
        )
        return AdjustedEvidence(Evidence(*(row * kept for row in shifted.rows)), *by_rank)

    def _noise(self, totals: Evidence, weights: Array) -> float:
        """σ², of the arms that the offsets are learned from."""
        weights = np.bincount(self.arms, weights, len(totals))
        repeats, m2 = (
            np.bincount(self.arms, row, len(totals))
            for row in (np.maximum(self.evidence.pulls - 1, 0), self.evidence.m2)
        )
        variances = (m2 + BORROWED_PULLS * totals.m2 / np.maximum(totals.pulls - 1, 1)) / (repeats + BORROWED_PULLS)
        rounding = (1e-13 * np.abs(totals.means).max()) ** 2
        return float(max(weights @ variances / weights.sum(), rounding, 1e-200))


def _solved(
    machines: Array, arms: Array, pulls: Array, fractions: Array, overlap: Array, ridge: float, residuals: Array
) -> Array:
    """The offsets in Henderson's mixed-model equations (1950), with the arms solved out, by conjugate gradients."""
    from scipy.sparse.linalg import LinearOperator, cg  # Slow to import, and only needed where machines differ.

    def times(offsets: Array) -> Array:
        by_cell = offsets[machines]
        centred = by_cell - np.bincount(arms, fractions * by_cell)[arms]
        return np.asarray(np.bincount(machines, pulls * centred) + ridge * offsets)

    shape, scale = (len(overlap), len(overlap)), np.abs(residuals).max()
    jacobi = LinearOperator(shape, lambda vector: vector / (overlap + ridge), dtype=float)
    offsets, _ = cg(LinearOperator(shape, times, dtype=float), residuals / scale, M=jacobi, maxiter=50)
    return np.asarray(scale * (offsets - offsets.mean()))
