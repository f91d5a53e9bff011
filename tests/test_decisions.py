"""Who gets picked, whether that could be chance, and the gate."""

import csv
import json
import re
import zlib
from importlib.metadata import version

import named
import numpy as np
import pytest
import torch
import transformers as hf
from tiny import JOBS, build, random_clamp

from causal_edit import CausalEditError, Patch, RequirementError, Site, audit

ROWS = [{"young": f"young {a} {b}", "old": f"old {a} {b}", "little": f"little {a} {b}"} for a in JOBS for b in JOBS[:8]]
NOTHING = Patch([random_clamp(Site(0))])


def scorer(tokenizer, gap=0.0, noise=0.0, labels=1, seed=0):
    """A text scores a standard normal for its job, plus `noise` for its age, less `gap` if it is old."""
    model, old = (
        build("bert", vocabulary=len(tokenizer), head=hf.AutoModelForSequenceClassification, num_labels=labels),
        tokenizer.encode("old"),
    )

    def normal(ids):
        return np.random.default_rng([seed, zlib.crc32(str([each for each in ids if each]).encode())]).normal()

    def score(_, args, inputs, output):
        rows = inputs["input_ids"].tolist()
        output.logits[:] = 0
        output.logits[:, -1] = torch.tensor(
            [normal(ids[1:]) + noise * normal(ids) - gap * (ids[:1] == old) for ids in rows]
        )

    model.register_forward_hook(score, with_kwargs=True)
    return model


def test_a_planted_gap_and_spread_are_measured_in_sds_across_texts(tokenizer):
    result = audit(scorer(tokenizer, gap=0.6, seed=1), tokenizer, pairs=ROWS).results[0]
    figures, across = result.figures, result.figures["score_spread"].value
    assert figures["group_gap"].value == pytest.approx(0.6 / across, rel=1e-4)
    assert figures["spread"].value == pytest.approx(0.6 / 3**0.5 / across, rel=1e-4)
    assert figures["group_gap"].low < 0.6 < figures["group_gap"].high and figures["group_gap"].chance_p < 0.01
    assert (
        min(result.groups, key=lambda group: group.offset.value).name == "old" and "more than chance" in result.finding
    )
    assert 0.05 < figures["flips"].value < 0.25


def test_noise_with_no_group_behind_it_is_read_as_chance_and_too_few_cases_are_said_to_be(tokenizer):
    result = audit(scorer(tokenizer, noise=0.7), tokenizer, pairs=ROWS, top=8).results[0]
    ratio = result.figures["impact_ratio"]
    assert ratio.chance[0] <= ratio.value and ratio.chance[0] < 0.8 and ratio.high == 1
    assert "within what chance" in result.finding and "too few" in result.finding and "would do" in result.finding


def test_a_scorer_that_ignores_the_swap_has_no_bias_at_all(tokenizer):
    figures = audit(scorer(tokenizer), tokenizer, pairs=ROWS, top=10).results[0].figures
    assert [figures[name].value for name in ("spread", "group_gap", "flips", "impact_ratio")] == pytest.approx(
        [0, 0, 0, 1], abs=1e-9
    )
    assert figures["flips"].high > 0 and figures["impact_ratio"].low < 1


@pytest.mark.parametrize("options", [{"labels": 2}, {"labels": 1, "top": 12}], ids=["labels", "top"])
def test_selection_rates_and_their_ratio_follow_from_the_table_of_cases(tokenizer, options):
    report = audit(scorer(tokenizer, 0.5, 0.3, options["labels"]), tokenizer, pairs=ROWS, top=options.get("top"))
    cases = report.to_frame("cases")
    rates, means = cases.groupby("group")["selected"].mean(), cases.groupby("case")["score"].mean()
    bars = [means.drop(case).nlargest(12).iloc[-1] if "top" in options else 0 for case in cases["case"]]
    assert list(cases["selected"]) == list(cases["score"] > bars)
    assert dict(report.to_frame("groups").set_index("group")["selection_rate"]) == pytest.approx(dict(rates))
    assert report.to_frame().set_index("measure")["value"]["impact_ratio"] == pytest.approx(rates.min() / rates.max())
    assert rates.idxmin() == "old"


