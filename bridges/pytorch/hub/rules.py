"""Between the hub's layout of a model's weights and the model's own, by transformers' rules.

The rules rename weights, and stack, split or transpose some. They run here on lazy tensors, so
nothing is read, and a rank later reads only what its own shard is made of.
"""

import copy
from collections.abc import Collection, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from statetree.extend import Box, Opaque, Shape, Source, as_source, has_data, is_array

from .lazy import LazyTensor, array_of
from .versions import internals

_PURPOSE = "convert between the hub's names and a model's"


class Converted(NamedTuple):
    """Saved entries, as `from_pretrained` would give them to a model."""

    entries: dict[str, Any]  # by the model's names
    renamed: dict[str, str]  # the saved names whose values stay as they are, with the model's
    rest: dict[str, Any]  # what the model has no place for, and does not say to ignore
    ties: dict[str, tuple[str, Any]]  # the names left out for a tie: the saved name, and its entry
    prefixes: list[str]  # the rules that were used to add or remove a prefix
    is_hubs: bool  # whether any saved name was the hub's and not the model's


def from_hub(
    model: Any, saved: Mapping[str, Any], shapes: Mapping[str, Shape], skipped: Collection[str] = ()
) -> Converted:
    """Convert `saved` for `model`, which has `shapes`. The `skipped` names go into the rest."""
    with internals(_PURPOSE):
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        by_pattern: dict[Any, Any] = {p: rule for rule in converters for p in rule.source_patterns}
        target = model.base_model_prefix, dict(shapes)
        # For each name of the model, the saved names that it is made of, each with its pattern.
        parts: dict[str, dict[str, str | None]] = {}
        unplaced = {}
        for key in sorted(saved, key=loading.dot_natural_key):  # which orders the experts
            name, pattern = loading.rename_source_key(key, renamings, converters, *target)
            if name not in shapes and key in shapes:
                name, pattern = loading.rename_source_key(key, [], [], *target)
            if name not in shapes:
                unplaced[key] = name
            elif key not in skipped:
                parts.setdefault(name, {})[key] = pattern
        report = SimpleNamespace(missing_keys=set(), unexpected_keys=set(unplaced.values()))
        model._adjust_missing_and_unexpected_keys(report)
        kept = {key for key, name in unplaced.items() if name in report.unexpected_keys}
        tied = dict(getattr(model, "all_tied_weights_keys", {}))
        prefixes = prefix_rules(rule for rule in rules if rule.was_used())

    entries: dict[str, Any] = {}
    renamed = {}
    for name, patterns in parts.items():
        (key, pattern), *others = patterns.items()
        if None not in patterns.values():
            made = _apply(by_pattern[pattern], model, name, patterns, saved)
        elif others:
            made = {name: Opaque("tensor", f"it is saved twice, as {key} and {others[0][0]}")}
        else:
            made, renamed[key] = {name: saved[key]}, name
        for twice in made.keys() & entries.keys():
            made[twice] = Opaque("tensor", f"it is saved twice, once as {key}")
        entries |= made
    rest = {key: entry for key, entry in saved.items() if key in kept or key in skipped}
    is_hubs = any(key not in shapes for patterns in parts.values() for key in patterns)
    known = {name: saved[key] for key, name in unplaced.items()} | entries
    pairs = [*tied.items(), *((b, a) for a, b in tied.items())]
    ties = {a: (b, known[b]) for a, b in pairs if a in shapes and a not in known and b in known}
    return Converted(entries, renamed, rest, ties, prefixes, is_hubs)


def _apply(
    rule: Any, model: Any, name: str, patterns: Mapping[str, str | None], saved: Mapping[str, Any]
) -> dict[str, Any]:
    """What `rule` makes of some saved arrays; if it fails, a leaf that says why in a mismatch."""
    rule = copy.deepcopy(rule)  # it collects its inputs
    with internals(_PURPOSE):
        add, convert = rule.add_tensor, rule.convert
    try:
        with torch.inference_mode(False):  # in which operators would come undecomposed
            for key, pattern in patterns.items():
                add(name, key, pattern, LazyTensor(_whole(key, saved[key])))
            made = convert(name, model=model, config=model.config)
        return {k: array_of(x[0] if isinstance(x, list) else x) for k, x in made.items()}
    except Exception as error:
        why = f"transformers' {rule.operations} failed on {next(iter(patterns))}: {error}"
        return {name: Opaque("tensor", why)}


def _whole(name: str, entry: Any) -> Source:
    if not (is_array(entry) and has_data(entry)):
        raise ValueError(f"{name} is no array with data")
    source = as_source(entry)
    if source.spec.size and source.lacks(Box.whole(source.spec.shape)):
        raise ValueError(f"this rank holds only a part of {name}")
    return source


def to_hub(
    model: Any, arrays: Mapping[str, Source], prefixes: Collection[str]
) -> dict[str, Source]:
    """`arrays` as `save_pretrained` would write them. This changes `model`.

    `prefixes` names the rules that changed a prefix when the model was loaded, since its own names
    do not tell whether the hub's had one.
    """
    with internals(_PURPOSE), torch.inference_mode(False):
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import revert_weight_conversion

        rules = get_model_conversion_mapping(model, add_legacy=False)
        model._weight_conversions = [r for r in rules if set(prefix_rules([r])) <= set(prefixes)]
        made = revert_weight_conversion(model, {k: LazyTensor(x) for k, x in arrays.items()})
    return {name: array_of(tensor) for name, tensor in made.items()}


def prefix_rules(rules: Iterable[Any]) -> list[str]:
    """A name for each of `rules` that adds or removes a prefix."""
    return [
        f"{rule.scope_prefix or ''}:{rule.source_patterns[0]}"
        for rule in rules
        if type(rule).__name__ == "PrefixChange"
    ]
