"""skorch's ``save_params`` and ``load_params``, for a net whose module is built from the data."""

import pickle
from typing import Any

import torch
from skorch.history import History

#: Beside the module's weights in the file: the fitted net, pickled, as a tensor of bytes.
_FITTED = "sklaplace_fitted_net"
_OF_TRAINING = (
    "history_",
    "callbacks_",
    "optimizer_",
    "_holdout",
    "_counts",
    "_with_trees",
    "_on_encoded",
)


class SavesParams:
    """A mixin for the built-in nets. List it before ``NeuralNet``."""

    def save_params(
        self: Any,
        f_params: Any = None,
        f_optimizer: Any = None,
        f_criterion: Any = None,
        f_history: Any = None,
        use_safetensors: bool = False,
        *,
        f_module: Any = None,
    ) -> None:
        """Write the fitted net, or its history, each to a path or an open file.

        Parameters
        ----------
        f_params, f_module : path or file, default=None
            For the module's ``state_dict``, with one more entry for all else that ``fit`` learnt:
            how columns are read, and the classes or the targets' units.
        f_optimizer, f_criterion : path or file, default=None
            Ignored, as neither outlives ``fit``.
        f_history : path or file, default=None
            For the history, as JSON.
        use_safetensors : bool, default=False
            Must be false.
        """
        _refuse_safetensors(use_safetensors)
        if (file := f_params or f_module) is not None:
            self.check_is_fitted(["module_"])
            fitted = object.__new__(type(self))
            vars(fitted).update(_learnt(self))
            packed = torch.frombuffer(bytearray(pickle.dumps(fitted)), dtype=torch.uint8)
            torch.save({**self.module_.state_dict(), _FITTED: packed}, file)
        if f_history is not None:
            self.history_.to_file(f_history)

    def load_params(
        self: Any,
        f_params: Any = None,
        f_optimizer: Any = None,
        f_criterion: Any = None,
        f_history: Any = None,
        checkpoint: Any = None,
        use_safetensors: bool = False,
        *,
        f_module: Any = None,
    ) -> None:
        """Read what ``save_params`` wrote, into a net that need not be fitted.

        The file holds a pickle, which can run code: load only files that you trust.

        Parameters
        ----------
        f_params, f_module, f_optimizer, f_criterion, f_history, use_safetensors
            As for ``save_params``.
        checkpoint : skorch.callbacks.Checkpoint, default=None
            Supplies the files that are not named.
        """
        _refuse_safetensors(use_safetensors)
        file = f_params or f_module
        if checkpoint is not None:
            if f_history is None and checkpoint.f_history is not None:
                self.history_ = History.from_file(checkpoint.f_history_)
            file = file or checkpoint.get_formatted_files(self)["f_params"]
        if file is not None:
            weights = torch.load(file, map_location="cpu", weights_only=True)
            if _FITTED not in weights:
                raise ValueError(
                    "The file has weights, but not how the columns are read. Write it with a "
                    "built-in net's save_params, or give it to a fitted net's module_."
                )
            fitted = pickle.loads(weights.pop(_FITTED).numpy().tobytes())
            if not isinstance(self, type(fitted)):
                raise ValueError(
                    f"The file holds a {type(fitted).__name__}, and this is a "
                    f"{type(self).__name__}. Load it into a net of its own class."
                )
            fitted.module_.load_state_dict(fitted.module_.state_dict() | weights)
            for name in _learnt(self):
                delattr(self, name)
            vars(self).update(vars(fitted))
        if f_history is not None:
            self.history_ = History.from_file(f_history)


def _learnt(net: Any) -> dict[str, Any]:
    """Return the attributes that predictions need."""
    others = {*net.get_params(deep=False), *_OF_TRAINING, "_metadata_request"}
    return {name: value for name, value in vars(net).items() if name not in others}


def _refuse_safetensors(use_safetensors: bool) -> None:
    if use_safetensors:
        raise ValueError(
            "A built-in net is more than tensors, so use_safetensors must be False. For a file "
            "that cannot run code, save the whole net with skops."
        )
