"""The result of an experiment, as the commands print it."""

from typing import Any

ONLY_SUCCESSES = (
    "Only successes are being reported, so every arm looks perfect and no winner can be named. "
    "Report every outcome, 0 too, or use a reward_window so that silence counts as 0."
)


class Result(dict[str, Any]):
    """What `--json` prints: a dict, whose keys can also be read as attributes. docs/reference.md lists them."""

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(key) from None
