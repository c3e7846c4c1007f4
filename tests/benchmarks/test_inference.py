"""The inference benchmark's engines, targets, report and chart. The figures here are made up."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from benchmarks.models.cases import ALL_CASES, GROUPS, Case
from benchmarks.models.zoo import MODELS
from benchmarks.speed import report
from benchmarks.speed.ceilings import Ceilings
from benchmarks.speed.floor import Work
from benchmarks.speed.measure import Agreement, Contest, Result, measure
from benchmarks.speed.targets import check_targets
from stolon.cli.timing.race import Timing
from tests.benchmarks.test_command import command

CEILINGS = Ceilings(1e9, 1e9, 1e9)
CONTEST = Contest(["stolon", "onnxruntime", "openvino"], threads=1, rounds=1, baseline="src")


def result(error=0.0, **seconds):
    seconds = {"stolon": 1, "onnxruntime": 3, "openvino": 2, "baseline": 1.2} | seconds
    timings = {name: Timing([each], 0) for name, each in seconds.items() if each}
    agreements = {"stolon": Agreement(error, True), "openvino": Agreement(0.01, True)}
    return Result(
        agreements, timings, Work(1, 1, 1), dict.fromkeys(seconds.keys() - timings, "no such operator")
    )


def results(changes):
    return {case: each for case in ALL_CASES if (each := changes.get(case, result()))}


def test_each_model_of_the_zoo_is_in_one_group():
    assert sorted(x for cases in GROUPS.values() for x in {case.model for case in cases.values()}) == sorted(
        MODELS
    )


@pytest.mark.parametrize(
    ("changes", "misses"),
    [
        ({}, []),
        ({"unet": result(openvino=None, baseline=0.5)}, []),
        ({"unet": result(onnxruntime=1.09)}, ["all cases vs faster peer: lowest unet 1.090x"]),
        ({"resnet50-int8": result(openvino=1.39)}, ["converted cases vs faster peer: lowest resnet50-int8"]),
        (dict.fromkeys(GROUPS["set-aside"], result(openvino=1.44)), ["geometric mean 1.440x"]),
        ({"detr": None}, ["no mean without detr", "detr not timed"]),
        ({"piper": result(baseline=0.99)}, ["core cases vs baseline: lowest piper"]),
        (dict.fromkeys(GROUPS["core"], result(baseline=1.09)), ["baseline: geometric mean 1.090x"]),
    ],
)
def test_a_missed_target_is_named(changes, misses, capsys):
    passed = list(check_targets(list(ALL_CASES), results(changes), CONTEST))
    failed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED")]
    assert (len(passed), passed.count(False)) == (5, len(misses))
    assert all(miss in line for miss, line in zip(misses, failed, strict=True))


@pytest.mark.parametrize(
    ("sixth", "passes"), [(result(), True), (result(error=0.011), False), (result(openvino=1.14), False)]
)
def test_bfloat16_must_be_faster_and_as_accurate_on_six_cases(sixth, passes):
    six = dict(zip(ALL_CASES, [result()] * 5 + [sixth], strict=False))
    assert list(check_targets(list(six), six, replace(CONTEST, precision="bf16"))) == [passes]


def test_a_mean_leaves_out_an_engine_that_missed_a_case():
    figures = results({"minilm-1x16": result(openvino=None)})
    means = report.as_json(figures, CEILINGS)["geometric_means"]
    assert list(means["core"]) == ["onnxruntime", "baseline", "faster peer"]
    assert means["wider"] == pytest.approx(
        {"onnxruntime": 3, "openvino": 2, "baseline": 1.2, "faster peer": 2}
    )
    text = report.as_markdown(figures, CEILINGS)
    assert "vs openvino" in text
    assert "Absent from minilm-1x16: openvino: no such operator" in text


def test_the_chart_shows_every_case_and_a_mean_for_each_group(tmp_path):
    setup = {"setup": "a machine", "threads": 2, "precision": "exact", "failures": {}}
    (tmp_path / "results.json").write_text(json.dumps(setup | report.as_json(results({}), CEILINGS)))
    done = command("chart", tmp_path / "results.json", "-o", tmp_path / "chart.svg")
    assert done.returncode == 0, done.stderr
    labels = [element.text for element in ElementTree.parse(tmp_path / "chart.svg").iterfind(".//{*}text")]
    assert set(labels) >= set(ALL_CASES)
    assert labels.count("geometric mean") == len(GROUPS)


def test_the_baseline_is_the_other_source_and_its_failure_stops_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("STOLON_ZOO", str(tmp_path))
    text = '<ir_version: 9, opset_import: ["": 17]> g (float[4] x) => (float[4] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "minilm.onnx")
    (tmp_path / "stolon").mkdir()
    (tmp_path / "stolon" / "__init__.py").write_text("raise RuntimeError('the other source')")
    case = Case("minilm", lambda random: {"x": random.standard_normal(4, np.float32)})
    measured = measure(case, Contest(["stolon", "onnxruntime"], threads=1, rounds=1, baseline=tmp_path))
    assert list(measured.timings) == ["stolon", "onnxruntime"]
    assert "the other source" in measured.absent["baseline"]


def test_a_baseline_without_the_package_is_refused(tmp_path):
    done = command("inference", "ocr-cls", "--baseline", tmp_path)
    assert done.returncode == 2
    assert "does not hold the package stolon" in done.stderr
