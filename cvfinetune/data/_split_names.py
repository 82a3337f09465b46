"""Which split a name speaks of: that of a folder, of a table, or in a cell."""

import functools
import re

from cvfinetune.data._annotations import Role

_FILLER = "sets?|data(?:sets?)?|images?|imgs?|photos?|pics?|pictures?|files?|split|part|labels?|v"
_SPLITS = {
    Role.TRAIN: re.compile(rf"train(?:ing|val)?(?:{_FILLER})?"),
    Role.VAL: re.compile(rf"(?:val|valid|validate|validation|validating|dev)(?:{_FILLER})?"),
    Role.TEST: re.compile(rf"(?:test|tests|testing|holdout|heldout|eval|evaluation)(?:{_FILLER})?"),
}


@functools.lru_cache(maxsize=4096)
def role_of(name: str) -> Role | None:
    """By any of its words, as in `seg_train`, `Testing Data` or `test1`."""
    words = _words(name)
    roles = [role for role, names in _SPLITS.items() if any(map(names.fullmatch, words))]
    if len(roles) == 1 or roles == [Role.TRAIN, Role.VAL]:  # validation is held out of train_val
        return roles[0]
    return None


def further_words(name: str) -> list[str]:
    """Those that say more than "the photos of this split"."""
    known = [re.compile(_FILLER), *_SPLITS.values()]
    return [word for word in _words(name) if not any(each.fullmatch(word) for each in known)]


def is_plain(name: str) -> bool:
    """Whether it names a split and nothing else, as `training_set` does and `toy train` not."""
    return role_of(name) is not None and not further_words(name)


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    return re.findall(r"[^\W\d_]+", re.sub(r"(hold|held)[\W_]out", r"\1out", spaced))
