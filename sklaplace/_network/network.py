"""A private copy of a torch module, run in evaluation mode. The only place with hooks."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sklaplace._data.fields import Fields
from sklaplace._data.rows import Rows
from sklaplace._network.copying import allow_pickling, copy_of, copying_memo
from sklaplace._network.logits import Readout, find_readout
from sklaplace._network.recording import INPUT_SUFFIX, Batch, Recording, first_tensor
from sklaplace._saving.tags import saved

T = TypeVar("T")

#: Called with a submodule's name, first argument and output. May return another output.
Watcher = Callable[[str, Any, Any], Any]


class ForwardError(ValueError):
    """The module cannot run on the rows at all."""


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module that ``torch.compile`` wraps, if it does, and refuse TorchScript."""
    module = getattr(module, "_orig_mod", module)
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise ValueError("TorchScript hides a module's layers. Pass the Python module.")
    return module


@saved("network")
class Network:
    """Maps a batch of rows to ``(n, k)`` logits or regression outputs.

    It holds a copy, so the user's module is never touched, and training that module further
    cannot put a posterior out of step with its weights.

    Parameters
    ----------
    module
        The module to copy.
    sample
        A few rows, to learn the module's habits from.
    classifier
        Whether to look behind a final softmax or sigmoid.
    fields
        How to cut a row into keyword arguments, if the module takes those.

    Attributes
    ----------
    last_layer
        The submodule that the user has named as the last layer, if any.
    dtype, device
        The form in which it takes rows: that of ``sample``.
    negated
        Whether the outputs' signs are changed, for one logit that speaks for the first class.
    link
        Is applied to the outputs, for a method that needs means from a module that gives logs.
    """

    negated = False
    link: Callable[[Tensor], Tensor] | None = None
    _after_pass: Callable[[Tensor], None] | None = None

    def __init__(
        self, module: nn.Module, sample: Tensor, *, classifier: bool, fields: Fields | None = None
    ) -> None:
        module = uncompiled(module)
        self.module = copy_of(module)
        self.module.eval()
        allow_pickling(self.module)
        for part in self.module.modules():
            if isinstance(part, nn.RNNBase):
                # cuDNN runs these backwards in training mode only, which differs by the dropout.
                part.training, part.dropout = True, 0.0
                part.flatten_parameters()  # Copying took them out of the one block that it wants.
            elif isinstance(part, nn.DataParallel):
                part.device_ids = []  # It then calls its module, where hooks see the whole batch.
        self._lock = threading.RLock()
        self.readout, self.fields = Readout(), fields
        self.dtype, self.device = sample.dtype, sample.device
        self.last_layer: str | None = None
        self.kept: slice | list[int] = slice(None)

        sizes = [sample.numel()]

        def measure(name: str, received: Any, returned: Any) -> None:
            sizes.append(returned.numel() if isinstance(returned, Tensor) else 0)

        leaves = [name for name, part in self.module.named_modules() if not any(part.children())]
        with torch.no_grad():
            try:
                with self.watching(leaves, measure):
                    returned = self.run(sample.clone())
            except (RuntimeError, TypeError, IndexError) as error:
                raise ForwardError(
                    f"The module fails on rows of shape {tuple(sample.shape[1:])} and type "
                    f"{sample.dtype}: {error}. Check that it was built for the columns of X."
                ) from error
            raw = first_tensor(returned)
            if raw.shape[:1] != sample.shape[:1] or sum(n > 1 for n in raw.shape[1:]) > 1:
                raise ValueError(
                    f"For {len(sample)} rows the module returned shape {tuple(raw.shape)}. "
                    "It must return (rows,) or (rows, outputs)."
                )
            if classifier:
                self.readout = find_readout(
                    lambda: first_tensor(self.run(sample.clone())), len(sample)
                )
        self.output_shape = tuple(raw.shape[1:])
        self.n_outputs = raw.numel() // len(raw)
        self.memory_per_row = sum(sizes) // len(sample)
        self.trainable = [name for name, p in self.module.named_parameters() if p.requires_grad]
        self.module.requires_grad_(False)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:  # While another thread runs the module, it has hooks and borrowed weights.
            shared = {id(t): t for t in (*self.module.parameters(), *self.module.buffers())}
            module = copy.deepcopy(self.module, shared | copying_memo(self.module))
            state = {k: v for k, v in vars(self).items() if k not in ("_lock", "_after_pass")}
        allow_pickling(module)
        return state | {"module": module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())
        if any(weight.is_inference() for weight in self.module.parameters()):
            with torch.inference_mode(False):  # Or else no Jacobian could be taken.
                self.module = copy.deepcopy(self.module)
                for part in self.module.modules():
                    if isinstance(part, nn.RNNBase):
                        part.flatten_parameters()

    def rows(self, numbers: Any) -> Rows:
        """Wrap a numeric array or a CSR matrix, to be moved to the device in batches."""
        return Rows(numbers, self.dtype, self.device)

    def with_state(self, state: Mapping[str, Tensor]) -> "Network":
        """Return a copy in which some weights and buffers have other values."""
        network = copy.deepcopy(self)
        network.module.load_state_dict(state, strict=False)
        return network

    def keep_outputs(self, positions: Iterable[int]) -> None:
        """Return only these of the module's outputs, in this order."""
        kept = [int(position) for position in positions]
        self.n_outputs = len(kept)
        self.kept = slice(len(kept)) if kept == list(range(len(kept))) else kept

    def __call__(self, x: Tensor, weights: Mapping[str, Tensor] | None = None) -> Tensor:
        """Return the outputs in the module's dtype, with ``weights`` in place of its own."""
        with self._lock:
            outputs = self.readout.read(lambda: first_tensor(self.run(x, weights)))
            outputs = outputs.reshape(x.shape[0], -1)[:, self.kept]
            outputs = -outputs if self.negated else outputs
            outputs = outputs if self.link is None else self.link(outputs.double())
            if self._after_pass is not None:
                self._after_pass(outputs)
        return outputs

    def run(self, x: Tensor, weights: Mapping[str, Tensor] | None = None) -> Any:
        """Return whatever the module does."""
        args, kwargs = ((x,), {}) if self.fields is None else ((), self.keywords(x))
        if weights is None:
            return self.module(*args, **kwargs)
        module = self.module
        while isinstance(module, nn.DataParallel):  # functional_call refuses it.
            module = module.module
            weights = {name.removeprefix("module."): value for name, value in weights.items()}
        return torch.func.functional_call(module, dict(weights), args, kwargs)

    def keywords(self, x: Tensor) -> dict[str, Tensor]:
        """Return packed rows as the module's keyword arguments."""
        assert self.fields is not None
        floats = next(p.dtype for p in self.module.parameters() if p.is_floating_point())
        return self.fields.unpack(x, floats)

    def weighted_submodules(self) -> list[str]:
        """Name the submodules that have weights, containers among them."""
        return [n for n, part in self.module.named_modules() if n and list(part.parameters())]

    def name_last_layer(self, name: Any) -> None:
        """Take a submodule for the last layer, or with ``None`` leave it to be found."""
        known = self.weighted_submodules()
        if name is not None and not (isinstance(name, str) and name in known):
            raise ValueError(
                f"last_layer_name must be None, or name a submodule with weights; got {name!r}. "
                f"The last of those are {known[-10:]}."
            )
        self.last_layer = name

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """Undo what the module stores on itself meanwhile, while other threads wait."""
        with self._lock:
            before = [(vars(part), dict(vars(part))) for part in self.module.modules()]
            try:
                yield
            finally:
                for attributes, earlier in before:
                    for name in attributes.keys() - earlier.keys():
                        del attributes[name]
                    attributes.update(earlier)

    @contextmanager
    def watching(self, names: Sequence[str], watcher: Watcher) -> Iterator[None]:
        """Show ``watcher`` every call of the named submodules, while other threads wait."""

        def hook_for(name: str) -> Callable[..., Any]:
            def hook(_: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
                return watcher(name, next(iter((*args, *kwargs.values())), None), output)

            return hook

        with self._lock:
            handles = []
            try:
                for name in names:
                    part = self.module.get_submodule(name)
                    handles.append(part.register_forward_hook(hook_for(name), with_kwargs=True))
                yield
            finally:
                for handle in handles:
                    handle.remove()

    @contextmanager
    def recording(self, x: Tensor, layer_names: Sequence[str]) -> Iterator[Recording]:
        """Record this thread's next pass, which is to be over ``x``. Until then, others wait.

        A layer's name is a submodule's, with or without ``INPUT_SUFFIX``.
        """
        recording = Recording(layer_names, len(x), lambda: self(x))
        submodules = list({name.removesuffix(INPUT_SUFFIX) for name in layer_names})

        def finish(outputs: Tensor) -> None:
            recording.note_outputs(outputs)
            hooks.close()

        with ExitStack() as hooks:
            hooks.enter_context(self.watching(submodules, recording.note_layer))
            hooks.callback(delattr, self, "_after_pass")
            self._after_pass = finish
            yield recording

    def map(
        self, work: Callable[[Batch], T], rows: Rows, layer_names: Sequence[str], memory: int
    ) -> Iterator[T]:
        """Yield ``work(batch)`` for each batch, sized for work that holds ``memory`` a row."""

        def recorded(part: slice, x: Tensor) -> T:
            with self.recording(x, layer_names) as recording:
                return work(Batch(rows, part, x, recording))

        return rows.map(recorded, memory)

    @torch.no_grad()
    def outputs(self, rows: Rows) -> Tensor:
        """Return the float64 outputs of all the rows."""

        def work(part: slice, x: Tensor) -> Tensor:
            return rows.require_finite(self(x).double(), part)

        return torch.cat(list(rows.map(work, self.memory_per_row)))

    def activations(self, x: Tensor, layer_names: Sequence[str]) -> tuple[Tensor, list[Tensor]]:
        """Return the outputs, and each named layer's ``(n, units)`` activations, in float64."""
        with self.recording(x, layer_names) as seen:
            return seen.outputs().double(), [seen.layer(name).double() for name in layer_names]

    @torch.no_grad()
    def require_independent_rows(self, sample: Tensor) -> None:
        """Refuse a module whose output for a row is random, or depends on the other rows."""
        whole, half = self(sample.clone()), len(sample) // 2
        parts = torch.cat([self(sample[:half].clone()), self(sample[half:].clone())])
        # On a GPU the batch's size picks the kernel, and those in TF32 keep only ten bits.
        least = 2**-8 if whole.is_cuda and whole.dtype == torch.float32 else 1e-5
        rounding = max(least, 16 * torch.finfo(whole.dtype).eps) * whole.abs().max()
        tolerance = 1e-2 * (whole - whole.mean(0)).abs().max() + rounding
        if bool((whole - parts).abs().max() > tolerance + 1e-6):
            raise ValueError(
                "In evaluation mode the module's output for a row is random, or depends on the "
                "other rows of the batch. Look for F.dropout without training=self.training, "
                "batch norm with track_running_stats=False, or a softmax over the wrong axis."
            )
