"""Splits the names of columns and files into the words that serve as hints."""

import re

TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "dt", "hour", "day", "at", "when"}
_ENTITY_ID_WORDS = {"id", "uuid", "guid", "key", "hash", "code"}
ID_WORDS = _ENTITY_ID_WORDS | {"uid", "zip", "ip", "index", "unnamed"}
QUANTITY_WORDS = {
    "age", "amount", "bid", "cnt", "count", "days", "duration", "height", "length", "ms", "num",
    "price", "rate", "score", "seconds", "size", "total", "weight", "width",
}  # fmt: skip
_ENTITY_WORDS = {
    "user": {
        "user", "uid", "visitor", "member", "customer", "viewer", "shopper", "buyer", "reader",
        "listener", "subscriber", "usr",
    },
    "item": {
        "item", "iid", "ad", "advert", "video", "product", "creative", "article", "movie", "sku",
        "listing", "song", "track", "offer", "doc", "document", "post", "content", "book",
    },
}  # fmt: skip
ENTITY_ROLES = tuple(_ENTITY_WORDS)


def split_words(name: str) -> list[str]:
    """Split a snake_case, camelCase or dotted name into lowercase words."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def get_stem(name: str) -> str:
    """Return the entity that a key or a file is named after: "ad" for `ad_id`, `adid` or `ads`."""
    stem = "".join(re.findall(r"[^\W_]+", name)).casefold()
    stem = stem if stem in ("uid", "iid") else re.sub(r"(uuid|id|key)$", "", stem)
    return re.sub(r"ies$", "y", stem).removesuffix("s")


def get_entity_role(name: str) -> str | None:
    """Return "user" or "item" if `name` is that entity's id, rather than one of its attributes."""
    *parents, leaf = name.split(".")
    if not get_stem(leaf) and parents:  # Such as `user.id`.
        leaf = parents[-1]
    words = split_words(leaf)
    is_plural = len(words) == 1 and words[0].endswith("s")  # A count, such as `posts`.
    if is_plural or words == ["post", "code"]:
        return None
    stems = {get_stem(word) for word in words if word not in _ENTITY_ID_WORDS}
    return next((role for role, names in _ENTITY_WORDS.items() if stems and stems <= names), None)
