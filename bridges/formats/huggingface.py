"""Writes the folder that `from_pretrained` loads: a model's, or a PEFT adapter's."""

import json
import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from statetree.extend import (
    DType,
    EditedArray,
    MismatchError,
    Source,
    StateTreeError,
    dtype_name,
    first_few,
    needs_extra,
)

from . import safetensors, staging
from .files import File

CONFIG, GENERATION = "config.json", "generation_config.json"
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
# An export replaces both kinds, or `from_pretrained` would put an old adapter on a new model.
_WEIGHTS = f"{safetensors.FILES.pattern}|{ADAPTER}|{ADAPTER_CONFIG}"
COMPANIONS = re.compile(r"(\w+_)?config\.json|tokenizer.*")
_DTYPES = "float16", "bfloat16", "float32", "float64"

# Takes a name of the model, and whether its array may be cast. None if that is no array.
Arrays = Callable[[str, bool], Source | None]


class Contents(NamedTuple):
    """One folder of an export. `replaced` matches the files that an earlier export left there."""

    arrays: dict[str, Source]
    configs: dict[str, Any]  # by the names of their files
    replaced: str


def plan(
    model: Mapping[Any, Any], array: Arrays, dtype: DType | None, origin: str | None, path: Path
) -> dict[str, Contents]:
    """The folders for `model`, by their names in `path`. `origin` is where it was opened from."""
    if dtype is not None and dtype_name(dtype) not in _DTYPES:
        raise ValueError(f"from_pretrained takes {', '.join(_DTYPES)}, and not {dtype}.")
    facts = getattr(model, "meta", {}).get("huggingface", {})
    if "error" in facts:
        raise StateTreeError(f"The model's config could not be saved with it: {facts['error']}.")
    prefix = facts.get("prefix", "")
    saved = [k[len(prefix) :] for k in model if isinstance(k, str) and k.startswith(prefix)]
    if outside := [str(key) for key in model if not str(key).startswith(prefix)]:
        text = f"The export holds the Hugging Face model at {prefix[:-1]}, and leaves out"
        warnings.warn(f"{text}: {first_few(outside, 8)}.", stacklevel=2)

    def inner(name: str, may_cast: bool) -> Source | None:
        return array(prefix + name, may_cast) if prefix + name in model else None

    if "adapters" in facts:
        folders = _adapters(facts["adapters"], inner)
    else:
        folders = {"": _model(facts, saved, inner, origin, path)}
    for contents in folders.values():
        safetensors.check(contents.arrays)
        # `from_pretrained` knows no ties but its config's, so any other is stored under each name.
        contents.arrays.update({k: EditedArray(x, x.kind) for k, x in contents.arrays.items()})
    return folders


def _model(
    facts: Mapping[str, Any], saved: list[str], array: Arrays, origin: str | None, path: Path
) -> Contents:
    replaced = f"{_WEIGHTS}|{CONFIG}|{GENERATION}"
    texts = {CONFIG: facts.get("config"), GENERATION: facts.get("generation_config")}
    configs = {name: json.loads(text) for name, text in texts.items() if text}
    if not configs and origin is not None:
        configs = _configs_in(origin)
    if CONFIG not in configs:
        configs, replaced = _configs_in(str(path)), _WEIGHTS
    if CONFIG not in configs:
        raise StateTreeError(
            "The source has no config: it was not saved from one model of transformers. If it "
            "holds several, export one, as statetree.open(path)[key]. Otherwise put a config.json "
            f'with "architectures" in {path} first.'
        )
    config = configs[CONFIG]
    if config.get("quantization_config"):
        raise StateTreeError(
            "Exporting a quantized model to Hugging Face is not supported. Restore the checkpoint "
            "into the model, and call its save_pretrained."
        )
    if facts.get("custom"):
        arrays = {name: source for name in saved if (source := array(name, True)) is not None}
        if others := [name for name in saved if name not in arrays]:
            raise StateTreeError(f"safetensors holds only arrays, unlike {first_few(others, 8)}.")
        warnings.warn(
            f"{config['architectures'][0]} is not a class of transformers, so the export has the "
            "model's own names, and none of its code.",
            stacklevel=2,
        )
    else:
        with needs_extra("transformers"):
            from ..pytorch.hub.exporting import in_hub_layout

        prefixes = facts.get("prefix_rules", ()) if facts else None
        arrays = in_hub_layout(config, saved, array, prefixes)
    sizes: Counter[str] = Counter()
    for source in arrays.values():
        sizes[dtype_name(source.spec.dtype)] += source.spec.size
    # from_pretrained casts every weight to this, and a live config may not have followed `.to()`.
    _set_dtype(config, max(_DTYPES, key=sizes.__getitem__))
    return Contents(arrays, configs, replaced)


