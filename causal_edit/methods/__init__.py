"""The ways to change a model, one in each file."""

from causal_edit.errors import CausalEditError, require_choice
from causal_edit.jobs.job import Job
from causal_edit.methods.baselines import DifferenceOfMeans, Inlp, Leace
from causal_edit.methods.contrast import Contrast
from causal_edit.methods.das import Das
from causal_edit.methods.lora import Lora
from causal_edit.methods.method import Method
from causal_edit.methods.oblique import Oblique
from causal_edit.methods.rome import Rome
from causal_edit.methods.words import Words

METHODS: list[Method] = [Lora(), Das(), Words(), Contrast(), Oblique(), Inlp(), Leace(), Rome(), DifferenceOfMeans()]


def methods_named(name: str) -> list[Method]:
    """The default, "das", stands for every method that is no baseline."""
    require_choice("method", name, [method.name for method in METHODS])
    return [method for method in METHODS if (not method.baseline if name == Das.name else method.name == name)]


def _obstacle(method: Method, job: Job) -> str | None:
    if job.head.stack is not None and not method.takes_any_stack:
        return "it needs a model with one stack of blocks"
    return method.obstacle(job)


def methods_for(job: Job) -> list[Method]:
    obstacles = {method: _obstacle(method, job) for method in methods_named(job.settings.method)}
    if all(obstacles.values()):
        reasons = "; ".join(f"for {method.name}, {obstacle}" for method, obstacle in obstacles.items())
        raise CausalEditError(
            f"No method suits these options: {reasons}. Leave out the method, value, rank or mergeable."
        )
    return [method for method, obstacle in obstacles.items() if obstacle is None]
