"""`Job`: one attribute on one model. It is all that a method or a measure is given."""

from functools import cached_property
from typing import Any

from torch import nn

from causal_edit.alignment.interchanges import Interchanges
from causal_edit.engine.processes import ALONE, Processes
from causal_edit.engine.runner import Runner
from causal_edit.errors import CausalEditError
from causal_edit.heads import head_type
from causal_edit.heads.head import Prompting
from causal_edit.jobs.balance import Balance
from causal_edit.jobs.decisions import Decisions
from causal_edit.jobs.equality import Equality
from causal_edit.jobs.invariance import Invariance
from causal_edit.jobs.kept import KeptText
from causal_edit.jobs.objective import Objective
from causal_edit.jobs.request import Request
from causal_edit.jobs.states import StateInvariance, TraitInvariance
from causal_edit.positions import Positions
from causal_edit.sites import Component, Site

# The first that takes any of an attribute's cases serves.
_OBJECTIVES: tuple[type[Objective], ...] = (Decisions, Balance, TraitInvariance, StateInvariance, Invariance, Equality)


class Job:
    def __init__(self, model: nn.Module, tokenizer: Any, request: Request, processes: Processes = ALONE) -> None:
        """Several `processes` must then all do the same with the job."""
        self.request, self.settings, self.processes = request, request.settings, processes
        targets = request.targets(head_type(model).output)
        kind = head_type(model, queried=bool(request.queries), deciding=bool(targets))
        if kind.predicts_words and not kind.can_debias:
            raise CausalEditError(
                f"{type(model).__name__} is an encoder-decoder model, which can only be asked for decisions. Give a "
                "preset such as age, or gender with --targets Yes,No."
            )
        if not kind.can_debias:
            raise CausalEditError(
                f"{type(model).__name__} is not a causal or masked language model, a classifier, a regressor or a "
                "token classifier. Load it with one of those heads, or as a SentenceTransformer or a CrossEncoder."
            )
        self.runner, self.attribute = Runner(model, self.settings.cache_mb), request.attribute(kind.output)
        queries = request.queries, self.attribute.queries("test") if kind.takes_queries else ()
        prompting = Prompting(self.settings.chat, targets or self.settings.targets, *queries, request.system)
        self.head = kind(self.runner.model, tokenizer, prompting)
        self.stack, self.base = self.runner.stack, processes.splitting(self.runner.unedited)
        # A causal model's first token is its attention sink, with huge activations that are best left alone.
        self.positions = Positions("after_first" if self.stack.causal else "all")
        self.kept = KeptText(self.head, self.base, self.settings, request.keep, self.attribute)
        cases = self.attribute.cases("train", 0)
        serving = [each for each in _OBJECTIVES if any(each.takes(case, self.head, self.attribute) for case in cases)]
        if not serving:
            raise CausalEditError(
                f"The cases of {self.attribute.source} are about the next word, for language models. Leave the "
                "preset out, or choose another."
            )
        self.objective = serving[0](self.attribute, self.kept, self.settings.scale)
        self.goals = {case.goal for case in self.objective.cases("train", 0)}

    def site(self, layer: int, component: Component = "output") -> Site:
        """In the blocks that read the text."""
        return Site(layer, component, self.head.stack)

    @cached_property
    def interchanges(self) -> Interchanges:
        return Interchanges(self.runner, self.objective.task())
