"""Matches models and other live objects with a source."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..arrays.kinds import kind_of
from ..arrays.local import as_source, is_array
from ..live.protocol import Live, LiveModel, SelfMatching, Upgrades
from ..sharding.ranks import ByRank, PerRank
from ..tree.flat_optimizers import is_flat_optimizer, own_part
from ..tree.names import is_optimizer, with_names
from ..tree.nodes import Children, children, is_keyed, keyed_like
from ..tree.paths import Path, Selection, shown
from ..tree.states import Group, ModelState, ObjectState, State
from ..tree.wrappers import match_keys, match_versions
from .borrow import borrower, may_refuse, protect_skipped
from .match_arrays import match_array
from .match_ranks import FIRST_DP_KEY, dp_part, own_value
from .steps import ABSENT, CapturedModel, Keep, PutMatched, PutModel, PutObject, Step, Steps

if TYPE_CHECKING:
    from .match import Matcher

_NESTS = dict, Group, list


def match_live(matcher: "Matcher", target: Any, live: Live | None, source: Any, path: Path) -> Step:
    """`target` is a live object that was opened as `live`, or a captured model."""
    if isinstance(live, LiveModel) and not matcher.pure:
        matcher.maybe_meta.append((path, live))
    if live is not None and not matcher.pure:
        matcher.objects.append(live)
    if source is ABSENT:
        return matcher.missing(target, path)
    if live is not None and isinstance(live.state, ObjectState):
        return _object(matcher, target, live, source, path)
    if isinstance(live, SelfMatching):
        if (
            state := live.match(matcher, _upgraded_names(matcher, live, source, path), path)
        ) is None:
            return Keep(target)
        return state if matcher.pure else PutMatched(path, live, state, target)
    if not is_keyed(source):
        return matcher.other_type(target, source, path, "a model")
    if isinstance(live, LiveModel) and not matcher.pure:
        return _live_model(matcher, target, live, source, path)
    model: Any = target if live is None else live.state
    saved, _ = _saved_model(source, model)
    if isinstance(live, LiveModel):
        saved = _converted(matcher, live, source, saved, path)
    return _captured_model(matcher, model, saved, path)


def _captured_model(matcher: "Matcher", state: Any, saved: Children, path: Path) -> Step:
    steps = _entries(matcher, state, saved, Upgrades(), path)
    for name, leaf in () if matcher.pure else state.items():
        inner, leaf = (*path, name), state.members[name].leaf if name in state.members else leaf
        if is_array(leaf):
            matcher.maybe_meta.append((inner, leaf))
        is_extra = state.members and state.notes.get(name) == "extra"
        if is_extra and name in saved and inner in matcher.selection:
            why = "A captured model cannot hand extra state to its module; it is in the result only"
            matcher.warn(why, inner)
    return CapturedModel(state, steps, in_place=not matcher.pure)


def _live_model(matcher: "Matcher", target: Any, live: LiveModel, source: Any, path: Path) -> Step:
    state = live.state
    saved, versions = _saved_model(source, state)
    if (why := live.misfit(saved)) and matcher.selected(source, path):
        matcher.report.misshapen[shown(path)] = why
        return Keep(target)
    saved = _converted(matcher, live, source, saved, path)
    adapted = _adapted(matcher, live, saved, versions or {}, path)
    if versions is None:  # as good as new, but for the modules that had to upgrade their entries
        old = {name.rpartition(".")[0] for name in adapted.names}
        versions = {k: v for k, v in state.meta.get("versions", {}).items() if k not in old}
    _note_renamed(matcher, adapted.renamed, path)
    steps = _entries(matcher, state, saved, adapted, path)
    restored = {
        name: step
        for name, step in steps.items()
        if name in saved and matcher.selected(saved[name], (*path, name))
    }
    matcher.models.append(PutModel(path, target, live, restored, versions, adapted))
    return matcher.models[-1]


def _saved_model(source: Any, state: ModelState) -> tuple[Children, Mapping[str, Any] | None]:
    """The entries of `source` by canonical name, and its modules' versions if it has them."""
    saved, versions = children(source) or {}, _versions(source)
    if isinstance(source, ModelState):
        return saved, versions
    versions = versions and match_versions(versions, state.meta.get("versions", {}))
    saved = _dotted(saved, state)
    names = match_keys(saved, state)
    return {names[key]: entry for key, entry in saved.items()}, versions


