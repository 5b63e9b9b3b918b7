"""Gives a live model the weights of a hub folder, or of an adapter's, under its own names."""

import warnings
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from statetree.extend import Conversion, ModelState, Shape, first_few, without_wrappers

from .. import names
from . import adapters, configs, rules
from .models import has_adapters, hollow, outermost
from .versions import Unsupported, is_too_old

# Where PEFT's layers keep the module that they have replaced.
_PEFT_WRAPPERS = "base_layer", "original_module"


@dataclass(frozen=True)
class HubConversion(Conversion):
    """`prefixes` has, for each model, the prefix rules that its export is to undo."""

    prefixes: dict[Any, list[str]] = field(default_factory=dict)


def convert(
    tree: names.Modules, state: ModelState, saved: Mapping[Hashable, Any], skipped: Collection[Any]
) -> HubConversion:
    """`saved` for the modules `tree`, whose entries are `state`."""
    found = HubConversion(dict(saved))
    for prefix, model in outermost(tree, with_peft=True).items():
        if isinstance(saved, ModelState):  # which has the model's own names
            found.prefixes[model] = configs.saved_prefixes(saved, prefix)
            continue
        if has_adapters(model):
            _adapter(found, model, prefix, state, skipped)
        inside = outermost([each for each in tree if each[0].startswith(prefix)], with_peft=False)
        for start, base in list(inside.items())[:1]:
            # Each name of the model as it is without PEFT, with the name that it has here.
            wrappers = _PEFT_WRAPPERS if has_adapters(model) else ()
            own = {without_wrappers(k[len(start) :], wrappers): k for k in _under(state, start)}
            _weights(found, base, prefix, own, state, skipped)
    return found


def _under(entries: Mapping[Any, Any], prefix: str) -> list[str]:
    return [key for key in entries if isinstance(key, str) and key.startswith(prefix)]


def _adapter(
    found: Conversion, model: Any, prefix: str, state: ModelState, skipped: Collection[Any]
) -> None:
    """An adapter's file has no adapter's name in its keys. It goes into the active one."""
    odd = [key for key in _under(found.entries, prefix) if key not in state and key not in skipped]
    if not odd:
        return
    in_file = adapters.active_names(model)
    for key in odd:
        name = in_file.get(key[len(prefix) :])
        if name is not None and prefix + name not in found.entries:
            found.entries[prefix + name], found.renamed[key] = found.entries.pop(key), prefix + name


def _weights(
    found: HubConversion,
    model: Any,
    prefix: str,
    own: Mapping[str, str],
    state: ModelState,
    skipped: Collection[Any],
) -> None:
    keys = {key[len(prefix) :]: key for key in _under(found.entries, prefix)}
    keys = {short: key for short, key in keys.items() if short in own or key not in state}
    saved = {short: found.entries[key] for short, key in keys.items()}
    shapes = {short: _shape(state[name]) for short, name in own.items()}
    fitting = {short for short, entry in saved.items() if shapes.get(short) == _shape(entry)}
    left = {short for short, key in keys.items() if key in skipped}
    try:
        made = rules.from_hub(hollow(model), saved, shapes, left)
    except Unsupported as error:
        if saved.keys() <= fitting | left:
            return
        if not is_too_old():
            raise
        return warnings.warn(f"{error} The saved names are taken as they are.", stacklevel=2)
    entries, renamed = made.entries, made.renamed
    if made.is_hubs:
        found.prefixes[model] = made.prefixes
    else:  # a state dict of the model itself, which must not be converted a second time
        same = {short: saved[short] for short in fitting - left}
        if changed := sorted(k for k, entry in same.items() if entries.get(k) is not entry):
            warnings.warn(
                "The source has the model's own names and shapes, so it is loaded as it is, though "
                f"from_pretrained would convert {first_few(changed, 4)}.",
                stacklevel=2,
            )
        entries, renamed = {k: x for k, x in entries.items() if k in saved} | same, {}
    for short, (other, entry) in made.ties.items():
        if short in saved or (other in own and state[own[other]] is state[own[short]]):
            continue
        entries[short] = entry  # as for the last stage of a pipeline, which has no embedding
        if other in own and own[short] not in skipped:
            warnings.warn(
                f"The config ties {short} to {other}, but in this model they are separate, as "
                "after to_empty(). Both get the saved values. To train them as one, call "
                "tie_weights().",
                stacklevel=2,
            )
    for short in keys.keys() - made.rest.keys():
        del found.entries[keys[short]]
    found.entries.update({own.get(short, prefix + short): x for short, x in entries.items()})
    found.renamed.update(
        {keys[k]: own[name] for k, name in renamed.items() if keys[k] != own[name]}
    )


def _shape(entry: Any) -> Shape:
    try:
        return tuple(entry.shape)
    except (AttributeError, RuntimeError):  # extra state, or the parameter of a lazy module
        return ()
