"""10,000 damaged patch files, each of which must load as the original or be refused."""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from common import Targets, arguments
from hypothesis import HealthCheck, given, settings

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from mutations import every_kind_of_field, mutated, outcome

FILES = 10_000


def main():
    options, targets = arguments(__doc__).parse_args(), Targets()
    original, outcomes, seconds = every_kind_of_field(), Counter(), []
    with tempfile.TemporaryDirectory() as scratch:

        @settings(
            max_examples=FILES, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
        )
        @given(mutated(original._bytes()))
        def load_one(content):
            started = time.perf_counter()
            outcomes[outcome(Path(scratch) / "patch.safetensors", content, original)] += 1
            seconds.append(time.perf_counter() - started)

        load_one()
    print(f"{dict(outcomes)}; the slowest took {1000 * max(seconds):.0f} ms")
    targets.at_least("Files tried", outcomes.total(), FILES)
    targets.at_most("Files that loaded as something else", outcomes["different"], 0)
    targets.finish(options.check)


if __name__ == "__main__":
    main()