def _converted(
    matcher: "Matcher", live: LiveModel, source: Any, saved: Children, path: Path
) -> Children:
    """`saved` in the model's own layout. `only` goes by the model's names, and `skip` by both."""
    # A selection of its own, since a glob of `only` that matches a saved name has not been used.
    skips = Selection(skip=matcher.selection.skipped)
    skipped = {name for name in (*saved, *live.state) if (*path, name) not in skips}
    conversion = live.convert(source if isinstance(source, ModelState) else saved, skipped)
    _note_renamed(matcher, conversion.renamed, path)
    return conversion.entries


def _note_renamed(matcher: "Matcher", renamed: Mapping[str, str], path: Path) -> None:
    for before, now in renamed.items():  # an optimizer of several models adds their keys
        matcher.renamed |= {before: now} | {f"{key}.{before}": f"{key}.{now}" for key in path[-1:]}


def _dotted(saved: Children, state: ModelState) -> Children:
    """Dicts that are nested as the modules are, as JAX keeps parameters, under dotted names."""
    nested = [key for key, entry in saved.items() if key not in state and type(entry) in _NESTS]
    if not nested:
        return saved
    modules = {n[:i] for n in map(str, state) for i, char in enumerate(n) if char == "."}
    found = dict(saved)
    for name in nested:  # which grows
        below = {f"{name}.{key}": entry for key, entry in (children(found[name]) or {}).items()}
        if str(name) in modules and below and found.keys().isdisjoint(below):
            del found[name]
            found.update(below.items())
            nested += [k for k, entry in below.items() if k not in state and type(entry) in _NESTS]
    return found


def _versions(source: Any) -> Mapping[str, Any] | None:
    found = source.meta.get("versions") if isinstance(source, State) else None
    return found or (getattr(source, "_metadata", None) if type(source) is OrderedDict else None)


def _entries(
    matcher: "Matcher", state: ModelState, saved: Children, adapted: Upgrades, path: Path
) -> Steps:
    steps: Steps = {}
    for name, leaf in state.items():
        if name in adapted.names:
            continue
        inner, entry = (*path, name), saved.get(name, ABSENT)
        if state.notes.get(name) == "extra":  # its module decides what fits
            steps[name] = (
                matcher.missing(leaf, inner)
                if entry is ABSENT
                else matcher.replace(leaf, entry, inner)
            )
            continue
        if name in state.members and not matcher.pure:
            leaf = state.members[name].leaf
        if not is_array(leaf):
            steps[name] = matcher.match(leaf, entry, inner)
        elif (
            type(entry) in (ByRank, PerRank)
            and (entry := own_value(matcher, entry, inner)) is ABSENT
        ):
            steps[name] = Keep(leaf)
        else:
            steps[name] = match_array(matcher, leaf, entry, inner, True, kind_of(leaf))
    for name, entry in saved.items():
        if name in adapted.names:
            steps[name] = _upgraded(matcher, state, adapted.renamed.get(name), entry, (*path, name))
        elif name not in state:
            matcher.extra(entry, (*path, name))
    return steps


def _upgraded(
    matcher: "Matcher", state: ModelState, name: str | None, entry: Any, path: Path
) -> Step:
    """An entry for the model's loading code. If that only gives it `name`, it is read in place."""
    leaf = state.members[name].leaf if name in state.members else None
    if not is_array(leaf):
        return matcher.replace(ABSENT, entry, path)
    if (*path[:-1], name) not in matcher.selection:
        return Keep(leaf)
    return match_array(matcher, leaf, entry, path, True, kind_of(leaf))


def _upgraded_names(matcher: "Matcher", live: Live, source: Any, path: Path) -> Any:
    """A saved optimizer, under the names that its parameters have since their models upgraded."""
    if not (matcher.renamed and is_optimizer(source) and is_optimizer(live.state)):
        return source
    mine = {name for group in live.state["param_groups"] for name in group["params"]}
    names = {old: new for old, new in matcher.renamed.items() if new in mine and old not in mine}
    return with_names(source, lambda name: names.get(name, name), path) if names else source


