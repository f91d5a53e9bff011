"""An audit's outputs, kept in a checkpoint folder batch by batch."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from causal_edit.batches import Batch, Run
from causal_edit.engine.sharing import SharedWork, digest
from causal_edit.files import PathLike
from causal_edit.inputs.experiment import Experiment
from causal_edit.patches.record import Patch, edits_digest

_LARGEST_KEPT = 2**18  # numbers; a whole vocabulary's logits would take gigabytes


class KeptOutputs:
    def __init__(self, experiment: Experiment, folder: PathLike | None) -> None:
        self._device = experiment.runner.device
        self._work = SharedWork(self._device, folder, experiment.identity) if folder is not None else None

    def under(self, patch: Patch | None) -> Callable[[Run], Run]:
        """Wraps the run of the model with this patch."""
        if self._work is None:
            return lambda run: run
        return lambda run: partial(self._output, run, edits_digest(patch.edits) if patch else "")

    def _output(self, run: Run, edits: str, batch: Batch) -> Tensor:
        assert self._work is not None
        given = [*batch.inputs.values(), batch.read, batch.vocabulary, *batch.options.values(), *batch.texts]
        checkpoint = self._work.checkpoint((edits, digest(*given)))
        assert checkpoint is not None
        if checkpoint.file.exists():
            return checkpoint.load().to(self._device)
        if (output := run(batch)).numel() <= _LARGEST_KEPT:
            checkpoint.save(output.clone())
        return output