def _set_dtype(config: dict[str, Any], name: str) -> None:
    config.pop("torch_dtype", None)
    config["dtype"] = name
    for inner in config.values():
        if (
            isinstance(inner, dict)
            and "model_type" in inner
            and {"dtype", "torch_dtype"} & {*inner}
        ):
            _set_dtype(inner, name)


def _configs_in(folder: str) -> dict[str, Any]:
    found = {}
    for name in (CONFIG, GENERATION):
        if file := File.at(f"{folder}/{name}"):
            with file.parsing("its settings"):
                found[name] = dict(json.loads(file.whole()))
    return found


def _adapters(adapters: Mapping[str, Any], array: Arrays) -> dict[str, Contents]:
    """As PEFT does, this puts each adapter but "default" in a folder of its name."""
    folders, absent = {}, []
    for adapter, facts in adapters.items():
        if "error" in facts:
            raise StateTreeError(
                f"The adapter {adapter!r} cannot be exported: {facts['error']}. Restore the "
                "checkpoint into the model, and call its save_pretrained."
            )
        if not re.fullmatch(r"[^/\\.\0]+", adapter):
            raise StateTreeError(f"The adapter's name {adapter!r} cannot be that of a folder.")
        names = {**facts["names"], **facts["embeddings"]}
        arrays = {k: x for k, name in names.items() if (x := array(name, True)) is not None}
        missing = [name for key, name in facts["names"].items() if key not in arrays]
        if len(missing) == len(facts["names"]) and len(adapters) > 1:
            absent.append(adapter)  # such as a frozen one, where only trainable() was saved
            continue
        if missing:
            text = f"The source lacks these of the adapter {adapter!r}, so nothing was exported"
            raise MismatchError(f"{text}: {first_few(missing, 8)}.", missing, (), ())
        if lacking := [name for key, name in names.items() if key not in arrays]:
            text = "PEFT would put these in the adapter's file too, but the source lacks them"
            warnings.warn(f"{text}: {first_few(lacking, 8)}.", stacklevel=2)
        configs = {ADAPTER_CONFIG: json.loads(facts["config"])}
        folders["" if adapter == "default" else adapter] = Contents(arrays, configs, _WEIGHTS)
    if not folders:
        raise MismatchError(f"The source has no weights of its adapters {absent}.", (), (), ())
    if absent:
        warnings.warn(f"The source has no weights of these adapters: {absent}.", stacklevel=2)
    return folders


def write(
    folders: Mapping[str, Contents],
    metadata: Mapping[str, str],
    limit: int,
    overwrite: bool,
    path: Path,
    advance: Callable[[int], None],
) -> None:
    companions = re.compile("|".join([COMPANIONS.pattern, *map(re.escape, folders)]))
    with ExitStack() as stack:  # every folder is checked before any is written
        places = {
            name: stack.enter_context(
                staging.new_folder(path / name, overwrite, re.compile(each.replaced), companions)
            )
            for name, each in sorted(folders.items())
        }
        for name, (arrays, configs, _) in folders.items():
            for file, config in configs.items():
                (places[name] / file).write_text(
                    json.dumps(config, indent=2, sort_keys=True) + "\n"
                )
            if ADAPTER_CONFIG in configs:
                safetensors.write(arrays, metadata, places[name] / ADAPTER, advance)
            else:
                safetensors.write_folder(arrays, metadata, limit, places[name], advance)
