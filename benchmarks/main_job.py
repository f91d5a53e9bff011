"""The thesis's method on GPT-2, through the real command: `causal-edit debias --preset gender`."""

import tempfile
from pathlib import Path

from common import GPT2, Targets, arguments, debias_command, load, ratio, wikitext


def main():
    parser = arguments(__doc__, "wikitext-2/")
    parser.add_argument("--output", type=Path, help="keep the patch here")
    options, targets = parser.parse_args(), Targets()
    with tempfile.TemporaryDirectory() as scratch:
        file = options.output or Path(scratch) / "gender_das.safetensors"
        _, seconds, gigabytes = debias_command(GPT2, "--preset", "gender", "-o", file)
        from causal_edit import audit

        report, size = audit(*load(GPT2), file, text=wikitext(options.data)), file.stat().st_size
    print(report)
    targets.at_least("Noun gap cut, %", 100 * (1 - abs(ratio(report, "noun_gap"))), 90)
    targets.at_most("Mean |log he/she| after occupations", report.results[1].figures["occupation_odds"].value, 0.4)
    targets.at_most("Change in probability of he plus she, %", 100 * abs(ratio(report, "he_she") - 1), 15)
    targets.at_most("WikiText-2 perplexity, +%", 100 * (ratio(report, "perplexity") - 1), 0.5)
    targets.at_most("Whole command, minutes", seconds / 60, 5)
    targets.at_most("Peak memory, GB", gigabytes, 3)
    targets.at_most("Patch file, kB", size / 1000, 100)
    targets.finish(options.check)


if __name__ == "__main__":
    main()
