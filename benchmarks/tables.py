"""Reading a million rows, beside pandas.read_csv on the same file."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import seconds, table
from brigand.common.spec.tables.arms import read_arms

ROWS = 10**6


def frames():
    rng, rows = np.random.default_rng(), np.arange(ROWS)
    visits = {"variant": rng.choice(["old", "new"], ROWS), "converted": rng.binomial(1, 0.1, ROWS)}
    yield "A row for each visitor", {"visitor": rows, **visits}
    yield "The same, with times", {"visitor": rows, "time": np.datetime64("2025-01-01T00:00:00") + rows, **visits}
    results = {"arm": np.char.add("arm-", (rows // 10_000).astype(str)), "case": rows % 10_000}
    yield "100 arms on 10,000 cases", results | {"reward": rng.binomial(1, 0.7, ROWS)}
    yield "The same, with rewards of 17 digits", results | {"reward": rng.random(ROWS)}
    counts = {"successes": rng.integers(100, size=ROWS), "trials": rng.integers(100, 5000, size=ROWS)}
    yield "125,000 tasks of 8 arms", {"task": rows // 8, "arm": rows % 8, **counts}


def figures():
    logging.getLogger("brigand.tables").disabled = True
    results = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for name, columns in frames():
            pd.DataFrame(columns).to_csv(path, index=False)
            ours = min(seconds(lambda: read_arms(path)) for _ in range(3))
            theirs = min(seconds(lambda: pd.read_csv(path)) for _ in range(3))
            results.append((name, ours, theirs, ours / theirs))
    table("A million rows, in seconds", ["Table", "brigand", "pandas.read_csv", "Ratio"], results)
