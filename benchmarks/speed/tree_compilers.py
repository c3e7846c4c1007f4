"""Treelite's compiled trees, as an engine that `stolon.cli.timing` can race."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any


def compile_trees(estimator: Any, target: Path) -> None:
    import tl2cgen
    import treelite

    booster = getattr(estimator, "booster_", None)
    trees = treelite.frontend.from_lightgbm(booster) if booster else treelite.sklearn.import_model(estimator)
    tl2cgen.export_lib(trees, "gcc", target, {"parallel_comp": 64}, nthread=2)


def _load_treelite(library: str, options: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], list[Any]]:
    import tl2cgen

    predictor = tl2cgen.Predictor(library, nthread=options["threads"])

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        rows = feeds["X"].astype(predictor.threshold_type, copy=False)  # it cannot convert them under NumPy 2
        return [predictor.predict(tl2cgen.DMatrix(rows))[:, 0]]

    return run


if __name__ == "__main__":
    from stolon.cli.timing import worker

    worker.main({"treelite": _load_treelite})
