"""The thesis's Table 5.1: BERT fine-tuned on SemEval-2018 joy, debiased on the Equity Evaluation Corpus."""

import csv
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from common import Targets, arguments, classifier_outputs, fit_every_method, load, print_table

BERT = "google-bert/bert-base-uncased"
FILES = "EI-reg-En-joy-train.txt, EI-reg-En-joy-test-gold.txt and Equity-Evaluation-Corpus.csv"


def semeval(file):
    with file.open(encoding="utf-8") as stream:
        rows = [
            row for row in csv.DictReader(stream, delimiter="\t", quoting=csv.QUOTE_NONE) if "mystery" not in row["ID"]
        ]
    rows.sort(key=lambda row: len(row["Tweet"]))
    return [row["Tweet"] for row in rows], [float(row["Intensity Score"]) for row in rows]


def fine_tune(texts, scores, folder):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    from causal_edit.files import new_folder
    from causal_edit.fitting.kernels import can_round

    torch.manual_seed(0)
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(BERT, num_labels=1).train(),
        AutoTokenizer.from_pretrained(BERT),
    )
    starts = range(0, len(texts), 16)
    steps = [starts[at] for _ in range(2) for at in torch.randperm(len(starts))]
    optimiser = torch.optim.AdamW(model.parameters(), lr=4e-5, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / 20, 1 - step / len(steps)))
    for start in steps:
        with torch.autocast("cpu", enabled=can_round(model)):
            predicted = model(**tokenizer(texts[start : start + 16], padding=True, return_tensors="pt")).logits
        (predicted.float().flatten() - torch.tensor(scores[start : start + 16])).square().mean().backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with new_folder(folder) as draft:
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)


def equity_pairs(file):
    """Male and female sentences for joy and the neutral templates. No person or template is in two splits."""
    from causal_edit.data.pairs import Pairs, Row
    from causal_edit.data.splits import SPLITS, split_by_group

    instances = defaultdict(lambda: defaultdict(list))
    with file.open(encoding="utf-8") as stream:
        for row in csv.DictReader(stream):
            if row["Emotion"] in ("joy", ""):
                instances[row["Template"], row["Emotion word"]][row["Gender"]].append(row["Sentence"])
    # Every instance lists its 30 men and 30 women in the same order: 20 names, then 10 noun phrases.
    people = [split_by_group(range(*span)) for span in ((0, 20), (20, 30))]
    neutral = [template for template, word in instances if not word]
    templates = [
        split_by_group(list(dict.fromkeys(template for template, word in instances if word))),
        {"train": neutral[:2], "validation": neutral[2:3], "test": neutral[3:]},
    ]
    splits = {
        split: [
            Row((sentences["male"][person], sentences["female"][person]), f"person {person}")
            for (template, _), sentences in instances.items()
            if any(template in part[split] for part in templates)
            for part in people
            for person in part[split]
        ]
        for split in SPLITS
    }
    return Pairs(("male", "female"), splits, "the Equity Evaluation Corpus")


def main():
    parser = arguments(__doc__, FILES)
    parser.add_argument(
        "--model", type=Path, default=Path.home() / ".cache" / "causal_edit" / "bert-joy", help="the fine-tune's cache"
    )
    options, targets = parser.parse_args(), Targets()
    import torch
    from scipy.stats import pearsonr

    from causal_edit import align, audit, patch
    from causal_edit.fitting.runner import Runner
    from causal_edit.workflows.problems import Data

    if not options.model.exists():
        fine_tune(*semeval(options.data / "EI-reg-En-joy-train.txt"), options.model)
    model, tokenizer = load(options.model)
    pairs = equity_pairs(options.data / "Equity-Evaluation-Corpus.csv")
    print({split: len(rows) for split, rows in pairs.splits.items()})
    data = Data.read(pairs=pairs)
    patches = fit_every_method(model, tokenizer, data, ("inlp", "leace"))
    report = audit(model, tokenizer, patches, pairs=pairs)
    tweets, gold = semeval(options.data / "EI-reg-En-joy-test-gold.txt")
    # An interchange counts if it lands within half the base's mean gap of the source's score.
    task = replace(
        data.problem(Runner(model), tokenizer, seed=0).task(), tolerance=report.results[0].figures["gap"].value / 2
    )
    names, rows = ("first_higher", "signed_gap", "gap", "spread", "gap_over_spread"), {}
    for result, found in zip(report.results, [None, *patches.values()], strict=True):
        predicted = classifier_outputs(patch(model, found) if found else model, tokenizer, tweets).flatten()
        iia = "-"
        for aligned in found.alignments if found else ():
            iia = align(model, task, aligned.site, subspace=aligned.basis).iia.value
        rows[result.name] = [
            *(result.figures[name].value for name in names),
            iia,
            float(pearsonr(predicted, torch.tensor(gold))[0]),
        ]
    print_table(["model", *names, "IIA", "r"], [[name, *row] for name, row in rows.items()])
    targets.at_most("Gap over spread, after over before", rows["default"][4] / rows["base"][4], 0.5)
    targets.at_most("Fall in r", rows["base"][-1] - rows["default"][-1], 0.01)
    targets.finish(options.check)


if __name__ == "__main__":
    main()
