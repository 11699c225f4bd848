"""Ask scikit-learn's metadata routing for ``groups`` by default."""

import inspect
from typing import Any


class RequestsGroups:
    """Withdraws the request from a subclass whose own ``fit`` has no place for groups."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if inspect.isfunction(fit := vars(cls).get("fit")):
            signature = inspect.signature(fit).parameters
            takes_any = any(it.kind is it.VAR_KEYWORD for it in signature.values())
            if not (takes_any or "groups" in signature):
                cls._no_groups__metadata_request__fit = {"groups": False}  # type: ignore[attr-defined]
        super().__init_subclass__(**kwargs)
