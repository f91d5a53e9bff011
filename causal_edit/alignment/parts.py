"""Part of an activation: some neurons, some heads, a subspace, or features under any encoder and decoder."""

import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from causal_edit.alignment.interchanges import WHOLE, Projection, projection
from causal_edit.engine.runner import Runner
from causal_edit.errors import CausalEditError, first_line
from causal_edit.sites import WITH_HEADS, Site, head_count
from causal_edit.tensors import as_tensor, frozen

_FEATURE_FORMS = (
    "features is an object with encode and decode, one with transform and inverse_transform, or a pair "
    "(encoder, decoder) of functions or of matrices [d, k] and [k, d]."
)


def as_indices(given: Any, count: int, what: str) -> list[int]:
    """One number, several, or a boolean mask."""
    given = given.tolist() if hasattr(given, "tolist") else given
    items = list(given) if isinstance(given, Iterable) else [given]
    if len(items) == count and all(isinstance(item, bool) for item in items):
        items = [at for at, chosen in enumerate(items) if chosen]
    if not items or not all(isinstance(item, numbers.Integral) and 0 <= int(item) < count for item in items):
        raise CausalEditError(f"The {what} are numbered 0 to {count - 1}. Choose at least one, not {str(given)[:60]}.")
    return list(dict.fromkeys(map(int, items)))


def chosen_heads(runner: Runner, site: Site, heads: Any) -> list[int]:
    if site.component not in WITH_HEADS or site.head is not None:
        raise CausalEditError(
            f"heads= picks among the heads of Site(layer, 'heads'), or of {', '.join(WITH_HEADS[1:])}. "
            f"The site {site} has none to pick from."
        )
    return as_indices(heads, head_count(runner.locate(site), site), f"heads at {site}")


def chosen_columns(runner: Runner, site: Site, width: int, neurons: Any, heads: Any) -> list[int] | None:
    if heads is None:
        return None if neurons is None else as_indices(neurons, width, f"neurons at {site}")
    chosen = chosen_heads(runner, site, heads)
    each = width // head_count(runner.locate(site), site)
    return [head * each + offset for head in chosen for offset in range(each)]


def check_choice(site: Site, neurons: Any, heads: Any, subspace: Any, features: Any = None) -> None:
    if sum(choice is not None for choice in (neurons, heads, subspace)) > 1:
        raise CausalEditError("Give only one of neurons, heads and subspace.")
    if features is not None and (heads is not None or subspace is not None):
        raise CausalEditError("Pick among the features with neurons=. For one head's, give the site a head.")
    if site.component == "pattern" and any(choice is not None for choice in (neurons, subspace, features)):
        raise CausalEditError("An attention pattern has no fixed width, so only heads= can pick part of it.")


def chosen_part(runner: Runner, site: Site, width: int, neurons: Any, heads: Any, subspace: Any) -> Projection:
    check_choice(site, neurons, heads, subspace)
    if (columns := chosen_columns(runner, site, width, neurons, heads)) is not None:
        return projection(nn.functional.one_hot(torch.tensor(columns), width).T.float().contiguous())
    if subspace is None:
        return WHOLE
    basis = frozen(as_tensor(subspace, "subspace"))
    basis = basis.unsqueeze(1) if basis.ndim == 1 else basis
    if basis.ndim != 2 or len(basis) != width:
        advice = "Transpose it." if basis.ndim == 2 and basis.shape[1] == width else "Use one made at this site."
        raise CausalEditError(f"A subspace at {site} is a [{width}, k] matrix, not {list(basis.shape)}. {advice}")
    if not torch.allclose(basis.T @ basis, torch.eye(basis.shape[1]), atol=1e-3):
        raise CausalEditError(
            "A subspace needs orthonormal columns. Try torch.linalg.qr, or features=(encoder, decoder) in interchange."
        )
    return projection(basis)


def _called(function: Callable[[Any], Any], rows: Tensor) -> Tensor:
    """A module gets its own dtype and device, and a function that cannot take a tensor gets an array."""
    owner = getattr(function, "__self__", function)
    weight = next(owner.parameters(), None) if isinstance(owner, nn.Module) else None
    given = rows.clone() if weight is None or not weight.is_floating_point() else rows.to(weight, copy=True)
    try:
        try:
            result = function(given)
        except (TypeError, AttributeError):
            result = function(rows.cpu().numpy().copy())
    except (TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise CausalEditError(
            f"The features' encoder or decoder failed on rows of the shape {list(rows.shape)}: {first_line(error)}. "
            "Use features that were made at this site."
        ) from error
    if not isinstance(result, Tensor | np.ndarray) or result.ndim != 2 or len(result) != len(rows):
        raise CausalEditError("An encoder or a decoder must turn [n, width] into one dense [n, width] tensor or array.")
    return as_tensor(result, "features").to(rows)


def _as_function(given: Any) -> Callable[[Any], Any]:
    if callable(given):
        return given
    matrix = as_tensor(given, "An encoder or a decoder that is no function")
    return lambda rows: rows @ matrix.to(rows)


@dataclass(frozen=True)
class Features:
    """Any encoder and decoder of rows [n, d], and which of the features count."""

    encoder: Callable[[Any], Any]
    decoder: Callable[[Any], Any]
    chosen: Any = None

    @classmethod
    def of(cls, given: Any, chosen: Any) -> "Features":
        if hasattr(given, "encode") and hasattr(given, "decode"):
            return cls(given.encode, given.decode, chosen)
        if hasattr(given, "transform") and hasattr(given, "inverse_transform"):
            return cls(
                lambda rows: given.transform(rows.cpu().numpy()),
                lambda rows: given.inverse_transform(rows.cpu().numpy()),
                chosen,
            )
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise CausalEditError(_FEATURE_FORMS)
        return cls(_as_function(given[0]), _as_function(given[1]), chosen)

    def _columns(self, codes: Tensor) -> list[int] | slice:
        return slice(None) if self.chosen is None else as_indices(self.chosen, codes.shape[1], "features")

    def read(self, hidden: Tensor) -> Tensor:
        codes = _called(self.encoder, hidden.flatten(0, -2).float())
        return codes[:, self._columns(codes)].unflatten(0, hidden.shape[:-1])

    def swapped(self, base: Tensor, source: Tensor) -> Tensor:
        """base + decode(mixed) - decode(encode(base)), so whatever the decoder misses stays as it is in the base."""
        theirs, own = (replace(self, chosen=None).read(rows) for rows in (source, base))
        mixed, columns = own.clone(), self._columns(own)
        mixed[:, columns] = theirs[:, columns]
        change = _called(self.decoder, mixed) - _called(self.decoder, own)
        if change.shape != base.shape:
            raise CausalEditError(f"The decoder gives width {change.shape[1]}, but the site has {base.shape[1]}.")
        return base + change
