"""`Request`: settings, with the files that they name read and checked before any model is needed."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from causal_edit.attributes.attribute import Attribute
from causal_edit.attributes.choosing import are_traits, combined, presets_for
from causal_edit.attributes.frames import OwnFrames, frames_from
from causal_edit.attributes.pairs import PairsAttribute
from causal_edit.attributes.preset_file import default_preset
from causal_edit.attributes.presets import load_preset
from causal_edit.errors import CausalEditError, CausalEditWarning
from causal_edit.jobs.settings import Settings
from causal_edit.tables.pairs import read_pairs
from causal_edit.tables.texts import read_documents, read_prompt, read_texts
from causal_edit.tables.winogender import read_winogender

_YES_OR_NO = ("Yes", "No")


class Request:
    def __init__(self, settings: Settings, *, fitting: bool = True) -> None:
        """Unless the request is for `fitting`, all of the user's cases are tested."""
        self.settings = settings
        self.given_attribute: Attribute | None = None
        how = {"sheet": settings.sheet, "encoding": settings.encoding}
        self.keep, self.text, queries = (
            [] if data is None else read_texts(data, **how) for data in (settings.keep, settings.text, settings.queries)
        )
        self.queries = list(dict.fromkeys(text for _, text in queries))
        self.schemas = [] if settings.winogender is None else read_winogender(settings.winogender, **how)
        self.system = "" if settings.system is None else read_prompt(settings.system, settings.encoding)
        self._own, self._presets, self._traits = OwnFrames(), settings.presets, False
        if settings.cases is not None:
            table = read_documents(settings.cases, **how)
            self._own = OwnFrames(frames_from(table), Path(table.source).name, all_tested=not fitting)
            self._presets = self._presets or presets_for(self._own)
        asks = bool(settings.targets or self.system)
        if settings.pairs is not None:
            self.given_attribute = PairsAttribute(read_pairs(settings.pairs, settings.columns, **how))
        elif self._presets:
            self._traits = are_traits(self._presets, self._own, asks)
            self.given_attribute = self._of_presets(())
        elif asks:
            raise CausalEditError(
                "Targets and a system prompt ask for a decision. Say what must not matter in it, as in --preset age, "
                "or give pairs."
            )

    def _of_presets(self, targets: Sequence[str]) -> Attribute:
        if self._traits:
            return combined(self._presets, self.settings.exclude, self._own, targets, bool(self.system))
        return load_preset(self._presets[0], self.settings.exclude, self._own)

    def targets(self, output: str) -> Sequence[str]:
        """For a head with this output, if it is to be asked for a decision."""
        return (self.settings.targets or _YES_OR_NO) if output == "words" and (self._traits or self.system) else ()

    def attribute(self, output: str) -> Attribute:
        """The one that was asked for, or the default for a head with this output."""
        if self._traits and self.targets(output):
            with warnings.catch_warnings(action="ignore", category=CausalEditWarning):  # they were given at the start
                return self._of_presets(self.targets(output))
        return self.given_attribute or load_preset(default_preset(output), self.settings.exclude)
