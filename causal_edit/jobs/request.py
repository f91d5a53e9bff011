"""`Request`: settings, with the files that they name read and checked before any model is needed."""

from pathlib import Path

from causal_edit.attributes.attribute import Attribute
from causal_edit.attributes.frames import OwnFrames, frames_from
from causal_edit.attributes.pairs import PairsAttribute
from causal_edit.attributes.preset_file import default_preset
from causal_edit.attributes.presets import load_preset
from causal_edit.jobs.settings import Settings
from causal_edit.tables.pairs import read_pairs
from causal_edit.tables.texts import read_documents, read_texts
from causal_edit.tables.winogender import read_winogender

_PRESET_FOR_CASES = "names"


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
        if settings.pairs is not None:
            self.given_attribute = PairsAttribute(read_pairs(settings.pairs, settings.columns, **how))
        elif settings.cases is not None:
            table = read_documents(settings.cases, **how)
            own = OwnFrames(frames_from(table), Path(table.source).name, all_tested=not fitting)
            self.given_attribute = load_preset(str(settings.preset or _PRESET_FOR_CASES), settings.exclude, own)
        elif settings.preset is not None:
            self.given_attribute = load_preset(str(settings.preset), settings.exclude)

    def attribute(self, output: str) -> Attribute:
        """The one that was asked for, or the default for a head with this output."""
        return self.given_attribute or load_preset(default_preset(output), self.settings.exclude)
