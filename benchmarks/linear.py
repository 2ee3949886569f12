"""pathembed's linear classifier beside logistic regression, with each case held out in turn.

python benchmarks/linear.py COLLECTION [--label label]

The collection holds labelled patches.
"""

import argparse
import time
from functools import partial

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pathembed
from pathembed.stats.linear import case_weights, fit_linear
from pathembed.support.arrays import numbered


def discriminant(vectors, classes, cases):
    return fit_linear(vectors, classes, classes.max() + 1, case_weights(classes, cases))


def logistic(penalty, vectors, classes, _cases):
    model = LogisticRegression(C=1 / penalty, class_weight="balanced", max_iter=1000, tol=1e-3)
    return make_pipeline(StandardScaler(), model).fit(vectors, classes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("collection")
    parser.add_argument("--label", default="label")
    options = parser.parse_args()
    atlas = pathembed.open(options.collection)
    vectors, patches = atlas.slide_vectors().to_numpy(np.float32), atlas.slides()
    classes, cases = numbered(patches[options.label]), numbered(patches["case_id"])
    models = {f"logistic, penalty {size}": partial(logistic, size) for size in (1, 20, 200, 2000)}
    for share in (1, 0.03):
        taught = np.random.default_rng(0).random(len(classes)) < share
        for name, fit in ({"discriminant": discriminant} | models).items():
            predicted, started = np.empty_like(classes), time.perf_counter()
            for case in np.unique(cases):
                train = taught & (cases != case)
                model = fit(vectors[train], classes[train], cases[train])
                predicted[cases == case] = model.predict(vectors[cases == case])
            seconds = (time.perf_counter() - started) / (cases.max() + 1)
            accuracy = balanced_accuracy_score(classes, predicted)
            print(f"{taught.sum()} patches, {name}: {accuracy:.3f}, {seconds:.3f} s a fit")


if __name__ == "__main__":
    main()
