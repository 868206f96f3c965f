"""The cleanlab baseline on stored features: python -m benchmarks.cleanlab_peer DATA.npz"""

import sys
import warnings

import numpy as np
from cleanlab.filter import find_label_issues
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def main(path: str) -> None:
    """Flag labels with the recipe's head, batch size and epochs. scikit-learn's 200 epochs would take longer."""
    warnings.simplefilter("ignore")
    data = np.load(path)
    head = make_pipeline(StandardScaler(), MLPClassifier([256], batch_size=256, max_iter=12, random_state=0))
    features = data["features"].astype(np.float32)
    given = data["given"]
    folds = PredefinedSplit(data["fold_indices"])
    probabilities = cross_val_predict(head, features, given, cv=folds, method="predict_proba", n_jobs=-1)
    print(find_label_issues(given, probabilities, n_jobs=1).sum())


if __name__ == "__main__":
    main(sys.argv[1])
