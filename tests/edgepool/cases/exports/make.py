"""Trains small models, and saves each one's default export, its rows and its own predictions.

It needs scikit-learn, skl2onnx, xgboost, lightgbm, onnxmltools and pandas.
"""

from pathlib import Path

import numpy as np
import onnx
import onnxmltools
import pandas as pd
from lightgbm import LGBMClassifier
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn import ensemble, linear_model, naive_bayes, preprocessing, svm
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier

here, random, count = Path(__file__).parent, np.random.default_rng(0), 120
numbers = pd.DataFrame(random.normal(size=(count, 3)).round(2), columns=["a", "b", "c"], dtype="f")
gaps = numbers.mask(random.random(numbers.shape) < [0.2, 0.2, 0])
people = pd.DataFrame(
    {
        "age": gaps["a"],
        "fare (usd)": numbers["b"],
        "sex": pd.Series(random.choice(["f", "m"], count), dtype=object),
        "port": pd.Series(random.choice(["Cork", "Brest", "Málaga", ""], count), dtype=object),
        "deck": random.integers(1, 4, count),
    }
)
signal = numbers["a"] + numbers["b"] * numbers["c"] + (people["port"] == "Cork")
names, flags = np.array(["low", "mid", "=high"])[np.digitize(signal, [-0.3, 0.8])], (signal > 0) * 1


def prepared(encoder, model):
    filler = SimpleImputer(strategy="most_frequent", missing_values="")
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), preprocessing.StandardScaler()), [0]),
        ("passthrough", [1]),
        (encoder, [2]),
        (make_pipeline(filler, preprocessing.OneHotEncoder(handle_unknown="ignore")), [3]),
        (preprocessing.OneHotEncoder(), [4]),
    )
    return make_pipeline(columns, model)


def small_forest():
    return ensemble.RandomForestClassifier(4, max_depth=4, random_state=0)


models = {
    "people_forest": (prepared(preprocessing.OneHotEncoder(), small_forest()), names),
    "people_linear": (
        prepared(preprocessing.OrdinalEncoder(), linear_model.SGDClassifier()),
        flags,
    ),
    "numbers_forest": (small_forest(), names),
    "numbers_svc": (svm.SVC(), flags),
    "numbers_ridge": (linear_model.RidgeClassifier(), flags * 5 + 2),
    "numbers_bayes": (naive_bayes.GaussianNB(), names),
    "gaps_boosting": (ensemble.HistGradientBoostingClassifier(max_iter=5), flags),
    "gaps_xgboost": (XGBClassifier(n_estimators=3, max_depth=3), flags),
    "gaps_lightgbm": (LGBMClassifier(n_estimators=3, verbose=-1), names),
}
tables, predicted = {"people": people, "numbers": numbers, "gaps": gaps}, {}
for name, (model, classes) in models.items():
    rows = tables[name.split("_")[0]]
    rows = rows if rows is people else rows.to_numpy()
    predicted[name] = model.fit(rows, classes).predict(rows)
    if convert := getattr(onnxmltools, f"convert_{name.split('_')[1]}", None):
        exported = convert(model, initial_types=[("X", FloatTensorType([None, 3]))])
    else:
        exported = to_onnx(model, rows[:1])
    onnx.save(exported, here / f"{name}.onnx")
for name, table in {**tables, "predicted": pd.DataFrame(predicted)}.items():
    table.to_csv(here / f"{name}.csv", index=False)
