"""Meta-TS on MovieLens: each user is a task, five genres are the arms, and a reward is one of that user's ratings.

Download ml-1m or ml-latest-small from https://grouplens.org/datasets/movielens/, unpack it, and run

    python examples/movielens.py FOLDER
"""

import argparse
import csv
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import brigand

GENRES = ["Comedy", "Drama", "Action", "Thriller", "Sci-Fi"]
# Gaussian rewards are stars above this, since the meta-prior is centred on 0. A binary reward is 1 above it.
NEUTRAL_STARS = 3

# For each genre, the rewards that one user has given.
User = list[np.ndarray]


def rows(folder: Path, table: str) -> Iterator[list[str]]:
    """The older releases have TABLE.dat, and the newer TABLE.csv. Only titles are ever not ASCII."""
    if (path := folder / f"{table}.dat").exists():
        yield from (line.split("::") for line in path.read_text("latin-1").split("\n") if line)
        return
    with (folder / f"{table}.csv").open(encoding="latin-1", newline="") as file:
        next(file, None)
        yield from filter(None, csv.reader(file))


def read_users(folder: Path, fewest: int) -> list[User]:
    """Those who rated at least `fewest` films of every genre."""
    genres = {movie: listed.strip().split("|") for movie, _, listed in rows(folder, "movies")}
    stars: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for user, movie, rating, _ in rows(folder, "ratings"):
        for genre in genres.get(movie, ()):
            stars[user][genre].append(float(rating) - NEUTRAL_STARS)
    users = ([np.array(rated[genre]) for genre in GENRES] for rated in stars.values())
    return [user for user in users if min(map(len, user)) >= fewest]


def regret(
    learner: brigand.GaussianMetaTS | brigand.BernoulliMetaTS, users: list[User], steps: int, *, shares: bool
) -> float:
    """Users come one after another. A learner that is never told that a task has finished shares nothing."""
    rng, total = np.random.default_rng(0), 0.0
    for i, user in enumerate(users):
        means = [rewards.mean() for rewards in user]
        for t in range(steps):
            arm = learner.take_action(i, t)
            learner.receive_reward(i, t, arm, rng.choice(user[arm]), episode_finished=shares and t == steps - 1)
            total += max(means) - means[arm]
    return total


def compare(users: list[User], steps: int, seed: int) -> None:
    size = {"N": len(users), "K": len(GENRES), "order": "episodic", "seed": seed}
    candidates = [np.full(len(GENRES), mean) for mean in np.linspace(0.1, 0.9, 9)]
    liked = [[(rewards > 0).astype(float) for rewards in user] for user in users]
    print(
        f"Total regret over {len(users)} users, {steps} recommendations each\n\n{'':12}{'Gaussian':>10}{'binary':>10}"
    )
    for name, method, shares in (
        ("no sharing", "ada-ts", False),
        ("Meta-TS", "meta-ts", True),
        ("AdaTS", "ada-ts", True),
    ):
        gaussian = brigand.GaussianMetaTS(sigma=1, sigma_0=0.5, sigma_q=1, method=method, **size)
        binary = brigand.BernoulliMetaTS(phi_beta=1 / 4, candi_means=candidates, Q=None, method=method, **size)
        regrets = regret(gaussian, users, steps, shares=shares), regret(binary, liked, steps, shares=shares)
        print(f"{name:12}{regrets[0]:10.1f}{regrets[1]:10.1f}")
    print("\nStars that a new user is expected to give")
    for genre, excess in zip(GENRES, gaussian.meta_post.mean, strict=True):
        print(f"{genre:12}{NEUTRAL_STARS + excess:10.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds ratings and movies, as .dat or .csv")
    parser.add_argument("--users", type=int, default=100, help="at most this many (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=100, help="recommendations to each (default: %(default)s)")
    parser.add_argument("--fewest", type=int, default=10, help="ratings needed in each genre (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=42)
    options = parser.parse_args()
    if min(options.users, options.steps, options.fewest) < 1 or options.seed < 0:
        raise SystemExit("--users, --steps and --fewest must be 1 or more, and --seed 0 or more")
    try:
        users = read_users(options.folder, options.fewest)[: options.users]
    except (OSError, ValueError) as error:
        raise SystemExit(
            f"{options.folder} is not an unpacked MovieLens folder with ratings and movies, as ml-1m is: {error}"
        ) from None
    if not users:
        raise SystemExit(f"nobody rated {options.fewest} films of each of {', '.join(GENRES)}; lower --fewest")
    compare(users, options.steps, options.seed)


if __name__ == "__main__":
    main()
