"""A model's arrays in the hub's layout, worked out from its config alone."""

import json
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from statetree.extend import (
    EditedArray,
    MismatchError,
    Source,
    StateTreeError,
    first_few,
    needs_extra,
)

from . import rules
from .versions import installed, internals

# Takes a name of the model, and whether its array may be cast. None if that is no array.
Arrays = Callable[[str, bool], Source | None]


def in_hub_layout(
    config: Mapping[str, Any],
    saved: Collection[str],
    array: Arrays,
    prefixes: Collection[str] | None,
) -> dict[str, Source]:
    """What `save_pretrained` would write for the `saved` names.

    `prefixes` is None unless these are known to be the model's own, rather than the hub's.
    """
    model = _on_meta(config)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    with internals("export a model"):
        exact = [re.compile(p.replace("*", ".*")) for p in model._keep_in_fp32_modules_strict or ()]
        ties, unsaved = dict(model.all_tied_weights_keys), model._keys_to_ignore_on_save or ()
    found = {name: array(name, not any(p.search(name) for p in exact)) for name in saved}
    arrays = {name: source for name, source in found.items() if source is not None}
    if prefixes is None:
        made = rules.from_hub(model, arrays, shapes)
        arrays, prefixes = made.entries | made.rest if made.is_hubs else arrays, made.prefixes
    for tied, original in ties.items():
        if tied in arrays and arrays.setdefault(original, arrays[tied]) is arrays[tied]:
            del arrays[tied]
    arrays = {name: source for name, source in arrays.items() if name not in unsaved}
    _require_fit(type(model).__name__, arrays, shapes, {*ties, *unsaved})
    own: dict[str, Source] = {k: EditedArray(x, x.kind) for k, x in arrays.items() if k in shapes}
    if extra := [name for name in found if found[name] is None] + sorted(arrays.keys() - own):
        text = f"{type(model).__name__} has no place for these, so they are left out"
        warnings.warn(f"{text}: {first_few(extra, 8)}.", stacklevel=2)

    # Not every rule can be reversed, and from_pretrained would fill a gap with random values.
    result = rules.to_hub(model, own, prefixes)
    if _loads_back(model, result, own, shapes):
        return result
    if not _loads_back(model, own, own, shapes):
        raise StateTreeError(
            f"transformers {installed()} would not load what its rules for {type(model).__name__} "
            'give, so nothing was exported. to="safetensors" keeps the model\'s own names.'
        )
    warnings.warn(
        f"transformers {installed()} cannot reverse its rules for {type(model).__name__}, so the "
        "export has the model's own names. from_pretrained loads those too.",
        stacklevel=2,
    )
    return own


def _on_meta(settings: Mapping[str, Any]) -> Any:
    with needs_extra("transformers"):
        import transformers

    name = (settings.get("architectures") or [None])[0]
    kind: Any = getattr(transformers, name, None) if isinstance(name, str) else None
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise StateTreeError(
            f'The config\'s "architectures" must name a model class of transformers {installed()}, '
            f'such as ["LlamaForCausalLM"], and is {settings.get("architectures")!r}.'
        )
    with internals("export a model"), TemporaryDirectory() as folder:
        # Only from a file does transformers take its own spelling of infinity.
        (file := Path(folder, "config.json")).write_text(json.dumps(_without_kernels(settings)))
        config = kind.config_class.from_json_file(file)
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            return kind._from_config(config, attn_implementation="eager")


def _without_kernels(settings: Any) -> Any:
    """A config may name kernels, which transformers would download and run."""
    if not isinstance(settings, dict):
        return settings
    kept = (key for key in settings if not re.search("(attn|experts)_implementation", key))
    return {key: _without_kernels(settings[key]) for key in kept}


def _require_fit(
    kind: str, arrays: Mapping[str, Any], shapes: Mapping[str, Any], optional: Collection[str]
) -> None:
    missing = [name for name in shapes if name not in arrays and name not in optional]
    misshapen = {
        name: f"saved {getattr(entry, 'spec', entry)}, wanted {list(shapes[name])}"
        for name, entry in arrays.items()
        if name in shapes and not (isinstance(entry, Source) and entry.spec.shape == shapes[name])
    }
    if missing or misshapen:
        rows = [f"{name} ({why})" for name, why in misshapen.items()]
        rows += [f"{name} (not saved as an array)" for name in missing]
        raise MismatchError(
            f"The source is not a whole {kind} of its config, so nothing was exported: "
            f"{first_few(rows, 8)}. If it holds only some weights, add the others with "
            "statetree.tree.merge.",
            missing,
            (),
            misshapen,
        )


def _loads_back(
    model: Any, written: Mapping[str, Source], own: Mapping[str, Source], shapes: Mapping[str, Any]
) -> bool:
    """Whether `written` gives each of `own` in its shape, and none in the place of another."""
    back, places = rules.from_hub(model, written, shapes).entries, {id(own[k]): k for k in own}
    return back.keys() == own.keys() and all(
        isinstance(entry, Source)
        and entry.spec.shape == shapes[name]
        and places.get(id(entry), name) == name
        for name, entry in back.items()
    )
