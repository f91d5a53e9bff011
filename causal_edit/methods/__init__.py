"""The ways to change a model, one in each file."""

from causal_edit.errors import CausalEditError, require_choice
from causal_edit.jobs.job import Job
from causal_edit.methods.baselines import DifferenceOfMeans, Inlp, Leace
from causal_edit.methods.contrast import Contrast
from causal_edit.methods.das import Das
from causal_edit.methods.lora import Lora
from causal_edit.methods.method import Method
from causal_edit.methods.oblique import Oblique
from causal_edit.methods.redacting import Redacting
from causal_edit.methods.rome import Rome
from causal_edit.methods.words import Words

AUTO = "auto"
METHODS: list[Method] = [
    Redacting(),
    Lora(),
    Das(),
    Words(),
    Contrast(),
    Oblique(),
    Inlp(),
    Leace(),
    Rome(),
    DifferenceOfMeans(),
]


def methods_named(name: str) -> list[Method]:
    """ "auto" stands for every method that is no baseline, and "das" for those of them that leave the text alone."""
    require_choice("method", name, [AUTO, *(method.name for method in METHODS)])
    if name not in (AUTO, Das.name):
        return [method for method in METHODS if method.name == name]
    return [method for method in METHODS if not method.baseline and (name == AUTO or method.name != Redacting.name)]


def _obstacle(method: Method, job: Job) -> str | None:
    if job.head.stack is not None and not method.takes_any_stack:
        return "it needs a model with one stack of blocks"
    return method.obstacle(job)


def methods_for(job: Job) -> list[Method]:
    obstacles = {method: _obstacle(method, job) for method in methods_named(job.settings.method)}
    if all(obstacles.values()):
        reasons = "; ".join(f"for {method.name}, {obstacle}" for method, obstacle in obstacles.items())
        raise CausalEditError(
            f"No method suits these options: {reasons}. Leave out the method, value, layer, rank or mergeable."
        )
    return [method for method, obstacle in obstacles.items() if obstacle is None]
