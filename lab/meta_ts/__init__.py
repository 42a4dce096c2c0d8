"""Meta-TS and AdaTS for study: learners to drive by hand, and tasks drawn from a meta-prior."""

from brigand.lab.meta_ts.learners import BernoulliMetaTS, GaussianMetaTS

__all__ = ["BernoulliMetaTS", "GaussianMetaTS"]
