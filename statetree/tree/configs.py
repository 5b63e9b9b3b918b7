"""Namespaces, pydantic models and OmegaConf configs as nodes, without importing their libraries."""

import copy
import sys
from argparse import Namespace
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, get_args

Fields = dict[Hashable, Any]

NAMESPACES = (Namespace, SimpleNamespace)
OMEGACONF = ("DictConfig", "ListConfig", "TupleConfig")


@dataclass(frozen=True)
class Config:
    """How one family of classes is taken apart and put together."""

    children: Callable[[Any], Fields]
    fill: Callable[[Any, Fields], Any]  # gives the node itself, unless that is immutable
    rebuild: Callable[[Any, Fields], Any]
    make: Callable[[Any, Fields], Any]  # from the class; None if the fields are not its own
    is_open: Callable[[Any], bool] = lambda _: True  # whether it takes any keys, as a dict does


def _config_of(kind: type) -> Config | None:
    if issubclass(kind, NAMESPACES) and not is_dataclass(kind):
        return _NAMESPACE
    for base in kind.__mro__:
        library = str(base.__module__).partition(".")[0]
        if (library, base.__name__) == ("pydantic", "BaseModel"):
            return _PYDANTIC
        if library == "omegaconf" and base.__name__ in OMEGACONF:
            return _OMEGACONF
    return None


config_of: Callable[[type], Config | None] = lru_cache(maxsize=1024)(_config_of)


def omegaconf_class(name: object) -> type[Any] | None:
    """The container of OmegaConf that is called `name`, if the program has imported that."""
    return getattr(sys.modules.get("omegaconf"), str(name), None) if name in OMEGACONF else None


def field_classes(kind: type) -> Iterator[type]:
    """The classes that the fields of a pydantic model are annotated with, at any depth."""
    pending: list[Any] = [kind]
    seen: set[int] = set()
    while pending:
        if id(each := pending.pop()) not in seen:
            seen.add(id(each))
            pending += get_args(each)
            if isinstance(each, type):
                yield each
                if config_of(each) is _PYDANTIC:
                    pending += [field.annotation for field in _declared(each).values()]


def _fill_namespace(node: Any, new: Fields) -> Any:
    vars(node).clear()
    vars(node).update(new)
    return node


_NAMESPACE = Config(
    lambda node: dict(vars(node)),
    _fill_namespace,
    lambda node, new: _fill_namespace(copy.copy(node), new),
    lambda kind, new: _fill_namespace(kind.__new__(kind), new),
)


def _declared(kind: Any) -> dict[str, Any]:
    return dict(kind.model_fields if hasattr(kind, "model_fields") else kind.__fields__)


def _setting(kind: Any, name: str) -> Any:
    if hasattr(kind, "model_config"):
        return kind.model_config.get(name)
    return getattr(kind.__config__, name, None)  # pydantic 1


def _model_fields(model: Any) -> Fields:
    declared = _declared(type(model))
    is_old = not hasattr(type(model), "model_fields")  # pydantic 1 has extra fields among these
    fields: Fields = {k: v for k, v in vars(model).items() if is_old or k in declared}
    for name in ("__pydantic_extra__", "__pydantic_private__"):
        fields |= getattr(model, name, None) or {}
    return fields


def _set_fields(model: Any, new: Fields) -> Any:
    """Validators do not run: the values have been through them, and a second pass may differ."""
    declared, old = _declared(type(model)), _model_fields(model)
    extra = getattr(model, "__pydantic_extra__", None)
    given = model.model_fields_set if hasattr(type(model), "model_fields") else model.__fields_set__
    vars(model).clear()  # with what cached properties have left there
    if extra:
        extra.clear()
    for name, value in new.items():
        if name in type(model).__private_attributes__ and hasattr(model, "__pydantic_private__"):
            model.__pydantic_private__[name] = value
            continue
        (vars(model) if name in declared or extra is None else extra)[str(name)] = value
        if type(value) not in (bool, int, float, str, type(None)) or old.get(name, ...) != value:
            given.add(name)
    return model


def _rebuild_model(model: Any, new: Fields) -> Any:
    return _set_fields(copy.copy(model) if hasattr(model, "model_copy") else model.copy(), new)


def _make_model(kind: Any, new: Fields) -> Any:
    declared = _declared(kind).keys()
    others = new.keys() - declared - kind.__private_attributes__.keys()
    if declared - new.keys() or (others and _setting(kind, "extra") != "allow"):
        return None
    construct = kind.model_construct if hasattr(kind, "model_construct") else kind.construct
    return _set_fields(construct(**{name: new[name] for name in declared}), new)


_PYDANTIC = Config(
    _model_fields,
    lambda model, new: (_rebuild_model if _setting(type(model), "frozen") else _set_fields)(
        model, new
    ),
    _rebuild_model,
    _make_model,
    lambda model: _setting(type(model), "extra") == "allow",
)


def _contents(config: Any) -> Fields:
    """Interpolations stay as they are written, unless they may point outside what is saved."""
    library = sys.modules["omegaconf"]
    found = library.OmegaConf.to_container(config)
    if config._get_parent() is not None:
        with suppress(library.errors.OmegaConfBaseException):
            found = library.OmegaConf.to_container(config, resolve=True)
    return found if isinstance(found, dict) else dict(enumerate(found or ()))


def _make_config(kind: type, new: Fields) -> Any:
    library = sys.modules["omegaconf"]
    if issubclass(kind, library.DictConfig):
        return kind(new, flags={"allow_objects": True})
    return kind(list(new.values()), flags={"allow_objects": True})


def _fill_config(config: Any, new: Fields) -> Any:
    """Its flags, and the types of a structured config, stay as they are."""
    library = sys.modules["omegaconf"]
    if not isinstance(config, library.DictConfig | library.ListConfig):
        return _make_config(type(config), new)
    old = library.OmegaConf.to_container(config)
    with library.flag_override(config, ["readonly", "struct"], False):
        if isinstance(config, library.ListConfig):
            config.clear()
            config.extend(list(new.values()))
            return config
        for key in old.keys() - new.keys():
            del config[key]
        for key, value in new.items():
            if type(value) is dict and type(old.get(key)) is dict:
                _fill_config(config[key], value)
            else:
                config[key] = value
    return config


_OMEGACONF = Config(
    _contents, _fill_config, lambda config, new: _make_config(type(config), new), _make_config
)
