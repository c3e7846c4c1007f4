"""The estimators of the benchmark `classical`, with the seeded tables that they are fitted on."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnxmltools
import pandas as pd
import skl2onnx
from lightgbm import LGBMClassifier, LGBMRegressor
from onnxmltools.convert.common import data_types
from sklearn import (
    calibration,
    cluster,
    compose,
    decomposition,
    ensemble,
    feature_extraction,
    feature_selection,
    impute,
    linear_model,
    mixture,
    multiclass,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier, XGBRegressor

from stolon.core.dtypes import Array

FITTED, ROWS = 300, 500  # the rest are held out
LOCALE = {"locale": "C.UTF-8"}  # ONNX Runtime's default, en_US, is often not installed


@dataclass(frozen=True)
class Case:
    estimator: Any
    x: Any
    y: Array | None = None
    options: dict[str, Any] = field(default_factory=dict)  # for the converter of the last step
    fitting: dict[str, Any] = field(default_factory=dict)

    def export(self) -> tuple[onnx.ModelProto, dict[str, Array]]:
        """The fitted model, and its feeds."""
        np.random.seed(0)  # noqa: NPY002  (scikit-learn draws from it)
        fitted = self.estimator.fit(
            self.x[:FITTED], None if self.y is None else self.y[:FITTED], **self.fitting
        )
        x, library = self.x[FITTED:], type(fitted).__module__.partition(".")[0]
        if library != "sklearn":
            kind = data_types.Int64TensorType if x.dtype == np.int64 else data_types.FloatTensorType
            convert = getattr(onnxmltools, f"convert_{library}")
            return convert(fitted, initial_types=[("X", kind([None, x.shape[1]]))], **self.options), {"X": x}
        steps = [step for _, step in getattr(fitted, "steps", [("", fitted)])]
        options = {id(step): LOCALE for step in steps if isinstance(step, CountVectorizer)}
        options[id(steps[-1])] = options.get(id(steps[-1]), {}) | self.options
        model = skl2onnx.to_onnx(fitted, x[:1], options=options)
        if isinstance(x, pd.DataFrame):
            return model, {name: x[[name]].to_numpy() for name in x}
        return model, {"X": x}


def cases() -> dict[str, Case]:
    rng = np.random.default_rng(0)
    floats = rng.standard_normal((ROWS, 6), np.float32)
    doubles, integers = floats.astype(np.float64), np.rint(4 * floats).astype(np.int64)
    missing = np.where(rng.random(floats.shape) < 0.15, np.float32("nan"), floats)
    codes = np.column_stack([abs(integers[:, :2]), missing[:, 2:]]).astype(np.float32)
    amount = np.sin(2 * floats[:, 0]) + floats[:, 1] * floats[:, 2] + floats[:, 3] + rng.normal(0, 0.2, ROWS)
    amounts, counts = floats[:, :2] + amount[:, None], rng.poisson(np.exp(amount / 3))
    two, four = (amount > 0).astype(np.int64), np.digitize(amount, [-1, 0, 1])
    answers, colours = np.array(["no", "yes"])[two], np.array(["red", "green", "blue", "grey"])[four]

    towns = np.array(["Oslo", "Köln", "Lima", "東京", "Accra"], object)[abs(integers[:, :2]) % 5]
    towns[FITTED + 1 :: 9] = "unseen"
    words = ["the", "a", "of", "Cat", "cats", "dog's", "naïve", "Über", "x2", "run,", "ran.", "well-known"]
    texts = np.array([" ".join(rng.choice(words[k:], rng.integers(0, 12))) for k in four], object)
    people = pd.DataFrame(
        {"age": missing[:, 3], "visits": integers[:, 1], "town": pd.Series(towns[:, 0], dtype=object)}
    )

    def one_hot() -> Any:
        return preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)

    def by_column(last: Any) -> Any:
        ages = make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
        columns = [(ages, ["age"]), (preprocessing.StandardScaler(), ["visits"]), (one_hot(), ["town"])]
        return make_pipeline(compose.make_column_transformer(*columns), last)

    logistic, ridge, forest = (
        linear_model.LogisticRegression,
        linear_model.Ridge,
        ensemble.RandomForestClassifier,
    )
    boosting, histograms = ensemble.GradientBoostingClassifier, ensemble.HistGradientBoostingClassifier
    lightgbm, xgboost = {"n_estimators": 20, "verbose": -1, "n_jobs": 1}, {"n_estimators": 20, "n_jobs": 1}
    raw, plain = {"raw_scores": True, "zipmap": False}, {"zipmap": False}
    voters = [("linear", logistic()), ("tree", tree.DecisionTreeClassifier(max_depth=4))]
    ordinal = preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    return {
        "logistic, two classes": Case(logistic(), floats, two),
        "logistic, integers, string labels": Case(logistic(), integers, colours),
        "logistic, doubles": Case(logistic(), doubles, four, plain),
        "linear SVC": Case(svm.LinearSVC(), floats, answers),
        "SGD classifier": Case(linear_model.SGDClassifier(loss="log_loss"), floats, four),
        "ridge classifier": Case(linear_model.RidgeClassifier(), integers, two),
        "ridge, two targets": Case(ridge(), floats, amounts),
        "Poisson regression": Case(linear_model.PoissonRegressor(), floats, counts),
        "SVC, two string labels": Case(svm.SVC(), floats, answers),
        "SVC, integers": Case(svm.SVC(), integers, four),
        "SVC, two probabilities": Case(svm.SVC(probability=True), floats, two),
        "SVC, four probabilities": Case(svm.SVC(kernel="poly", probability=True), floats, colours),
        "nu SVR, integers": Case(svm.NuSVR(), integers, amount),
        "SVR, sigmoid": Case(svm.SVR(kernel="sigmoid"), floats, amount),
        "one-class SVM": Case(svm.OneClassSVM(), floats),
        "tree, missing": Case(tree.DecisionTreeClassifier(), missing, colours),
        "tree regressor, integers": Case(tree.DecisionTreeRegressor(), integers, amount),
        "forest, two classes": Case(forest(20), floats, two),
        "forest, integers, string labels": Case(forest(20), integers, colours),
        "extra trees, two targets": Case(ensemble.ExtraTreesRegressor(20), floats, amounts),
        "gradient boosting, two classes": Case(boosting(n_estimators=20), floats, answers),
        "gradient boosting, raw scores": Case(boosting(n_estimators=20), floats, two, raw),
        "gradient boosting, integers": Case(boosting(n_estimators=10), integers, four),
        "histogram boosting, missing": Case(histograms(max_iter=20), missing, two),
        "histogram boosting, four classes": Case(histograms(max_iter=10), missing, colours),
        "histogram regressor": Case(ensemble.HistGradientBoostingRegressor(max_iter=20), missing, amount),
        "AdaBoost": Case(ensemble.AdaBoostClassifier(n_estimators=5), floats, four),
        "AdaBoost regressor": Case(ensemble.AdaBoostRegressor(n_estimators=5), floats, amount),
        "bagging": Case(ensemble.BaggingClassifier(n_estimators=5, max_features=4), floats, colours),
        "voting": Case(
            ensemble.VotingClassifier(voters, voting="soft", flatten_transform=False), floats, four
        ),
        "stacking": Case(ensemble.StackingClassifier(voters), floats, two),
        "one against the rest": Case(multiclass.OneVsRestClassifier(logistic()), floats, colours),
        "calibrated": Case(calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2), floats, four),
        "naive Bayes": Case(naive_bayes.GaussianNB(), floats, colours),
        "neighbours": Case(neighbors.KNeighborsClassifier(), floats, four, {"optim": "cdist"}),
        "perceptrons": Case(neural_network.MLPClassifier((16,), max_iter=30), floats, answers),
        "k-means": Case(cluster.KMeans(4), floats),
        "Gaussian mixture": Case(mixture.GaussianMixture(3), floats),
        "scaler, integers": Case(preprocessing.StandardScaler(), integers),
        "normalizer": Case(preprocessing.Normalizer("max"), floats),
        "binarizer": Case(preprocessing.Binarizer(threshold=0.5), floats),
        "bins": Case(preprocessing.KBinsDiscretizer(4, encode="onehot-dense"), floats),
        "imputer, PCA and ridge": Case(
            make_pipeline(impute.SimpleImputer(), decomposition.PCA(3), ridge()), missing, amount
        ),
        "selection and SVC": Case(
            make_pipeline(preprocessing.RobustScaler(), feature_selection.SelectKBest(k=3), svm.SVC()),
            floats,
            two,
        ),
        "one-hot integers": Case(make_pipeline(one_hot(), logistic()), integers[:, :3], four),
        "one-hot strings": Case(make_pipeline(one_hot(), ridge()), towns, amount),
        "ordinal strings": Case(make_pipeline(ordinal, forest(5)), towns, two),
        "hashed strings": Case(
            feature_extraction.FeatureHasher(8, input_type="string", dtype=np.float32), towns
        ),
        "mixed columns and logistic": Case(by_column(logistic()), people, answers),
        "mixed columns and forest": Case(by_column(forest(11)), people, four),
        "word counts and naive Bayes": Case(
            make_pipeline(CountVectorizer(), naive_bayes.MultinomialNB()), texts, colours
        ),
        "word counts, separators": Case(
            CountVectorizer(binary=True), texts, None, {"separators": [" ", "[.,]"]}
        ),
        "TF-IDF and logistic": Case(make_pipeline(TfidfVectorizer(), logistic()), texts, two),
        "TF-IDF, bigrams and stop words": Case(
            TfidfVectorizer(ngram_range=(1, 2), stop_words=["the", "of"], sublinear_tf=True), texts
        ),
        "TF-IDF, characters": Case(TfidfVectorizer(analyzer="char", ngram_range=(1, 3), norm="l1"), texts),
        "LightGBM, two classes, missing": Case(LGBMClassifier(**lightgbm), missing, two),
        "LightGBM, string labels": Case(LGBMClassifier(**lightgbm), floats, colours),
        "LightGBM, integers": Case(LGBMClassifier(**lightgbm), integers, four, plain),
        "LightGBM, categories": Case(
            LGBMRegressor(**lightgbm, min_data_per_group=5),
            codes,
            amount,
            fitting={"categorical_feature": [0, 1]},
        ),
        "LightGBM, Poisson": Case(LGBMRegressor(**lightgbm, objective="poisson"), missing, counts),
        "XGBoost, two classes, missing": Case(XGBClassifier(**xgboost), missing, two),
        "XGBoost, four classes": Case(XGBClassifier(**xgboost), floats, four),
        "XGBoost, integers": Case(XGBClassifier(**xgboost), integers, two),
        "XGBoost regressor, missing": Case(XGBRegressor(**xgboost), missing, amount),
    }
