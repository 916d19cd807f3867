"""The types that Arrow and Hugging Face declare for a column: JSON, class labels and media.

Parquet keeps Hugging Face's features as JSON in its metadata, so `datasets` is not needed.
"""

import base64
import json
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from rollbook_core.data.rows import BadRowError, ClassName, Declared, bad_json, brief, json_constant
from rollbook_core.parsing import DuplicateKeyError, TooDeepError, load_json

if TYPE_CHECKING:
    import pyarrow

Decoder = Callable[[Any], Any]
_MEDIA = {"Image": "image", "Video": "video", "Audio": "audio", "Pdf": "a document"}
_MEDIA |= dict.fromkeys(("Nifti", "Mesh"), "a 3-D model")


def decoders_of(schema: "pyarrow.Schema", features: Any = None) -> dict[str, Decoder]:
    """Return a decoder for each column that needs one."""
    if features is None:
        try:
            features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        except (KeyError, TypeError, ValueError):
            features = None
    return _members(list(schema), features, "")


def _members(fields: "list[pyarrow.Field[Any]]", features: Any, parent: str) -> dict[str, Decoder]:
    features = features if isinstance(features, dict) else {}
    found = {f.name: _decoder(f.type, features.get(f.name), parent or f.name) for f in fields}
    return {name: decoder for name, decoder in found.items() if decoder}


def _decoder(arrow: Any, feature: Any, column: str) -> Decoder | None:
    """The Arrow type leads, as a program that rewrote the file may have kept stale features."""
    from pyarrow import types

    kind = feature.get("_type") if isinstance(feature, dict) else None
    kind = kind if isinstance(kind, str) else None
    is_text = types.is_string(arrow) or types.is_large_string(arrow)
    if getattr(arrow, "extension_name", None) == "arrow.json" or (kind == "Json" and is_text):
        return partial(_json, column)
    if kind == "ClassLabel" and types.is_integer(arrow) and feature.get("names"):
        return partial(_class_name, column, feature["names"])
    if kind in _MEDIA and (types.is_struct(arrow) or is_text):
        return partial(_media, _MEDIA[kind])
    inner = feature.get("feature") if kind else None
    if types.is_struct(arrow):
        if isinstance(
            inner, dict
        ):  # an older `Sequence` of objects is stored as an object of lists
            feature = {name: [each] for name, each in inner.items()}
        members = _members(list(arrow), feature, column)
        return partial(decoded, members) if members else None
    if types.is_list(arrow) or types.is_large_list(arrow) or types.is_fixed_size_list(arrow):
        inner = feature[0] if isinstance(feature, list) and feature else inner
        each = _decoder(arrow.value_type, inner, column)
        return partial(_each, each) if each else None
    return None


def decoded(decoders: dict[str, Decoder], members: dict[str, Any]) -> dict[str, Any]:
    for name, decode in decoders.items():
        if members.get(name) is not None:
            members[name] = decode(members[name])
    return members


def _each(decode: Decoder, items: list[Any]) -> list[Any]:
    return [None if item is None else decode(item) for item in items]


def _json(column: str, text: str) -> Any:
    try:
        return load_json(text, parse_constant=json_constant)
    except (DuplicateKeyError, TooDeepError) as error:
        raise bad_json(error) from None
    except ValueError:
        raise BadRowError(f"`{column}` is declared as JSON but is not", brief(text)) from None


def _class_name(column: str, names: list[str], number: int) -> ClassName | None:
    if number == -1:  # Hugging Face's mark for a row with no label
        return None
    if not 0 <= number < len(names):
        raise BadRowError(f"`{column}` is none of its {len(names)} declared classes", str(number))
    name = ClassName(names[number])
    name.number = number
    return name


def _media(kind: str, stored: dict[str, Any] | str) -> Declared | None:
    media = Declared({"path": stored} if isinstance(stored, str) else stored)
    media.kind = kind
    content = media.get("bytes")
    if content and not content.startswith("data:"):  # its bytes happened to be valid text
        encoded = base64.b64encode(content.encode()).decode()
        media["bytes"] = f"data:application/octet-stream;base64,{encoded}"
    return media if content or media.get("path") else None