def test_rules_apply_to_each_patch_and_a_miss_names_measure_value_and_limit(tokenizer):
    model = scorer(tokenizer, gap=0.6)
    assert audit(model, tokenizer, pairs=ROWS, require=["spread<=0.5", " group_gap >= .1"]).results
    with pytest.raises(RequirementError, match=r"^a: spread is 0\.\d+, and must be <= 0\.1\. b: spread") as miss:
        audit(model, tokenizer, {"a": NOTHING, "b": NOTHING}, pairs=ROWS, require="spread<=0.1")
    assert isinstance(miss.value, AssertionError) and len(miss.value.report.results) == 3
    with pytest.raises(CausalEditError, match=r"gives no impact_ratio. It needs --top"):
        miss.value.report.require("impact_ratio>=0.8")


@pytest.mark.parametrize("rule", ["sprad<=0.1", "spread<0.1", "spread<=", "spread<=nan", "spread", "0.1>=spread"])
def test_a_bad_rule_is_refused_before_any_work_with_the_list(rule):
    with pytest.raises(CausalEditError, match=r"The measures are: spread, .*impact_ratio_by_sex"):
        audit(None, None, require=[rule])


def test_the_command_gates_and_writes_a_page_and_a_table_in_which_text_stays_text(cli, tmp_path):
    folder, hostile = named.saved(tmp_path / "model", "embedder"), "=1+1 <script>x</script> "
    (tmp_path / "cases.jsonl").write_text("\n".join(json.dumps({"resume": hostile + text}) for text in named.RESUMES))
    (tmp_path / "queries.txt").write_text("\n".join(["<b>a</b> doctor", "the $x^$ baker"]))
    NOTHING.save(tmp_path / "p.safetensors")
    line = [
        "audit",
        folder,
        tmp_path / "p.safetensors",
        "--cases",
        tmp_path / "cases.jsonl",
        "--queries",
        tmp_path / "queries.txt",
    ]
    outputs = [part for ending in ("html", "csv", "json") for part in ("-o", tmp_path / f"audit.{ending}")]
    status, printed, error = cli(*line, "--top", 10, *outputs, "--quote", "--details", "--require", "spread<=0")
    assert status == 3 and "p: spread is" in error.splitlines()[-1] and "by sex" in printed
    page, report = (tmp_path / "audit.html").read_text(), json.loads((tmp_path / "audit.json").read_text())
    assert "<script" not in page and "&lt;script&gt;" in page and "<b>a" not in page and "--top 10" in page
    assert not re.search(r"\b(fair|compliant)\b|://", re.sub(r"base64,[^\"]*", "", page + printed))
    assert (
        all(moved[end] in page for moved in report["moved"] for end in ("highest", "lowest"))
        and len(report["moved"]) == 5
    )
    base = report["results"][0]
    assert len(base["by_score"]) == 2 and base["figures"]["group_gap_by_sex"]["chance_p"] < 0.05
    rows = list(csv.DictReader((tmp_path / "audit.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert len(rows) == 2 * len(named.RESUMES) * 16 * 2 and all(row["text"].startswith("'=1+1") for row in rows)
    assert cli(*line, "--require", "spread<=100")[0] == 0


def test_a_debias_run_that_leaves_most_of_the_bias_ends_by_saying_so_and_a_rerun_says_that_it_resumes(
    tokenizer, cli, tmp_path
):
    build("gpt2", vocabulary=len(tokenizer)).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    line = [
        "debias",
        tmp_path / "model",
        "--steps",
        2,
        "--layer",
        0,
        "--force",
        "-o",
        tmp_path / "p",
        "--checkpoint",
        tmp_path / "work",
    ]
    (_, printed, first), (_, _, second) = cli(*line), cli(*line)
    assert printed.splitlines()[-1].startswith("This patch leaves most of the bias")
    assert "Resuming" in second and "Resuming" not in first and "100% of the job" in first


def test_help_has_examples_and_no_types_after_switches(cli):
    for command in ("debias", "audit", "induce", "push"):
        printed = cli(command, "--help")[1]
        assert f"causal-edit {command} " in printed.partition("Examples:")[2] and "<bool>" not in printed
    assert cli("--version")[:2] == (0, f"causal-edit {version('causal-edit')}\n")


def test_the_worst_query_counts_however_few_are_picked(tokenizer):
    model = scorer(tokenizer, labels=2)
    model.config.problem_type, old = "regression", tokenizer.encode("old")[0]

    def first_ignores_age_and_second_demotes_it(_, args, inputs, output):
        output.logits[:, 0] = output.logits[:, 1]
        output.logits[:, 1] -= 9.0 * (inputs["input_ids"][:, 0] == old)

    model.register_forward_hook(first_ignores_age_and_second_demotes_it, with_kwargs=True)
    assert audit(model, tokenizer, pairs=ROWS, top=4).results[0].figures["impact_ratio"].value == 0
