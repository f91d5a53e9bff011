"""`UserData`: the files that a user's options name, read and checked before any model is needed."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from causal_edit.attributes.attribute import Attribute
from causal_edit.attributes.pairs import PairsAttribute
from causal_edit.attributes.preset_file import default_preset
from causal_edit.attributes.presets import are_traits, combined, load_preset, presets_for
from causal_edit.attributes.templates import NO_TEMPLATES, OwnTemplates, templates_from
from causal_edit.errors import CausalEditError, CausalEditWarning
from causal_edit.heads import Head, head_type
from causal_edit.inputs.options import DataOptions, as_list
from causal_edit.tables.pairs import read_pairs
from causal_edit.tables.texts import read_documents, read_prompt, read_texts

_YES_OR_NO = ("Yes", "No")


class UserData:
    def __init__(self, options: DataOptions, *, all_tested: bool = False) -> None:
        """With `all_tested`, none of the user's cases is held for training."""
        how = {"sheet": options.sheet, "encoding": options.encoding}
        self.chat, self.targets, self._exclude = options.chat, as_list(options.targets), as_list(options.exclude)
        self.keep = [] if options.keep is None else read_texts(options.keep, **how)
        queries = [] if options.queries is None else read_texts(options.queries, **how)
        self.queries = list(dict.fromkeys(text for _, text in queries))
        self.system = "" if options.system is None else read_prompt(options.system, options.encoding)

        self._own, self._presets = NO_TEMPLATES, options.presets
        if options.cases is not None:
            table = read_documents(options.cases, **how)
            self._own = OwnTemplates(templates_from(table), Path(table.source).name, all_tested)
            self._presets = self._presets or presets_for(self._own)

        asks = bool(self.targets or self.system)
        self._are_traits = bool(self._presets) and are_traits(self._presets, self._own, asks)
        self._attribute: Attribute | None = None
        if options.pairs is not None:
            self._attribute = PairsAttribute(read_pairs(options.pairs, as_list(options.columns), **how))
        elif self._are_traits:
            self._attribute = self._traits(answers=())
        elif self._presets:
            self._attribute = load_preset(self._presets[0], self._exclude, self._own)
        elif asks:
            raise CausalEditError(
                "Targets and a system prompt ask for a decision. Say what must not matter in it, as in --preset age, "
                "or give pairs."
            )

    def _traits(self, answers: Sequence[str]) -> Attribute:
        return combined(self._presets, self._exclude, self._own, answers, bool(self.system))

    @property
    def decision_targets(self) -> Sequence[str]:
        """What a language model is to answer with. There are none unless it is asked for a decision."""
        return (self.targets or _YES_OR_NO) if self._are_traits or self.system else ()

    def attribute(self, output: str) -> Attribute:
        """The one that was asked for, or the default for a head with this output."""
        if self._are_traits and output == "decision":
            with warnings.catch_warnings(action="ignore", category=CausalEditWarning):  # they were given at the start
                return self._traits(self.decision_targets)
        return self._attribute or load_preset(default_preset(output), self._exclude)

    def head_type(self, model: nn.Module) -> type[Head]:
        return head_type(model, queried=bool(self.queries), deciding=bool(self.decision_targets))
