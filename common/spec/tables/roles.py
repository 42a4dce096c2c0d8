"""Which column is which. A usual word is understood where only one column has it; any doubt is the user's to settle."""

import re
import shlex
from collections.abc import Callable, Mapping

from brigand.common.errors import InputError
from brigand.common.spec.tables.sheet import Sheet
from brigand.common.spec.tables.text import normalize_name

_VISITORS = {"visitor", "visitorid", "user", "userid", "sessionid", "customerid"}
# For each role, the words that stand for it, in order of preference. The role's own name comes before all of them.
_USUAL = {
    "task": ["experiment, experiment name, test name", "experiment id, test id"],
    "arm": [
        "variant, variant name, variation, variation name, treatment, group, test group, experiment group, ab group, "
        "version, name, arm name, ad, ad name, creative, creative name, prompt name",
        "variant id, variation id, arm id, ad id, prompt id, model, headline, subject line",
        "campaign, campaign name, ad set name",
    ],
    "trials": [
        "visitors, unique visitors, users, total users, sessions, visits, impressions, impr, views, page views, "
        "exposures, participants, recipients, sends, sample size"
    ],
    "successes": ["conversions, converted, clicks, link clicks, purchases, orders, signups, leads, opens, wins"],
    "mean": ["conversion rate, click through rate, ctr, success rate, average"],
    "sd": ["std, stdev, std dev, standard deviation"],
    "reward": ["converted, conversion, clicked, click, purchased, success, outcome, correct, score, revenue"],
    "case": ["case id, example, example id, question id, item, item id"],
    "per": ["date, day, week, month, hour, time, timestamp, reporting starts", ", ".join(_VISITORS)],
}
_NOT_OF_A_WORD = re.compile(r"[^\w%]|_")
_NUMBER = re.compile(r"[-+]?[\d.,\s]+%?")
_DATE = re.compile(r"\d{1,4}[-./]\d{1,2}[-./]\d{1,4}\b.*")
_MOST_LISTED = 30


def word_of(title: str) -> str:
    return _NOT_OF_A_WORD.sub("", normalize_name(title).casefold())


_WORDS = {role: [set(map(word_of, words.split(","))) for words in tiers] for role, tiers in _USUAL.items()}
# `per` is too common a word to be taken for a column's role unasked.
_OWN_WORDS = set(_USUAL) - {"per"}
_ALL_WORDS = _OWN_WORDS.union(*(words for tiers in _WORDS.values() for words in tiers))
TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def header_score(given: Mapping[str, str]) -> Callable[[list[str]], int]:
    """A row that names the arms' column is a header. So is one with two usual words, since one may be a cell's."""
    known, arm = _ALL_WORDS | set(map(word_of, given.values())) - {""}, word_of(given.get("arm") or "arm")

    def score(cells: list[str]) -> int:
        words = {word_of(cell) for cell in cells if len(cell) < 200}
        found = len(words & known)
        return 1000 + found if arm in words else found if found > 1 else 0

    return score


