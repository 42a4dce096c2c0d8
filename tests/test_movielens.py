"""The MovieLens example, on a small folder in each of the two layouts."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "movielens.py"
STARS = {"Comedy": 2.5, "Drama": 4.3, "Action": 3.0, "Thriller": 3.2, "Sci-Fi": 2.0}


def example(*arguments):
    return subprocess.run([sys.executable, EXAMPLE, *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize("layout", ["dat", "csv"])
def test_sharing_learns_the_favourite_genre(layout):
    rng, genres = np.random.default_rng(0), list(STARS) * 10
    movies = [(movie, f'"Café, The ({movie})"', f"{genre}|War") for movie, genre in enumerate(genres)]
    ratings = [
        (user, movie, int(np.clip(round(rng.normal(STARS[genre], 0.8)), 1, 5)), 0)
        for user in range(30)
        for movie, genre in enumerate(genres)
    ]
    header, separator, encoding = ("", "::", "latin-1") if layout == "dat" else ("a header\n", ",", "utf-8")
    for name, rows in ("movies", movies), ("ratings", [*ratings, (99, 0, 5, 0)]):
        lines = "".join(separator.join(map(str, row)) + "\n" for row in rows)
        Path(f"{name}.{layout}").write_text(header + lines, encoding)

    printed = example(".", "--steps", 30).stdout
    figures = {line[:12].strip(): line[12:].split() for line in printed.splitlines()}
    assert "over 30 users" in printed
    assert float(figures["AdaTS"][0]) < 0.5 * float(figures["no sharing"][0])
    assert float(figures["Meta-TS"][1]) > 0
    assert float(figures["Drama"][0]) == pytest.approx(STARS["Drama"], abs=0.2)


def test_another_folder_is_refused_in_one_line():
    done = example(".")
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1
    assert "not an unpacked MovieLens folder" in done.stderr
