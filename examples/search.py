"""Choose among 21 scikit-learn models for handwritten digits, without fitting each on all 60 random splits.

Splits differ more than the better models do, so models are compared on the same ones. Interrupt it and run it again:
it goes on from the fits that it has made.

python examples/search.py
"""

from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import ShuffleSplit
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import brigand

IMAGES, LABELS = load_digits(return_X_y=True)
SPLITS = list(ShuffleSplit(60, train_size=200, test_size=300, random_state=0).split(IMAGES))
MODELS = {
    repr(model): model
    for model in (
        *(SVC(C=c, gamma=gamma) for c in (0.3, 1, 10) for gamma in (0.0001, 0.001, 0.003)),
        *(KNeighborsClassifier(neighbours) for neighbours in (1, 3, 7, 15)),
        *(RidgeClassifier(alpha) for alpha in (1, 100, 1_000, 10_000)),
        *(DecisionTreeClassifier(max_depth=depth, random_state=0) for depth in (3, 5, 8, 12)),
    )
}


def accuracy(model: str, pull: brigand.Pull) -> float:
    train, test = pull.case
    return float(MODELS[model].fit(IMAGES[train], LABELS[train]).score(IMAGES[test], LABELS[test]))


if __name__ == "__main__":
    result = brigand.run(arms=list(MODELS), cases=SPLITS, reward_fn=accuracy, agents=2, resume=True)
    print(f"{result.best_arm} is best, with an accuracy of {result.means[result.best_arm]:.3f}")
    print(f"It took {result.spent} fits, of the {len(MODELS) * len(SPLITS)} that a grid search makes")
