"""What an audit's figures leave out, for its report to say."""

import warnings
from collections.abc import Sequence

from causal_edit.auditing.config import AuditConfig
from causal_edit.auditing.equality import EqualityProbe
from causal_edit.auditing.probe import Probe
from causal_edit.auditing.results import Omitted
from causal_edit.errors import CausalEditWarning
from causal_edit.inputs.experiment import Experiment
from causal_edit.inputs.labels import LABEL
from causal_edit.tables.table import LeftOut, warn_of

_UNREACHED = "the swap did not reach the model (it is past the model's length, or the tokenizer drops it)"


def _in_order(places: Sequence[str]) -> list[str]:
    return sorted(set(places), key=lambda place: (len(place), place))


def _notes(experiment: Experiment, cut: Sequence[str]) -> list[str]:
    data, notes = experiment.data, []
    if untested := experiment.attribute.untested if data.has_swaps else ():
        notes.append(f"No text states the {' or '.join(untested)}, so that was not tested.")
        warnings.warn(notes[-1], CausalEditWarning, stacklevel=2)
    if cut:
        length = getattr(experiment.head.model, "max_seq_length", None) or experiment.head.limit
        notes.append(f"{len(cut):,} text(s) were cut at the model's length of {length} tokens, as in serving.")
        message = f"{cut[0]}: the text is past the model's length of {length} tokens. {notes[-1]}"
        warnings.warn(message, CausalEditWarning, stacklevel=2)
    if data.repeats:
        notes.append(f"{data.repeats:,} row(s) repeat another but for the person, and are swapped once.")
    for column in filter(None, [LABEL * experiment.has_labels, data.by]):
        if empty := sum(column not in row.given.cells for row in experiment.rows("test")):
            what = "label" if column == LABEL else "group"
            notes.append(f"{empty:,} row(s) have no {what}, and count in no figure that needs one.")
    return notes


def omissions(experiment: Experiment, probes: Sequence[Probe], config: AuditConfig) -> tuple[list[Omitted], list[str]]:
    """The texts that no swap counts, by reason, and sentences on the rest."""
    swapped = [probe.test for probe in probes if isinstance(probe, EqualityProbe)]
    unreached = [case.place for reader in swapped for case in reader.unreached]
    own = [LeftOut(place, _UNREACHED) for place in _in_order(unreached) if place]
    warn_of(own)
    every = [*experiment.data.left_out, *own, *[LeftOut("", _UNREACHED)] * unreached.count("")]
    omitted = []
    for reason in dict.fromkeys(each.reason for each in every):
        places = [each.place for each in every if each.reason == reason]
        omitted.append(Omitted(reason, len(places), [config.shown(place) for place in places if place]))
    readers = [*swapped, *(probe.as_given for probe in probes if probe.as_given)]
    return omitted, _notes(experiment, _in_order([place for reader in readers for place in reader.cut]))