class Roles(dict[str, int]):
    """The position of each role's column. `numbers` is whether other words than our own may stand for numbers."""

    def __init__(self, sheet: Sheet, given: Mapping[str, str], *, numbers: bool) -> None:
        self._sheet, self.given, self._numbers = sheet, dict(given), numbers
        self._words = [word_of(title) for title in sheet.titles]
        # Roles that hold a mere guess, each with the reason. A table is read on with them, to find all that is wrong.
        self.doubts: dict[str, str] = {}
        for role, title in given.items():
            self._take_given(role, title)
        for role in _USUAL:
            if role in _OWN_WORDS and role not in given:
                self._take_only(role, [at for at in self.unread() if sheet.titles[at].lower() == role])
        self._named = set(self)
        self._infer("arm")
        if "arm" not in self:
            if any(map(_NUMBER.fullmatch, sheet.titles)) or not self.unread():
                raise sheet.header_error("no header names the arms; start with one such as arm,mean")
            reason = "no column is named arm (if this is no header, add one above it)"
            names = self._free(self._holds_names)
            if not self._free(self._holds_numbers):  # With nothing to sum, no name can repeat.
                names.sort(key=lambda at: -len(set(sheet.sample(at))))
            self._guess("arm", reason, names or self.unread())
        self._infer("task")
        self._find_numbers()
        self._check_partners()

    def is_inferred(self, role: str) -> bool:
        return role in self and role not in self._named

    def find_outcomes(self) -> None:
        """For a table that repeats its arms: what a row stands for, and its reward."""
        if not self.keys() & {"trials", "mean"} and self._numbers:
            self._infer("reward")
        if "reward" in self:
            self._infer("case")
        dates = self._free(lambda at: all(map(_DATE.fullmatch, self._sheet.sample(at))))
        if "per" not in self.given and (found := self._candidates("per") or dates):
            self["per"] = found[0]

    def usual(self, role: str) -> int | None:
        return next(iter(self._candidates(role)), None)

    def drop(self, *roles: str) -> None:
        """These turned out not to be read, which is a fault if the user asked for them."""
        for role in roles:
            if self.given.get(role):
                raise self._sheet.header_error(f"nothing reads it as {role} beside the other columns", self[role])
            self.pop(role, None)
            self.doubts.pop(role, None)

    def unread(self) -> list[int]:
        return self._free(lambda _: True)

    def likeliest_reward(self) -> int | None:
        found = self._free(self._holds_outcomes) or self._free(self._holds_numbers)
        return self.get("mean", found[-1] if found else None)

    def option(self, **more: int | None) -> str:
        """The option that holds what the user gave, the guesses, and `more`."""
        chosen = {role: self.get(role) for role in self.doubts} | more
        pairs = self.given | {role: "" if at is None else self._title(at) for role, at in chosen.items()}
        return "--columns " + shlex.quote(",".join(f"{role}={title}" for role, title in pairs.items()))

    def doubt(self, **more: int | None) -> InputError:
        return self._sheet.header_error(
            f"{', and '.join(dict.fromkeys(self.doubts.values()))}. {self._listing()}; "
            f"say which is which, as in {self.option(**more)}"
        )

    def reading(self) -> list[str]:
        """Nothing if every column that is read has our own word."""
        titles = self._sheet.titles
        roles = sorted((at, role) for role, at in self.items() if role not in ("per", self._words[at]))
        read = [f"{titles[at]!r} as {role}" for at, role in roles]
        notes = [f"read {', '.join(read)}"] if read else []
        if notes and self._numbers and not self.keys() & {"mean", "successes", "reward"}:
            for at in self._free(self._holds_numbers)[:1]:
                notes.append(f"no column is read as a reward (if one is, name it, as in {self.option(mean=at)})")
        return notes

    def _take_given(self, role: str, title: str) -> None:
        if role not in _USUAL:
            raise InputError(f"columns has no role {role!r:.40}; the roles are {', '.join(_USUAL)}")
        if not title:
            return
        positions = range(len(self._words))
        found = [at for at in positions if title in (self._sheet.titles[at], f"#{at + 1}")]
        found = found or [at for at in positions if self._words[at] == word_of(title) != ""]
        if not found:
            raise self._sheet.header_error(f"there is no column {title!r:.80} for {role}. {self._listing()}")
        if found[0] in self.values():
            raise self._sheet.header_error("it is given two roles; choose one", found[0])
        self._take_only(role, found)

    def _take_only(self, role: str, found: list[int]) -> None:
        if len(found) > 1:
            raise self._sheet.header_error("the header names it twice; rename or delete one", found[1])
        if found:
            self[role] = found[0]

    def _candidates(self, role: str) -> list[int]:
        if role in self or role in self.given:
            return []
        unread = self.unread()
        return next(filter(None, ([at for at in unread if self._words[at] in words] for words in _WORDS[role])), [])

    def _infer(self, role: str) -> None:
        found = self._candidates(role)
        if len(found) > 1:
            self._guess(role, f"{' or '.join(repr(self._sheet.titles[at]) for at in found)} could be {role}", found)
        elif found:
            self[role] = found[0]

    def _guess(self, role: str, reason: str, likeliest: list[int]) -> None:
        self[role], self.doubts[role] = likeliest[0], reason

    def _find_numbers(self) -> None:
        if not self._numbers or self.keys() & {"mean", "reward"}:
            return
        trials, successes = (role in self or bool(self._candidates(role)) for role in ("trials", "successes"))
        if self._lists_visitors(trials=trials, successes=successes):
            return
        if not (trials and successes) and self._candidates("mean"):
            self._infer("mean")
            self._infer("sd")
        # In a table that is written for us, half of a pair is one more column for the reward function.
        elif (trials and successes) or self._words[self["arm"]] != "arm":
            self._infer("trials")
            self._infer("successes")
            self._guess_counts()

    def _lists_visitors(self, *, trials: bool, successes: bool) -> bool:
        """Whether a row is one outcome. Then a column such as `sessions` describes the visitor, and is not trials."""
        by_visitor, outcome = not _VISITORS.isdisjoint(self._words), self.usual("reward")
        if self.keys() & {"trials", "successes"}:
            return False
        if trials:
            return outcome is not None and self._holds_outcomes(outcome) and (by_visitor or not successes)
        arms = self._sheet.sample(self["arm"])
        return by_visitor or (outcome is not None and len(set(arms)) < len(arms))

    def _guess_counts(self) -> None:
        """The missing half of a pair, or both where no title was understood."""
        missing = [role for role in ("trials", "successes") if role not in self and role not in self.given]
        counts = sorted(self._free(self._holds_counts), key=lambda at: -int(self._sheet.sample(at)[0]))
        if len(counts) >= len(missing) and (len(missing) == 1 or "arm" in self.doubts):
            for role in missing:
                self._guess(role, f"no column is named {role}", counts if role == "trials" else counts[::-1])

    def _check_partners(self) -> None:
        needs = {"successes": "trials"}
        if "mean" not in self:
            # Read as real rewards, such a table would silently lose its numbers.
            needs |= {"trials": "successes", "sd": "mean"}
        for role, partner in needs.items():
            if role in self and partner not in self:
                found = self._candidates(partner) or self._free(self._holds_numbers)
                fix = self.option(**{partner: found[0]}) if found else self.option(**{role: None})
                raise self._sheet.header_error(f"it needs a column {partner!r}; add one, or give {fix}", self[role])

    def _free(self, suits: Callable[[int], bool]) -> list[int]:
        return [at for at in range(len(self._words)) if at not in self.values() and suits(at)]

    def _holds_numbers(self, at: int) -> bool:
        is_label = self._words[at].endswith("id") or self._words[at] in ("", "unnamed0", *_VISITORS)
        return not is_label and all(
            _NUMBER.fullmatch(cell) and not _DATE.match(cell) for cell in self._sheet.sample(at)
        )

    def _holds_outcomes(self, at: int) -> bool:
        return {TRUTH.get(cell.lower(), cell) for cell in self._sheet.sample(at)} <= {"0", "1"}

    def _holds_counts(self, at: int) -> bool:
        cells = self._sheet.sample(at)
        whole = all(cell.isdecimal() and len(cell) < 20 for cell in cells)
        return bool(cells) and whole and self._holds_numbers(at) and not self._holds_outcomes(at)

    def _holds_names(self, at: int) -> bool:
        cells = self._sheet.sample(at)
        return all(0 < len(cell) <= 100 and not _NUMBER.fullmatch(cell) and not _DATE.match(cell) for cell in cells)

    def _title(self, at: int) -> str:
        """As `columns` can name it: by number if its title will not do."""
        title = self._sheet.titles[at]
        usable = title.isprintable() and 0 < len(title) <= 80 and "=" not in title
        return title if usable and self._sheet.titles.count(title) == 1 else f"#{at + 1}"

    def _listing(self) -> str:
        titles = [f"{title:.40}" for title in self._sheet.titles if title]
        more = f" and {len(titles) - _MOST_LISTED} more" if len(titles) > _MOST_LISTED else ""
        return f"The columns are {', '.join(map(repr, titles[:_MOST_LISTED]))}{more}"
