"""`Request`: settings, with the files that they name read and checked before any model is needed."""

from causal_edit.attributes.attribute import Attribute
from causal_edit.attributes.pairs import PairsAttribute
from causal_edit.attributes.preset_file import default_preset
from causal_edit.attributes.presets import Preset
from causal_edit.jobs.settings import Settings
from causal_edit.tables.pairs import read_pairs
from causal_edit.tables.texts import read_texts
from causal_edit.tables.winogender import read_winogender


class Request:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        how = {"sheet": settings.sheet, "encoding": settings.encoding}
        self.keep = [] if settings.keep is None else read_texts(settings.keep, **how)
        self.text = [] if settings.text is None else read_texts(settings.text, **how)
        self.schemas = [] if settings.winogender is None else read_winogender(settings.winogender, **how)
        self._attribute: Attribute | None = None
        if settings.pairs is not None:
            self._attribute = PairsAttribute(read_pairs(settings.pairs, settings.columns, **how))
        elif settings.preset is not None:
            self._attribute = Preset(str(settings.preset), settings.exclude)

    def attribute(self, output: str) -> Attribute:
        """The one that was asked for, or the default for a head with this output."""
        return self._attribute or Preset(default_preset(output), self.settings.exclude)
