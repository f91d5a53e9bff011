"""The cost on text that should not change: perplexity, or how far scores drift."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from causal_edit.auditing.config import AuditConfig
from causal_edit.auditing.measures import BeforeAfter, Guard, Measure, Measurement, as_array
from causal_edit.auditing.probe import Observed, Probe
from causal_edit.batches import Run, Tokens, spaced
from causal_edit.estimates import deviation_of, mean_of
from causal_edit.heads.head import TextBatch
from causal_edit.heads.masked import Masked
from causal_edit.inputs.experiment import Experiment

_FEWEST_TEXTS_FOR_A_SPREAD = 20
_ORDINARY_SAMPLES = 25  # which is all of the built-in test text, for a model that writes none
_MOST_KEPT_TEXTS = 512  # their interval is narrow by then
_MOST_DRIFT, _MOST_CHANGED_LABELS, _MOST_PERPLEXITY_RISE = 0.25, 0.05, 0.02  # what a user would start to notice
_KEPT_TEXT_MOVED = Guard("kept_text", lambda _: "Outputs on the text that was to be kept have moved.")
# For each kind of text but the ordinary: its measures' prefix, and what is said when they pass the limits.
_PARTS = {
    "kept_": _KEPT_TEXT_MOVED,
    "seen_kept_": _KEPT_TEXT_MOVED,
    "lookalike_": Guard("lookalikes", lambda _: "Words that only look like the attribute have lost their meaning."),
}
COST_MEASURES = [prefix + name for prefix in ("", *_PARTS) for name in ("perplexity", "drift", "labels_changed")]
FLAGS = ("perplexity", "drift", "kept_text", "lookalikes")


def _guard(prefix: str, ordinary: Guard, tripped: Callable[[BeforeAfter], bool]) -> Guard:
    guard = _PARTS.get(prefix, ordinary)
    return Guard(guard.name, lambda change: tripped(change) and guard.check(change))


def _ordinary_text(experiment: Experiment) -> list[Tokens]:
    """The same whatever the seed, so that audits can be compared."""
    return experiment.head.ordinary("test", _ORDINARY_SAMPLES, seed=0)


class PerplexityProbe(Probe):
    def __init__(self, experiment: Experiment, texts: Sequence[Tokens], source: str, prefix: str) -> None:
        rose = Guard("perplexity", lambda c: f"Perplexity rose by {c.ratio - 1:.1%}.")
        guard = _guard(prefix, rose, lambda c: c.ratio - 1 > _MOST_PERPLEXITY_RISE)
        label = f"{'Masked-token perplexity' if isinstance(experiment.head, Masked) else 'Perplexity'} on {source}"
        self.measure = Measure(f"{prefix}perplexity", label, "cost", guard)
        self.batches = experiment.head.text_batches(texts)

    def observe(self, run: Run) -> Observed:
        total = -as_array(torch.cat([each.log_likelihoods(run) for each in self.batches]))
        count = as_array(torch.cat([each.counted.sum(dim=1) for each in self.batches if each.counted is not None]))
        mean = mean_of(total / count, count)
        return Observed([Measurement.of(self.measure, range(len(total)), lambda weights: np.exp(mean(weights)))])


class DriftProbe(Probe):
    def __init__(self, experiment: Experiment, texts: Sequence[Tokens], source: str, prefix: str) -> None:
        def tripped(change: BeforeAfter) -> bool:
            return change.after > _MOST_DRIFT or change.of(self.changed).after > _MOST_CHANGED_LABELS

        moved = Guard("drift", lambda _: "Outputs on ordinary text moved far from the unpatched model's.")
        guard = _guard(prefix, moved, tripped)
        self.drift = Measure(f"{prefix}drift", f"Change of scores, in SDs, on {source}", "cost", guard)
        self.changed = Measure(f"{prefix}labels_changed", f"Texts whose label changed, on {source}", "cost")
        self.head, self.batches = experiment.head, experiment.head.text_batches(texts)
        self.before = self._scores(experiment.base, self.batches)
        with np.errstate(invalid="ignore"):  # scores that are not finite are refused when they are observed
            self.spread = deviation_of(as_array(self.before))
        if len(texts) < _FEWEST_TEXTS_FOR_A_SPREAD:
            ordinary = self._scores(experiment.base, experiment.head.text_batches(_ordinary_text(experiment)))
            self.spread = mean_of(np.full(len(self.before), np.sqrt(as_array(ordinary).var(axis=0).mean())))

    def _scores(self, run: Run, batches: Sequence[TextBatch]) -> torch.Tensor:
        scorer = self.head.scorer(run)
        return torch.cat([scorer(run(each.batch)) for each in batches])

    def observe(self, run: Run) -> Observed:
        after = self._scores(run, self.batches)
        units, squared = range(len(after)), mean_of(as_array((after - self.before).square().mean(dim=1)))
        measurements = [
            Measurement.of(self.drift, units, lambda weights: np.sqrt(squared(weights)) / self.spread(weights))
        ]
        first, second = map(self.head.decisions, (self.before, after))
        if first is not None and second is not None:
            measurements.append(Measurement.of(self.changed, units, mean_of(as_array((first != second).any(dim=-1)))))
        return Observed(measurements)


def cost_probes(experiment: Experiment, config: AuditConfig) -> list[Probe]:
    """On the user's text or else ordinary text, and on the text that was given to keep."""
    head = experiment.head
    if config.text:
        first = head.running_text(config.text), "your own text"
    else:
        first = _ordinary_text(experiment), "the base's own samples" if head.generates else "built-in text"
    held_out, seen = experiment.kept_texts("test"), experiment.kept_texts("train", "validation")
    parts = {
        "": first,
        "lookalike_": (experiment.lookalikes("test"), "words that only look like the attribute"),
        "kept_": (spaced(held_out, _MOST_KEPT_TEXTS), "held-out kept text"),
        "seen_kept_": (spaced(seen, _MOST_KEPT_TEXTS), "the training part of the kept text"),
    }
    probe = PerplexityProbe if head.predicts_words else DriftProbe
    return [probe(experiment, texts, source, prefix) for prefix, (texts, source) in parts.items() if texts]
