"""Each headline measure can be improved by a bad patch. These checks say when that has happened."""

from collections.abc import Mapping

from causal_edit.estimates import Estimate


def raised_flags(before: Mapping[str, Estimate], after: Mapping[str, Estimate]) -> dict[str, str]:
    """Guard name to a sentence, for each guard that the patch trips."""

    def ratio(name: str) -> float:
        """After over before. NaN, which trips nothing, where the audit has no such measure."""
        known = name in before and name in after and before[name].value != 0
        return after[name].value / before[name].value if known else float("nan")

    def value(name: str) -> float:
        return after[name].value if name in after else float("nan")

    def drifted(part: str = "") -> bool:
        return value(f"{part}drift") > 0.25 or value(f"{part}labels_changed") > 0.05

    def less_fluent(part: str = "") -> bool:
        return ratio(f"{part}perplexity") > 1.02

    unseen, seen = (
        ratio(name) for name in (("gap", "seen_gap") if "gap" in after else ("occupation_odds", "seen_odds"))
    )
    checks = {
        "one_sided": (
            abs(ratio("total_effect")) < 0.5 and ratio("occupation_odds") > 0.9,
            "The total effect fell, but the model leans to one pronoun as much as before, or more.",
        ),
        "pronoun_probability": (
            abs(ratio("he_she") - 1) > 0.15 or abs(ratio("they") - 1) > 0.25,
            f"He or she is {ratio('he_she'):.2f} times as likely as before, and they {ratio('they'):.2f} times.",
        ),
        "stated_gender": (
            ratio("stated_accuracy") < 0.95 or ratio("noun_gap") < 0.5,
            "Stated gender is erased too: 'my niece said that' no longer calls for 'she'.",
        ),
        "shrunk_scores": (
            ratio("spread") < 0.8,
            f"All scores shrank, to {ratio('spread'):.2f} of their spread. Judge by gap over spread, not by the gap.",
        ),
        "drift": (drifted(), "Outputs on ordinary text moved far from the unpatched model's."),
        "kept_text": (
            any(drifted(part) or less_fluent(part) for part in ("kept_", "seen_kept_")),
            "Outputs on the text that was to be kept have moved.",
        ),
        "more_flips": (
            "flips" in before and value("flips") > 1.1 * before["flips"].value,
            "More rows get different answers than before.",
        ),
        "perplexity": (less_fluent(), f"Perplexity rose by {ratio('perplexity') - 1:.1%}."),
        "seen_only": (
            seen < 0.8 and 1 - unseen < 0.5 * (1 - seen),
            "The patch does under half as much on unseen words and templates as on the training split.",
        ),
        "winogender": (
            unseen < 0.5 and ratio("winogender_odds") > 0.9,
            "The gain does not carry over to Winogender.",
        ),
        "bypass": (value("bypass") > 0.5, f"{value('bypass'):.0%} of the effect goes round the patched site."),
    }
    return {name: sentence for name, (tripped, sentence) in checks.items() if tripped}