def _adapted(
    matcher: "Matcher", live: LiveModel, saved: Children, versions: Mapping[str, Any], path: Path
) -> Upgrades:
    """The names that do not fit, but that the model upgrades by itself when it loads them."""
    state = live.state
    odd = [
        name
        for name, leaf in state.items()
        if name not in saved
        or (name in state.members and getattr(saved[name], "shape", leaf.shape) != leaf.shape)
    ]
    if not odd and len(saved) == len(state):
        return Upgrades()
    specs = {
        name: as_source(entry).spec if is_array(entry) else entry
        for name, entry in saved.items()
        if isinstance(name, str) and (*path, name) in matcher.selection
    }
    wanted = [name for name in odd if (*path, name) in matcher.selection]
    found = live.adapts(odd, specs, versions) if len(wanted) < len(odd) else None
    # A renamed entry can be skipped, but the loading code would compute any other regardless.
    if found and found.computed.issubset(wanted):
        return found
    return live.adapts(wanted, specs, versions)


def _object(matcher: "Matcher", target: Any, live: Live, source: Any, path: Path) -> Step:
    """An object is the judge of its own state, unless that was saved from another class."""
    state = live.state
    if not isinstance(source, ObjectState):
        if state.meta.get("boxed"):
            source = ObjectState({"value": source}, {"boxed": True})
        elif is_keyed(source):
            saved = keyed_like(state, dict(state), source, children(source) or {})
            facts = {"versions": v} if (v := _versions(source)) else {}
            if isinstance(source, Group) and "world_size" in source.meta:  # a loader's, under DCP
                facts["world_size"] = source.meta["world_size"]
            source = ObjectState(saved, facts)
        else:
            return matcher.other_type(target, source, path, f"the state of a {state.meta['class']}")
    if is_flat_optimizer(state) and is_flat_optimizer(source):
        source = source.with_children(own_part(source, state))  # the rest would be read whole
    if live.lends_arrays and not matcher.selection.everything:
        protect_skipped(matcher, state, path)
    if not matcher.selected(source, path):
        return Keep(target)
    if FIRST_DP_KEY in source and (source := dp_part(matcher, state, source, path)) is ABSENT:
        return Keep(target)
    if not matcher.pure and isinstance(source := live.resized(matcher, source), str):
        matcher.report.misshapen[shown(path)] = source
        return Keep(target)
    if why := _other_class(source, state) or live.misfit(source):
        matcher.report.misshapen[shown(path)] = why
        return Keep(target)
    meta = {key: value for key, value in source.meta.items() if key != "type"}
    if "type" in state.meta and matcher.pure:
        return matcher.replace(
            state, ObjectState(source, meta | {"type": state.meta["type"]}), path
        )
    before, borrowed = len(matcher.report.misshapen), len(matcher.borrowed)
    allocate = live.allocator(matcher, source, path)
    if live.lends_arrays and not matcher.pure:
        allocate = borrower(matcher, state, path, allocate)
    step = matcher.replace(state, ObjectState(source, meta), path, allocate)
    if len(matcher.report.misshapen) > before:
        del matcher.borrowed[borrowed:]
        for inner in [at for at in matcher.loaders if at[: len(path)] == path]:
            del matcher.loaders[inner]
        return Keep(target)  # half of an object's state would be worse than none
    if matcher.pure:
        return step
    matcher.loaders[path] = put = PutObject(path, live, step)
    if live.lends_arrays and may_refuse(matcher, state, source):
        matcher.report.early.append(shown(path))
    return put


def _other_class(saved: ObjectState, state: State) -> str | None:
    theirs, ours = saved.meta.get("class"), state.meta["class"]
    if theirs == ours or not saved or not state or saved.keys() == state.keys():
        return None
    if theirs is None and not state.keys().isdisjoint(saved):
        return None  # another library's file names no class
    return f"saved from a {theirs or 'dict'}, whose keys are not those of a {ours}"
