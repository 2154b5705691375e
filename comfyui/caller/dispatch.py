"""Each call of a launched network: on the workers if they would give the same result, and else in this process.

Once a call has run unsplit, so does the rest of that sampling. Moving the weights back and forth would cost more.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from ...models.guard import Change, replaced_methods
from ...models.handle import TransformerHandle
from ...parallel.layout import Layout
from ...parallel.packet import map_leaves
from ...workers.caller import executors
from ...workers.caller.config import ParallelConfig
from ...workers.caller.errors import WorkerError
from ...workers.caller.input_cache import Reused
from ..family import Arguments, Family, Output, streams
from ..shared.ambient import ambient_state
from ..shared.calls import ComfyInputs, CompileOptions
from ..shared.gguf_files import SentDequantiser
from ..shared.patch_sites import PatchFailed
from ..shared.pickling import Unsendable
from . import causes, gguf_pack
from .culprits import Cause
from .fallback import Fallback
from .head_start import ADAPTER, RUNNER, busy_gpus
from .loaded_files import has_known_provenance
from .network_loras import NetworkLoras
from .patch_finder import ONE_HOST_ONLY, Found, PatchFinder
from .patches import CodePatch
from .provenance import is_surrounded
from .read_ahead import read_later_models
from .sameness import Sameness
from .sources import Source
from .unsplit import Unsplit

_CHANGING = ("x", "timestep", "transformer_options")  # the other arguments of a network tend to repeat
_METHODS = ("_forward", "preprocess_text_embeds")  # of a network, that workers call
_signature = cache(inspect.signature)


class Dispatcher:
    """Shared by a launched patcher and its clones. `stock` is the patcher that went into the first launcher."""

    def __init__(
        self, stock: ModelPatcher, source: Source, parallel_config: ParallelConfig, fallback: Fallback
    ) -> None:
        self.stock = stock
        self.source = source
        self.network = network_of(stock)
        self.handle = TransformerHandle(parallel_config, ADAPTER, source.origin, stock.model_size(), RUNNER)
        self.loras = NetworkLoras(stock)
        self.written_through: dict[str, object] = {}  # what nodes have set on the BaseModel by way of its hollow twin
        family = Family.of(self.network)
        assert family is not None
        self._family = family
        self._fallback = fallback
        self._gguf_pack = pack = gguf_pack.pack_of(family.widest_layer)
        self._finder = PatchFinder(family, parallel_config.device_set().cluster is None)
        self._sameness = Sameness(stock, self.network, causes.NETWORK_PREFIX, self.handle, _METHODS, stand_ins=pack)
        self._changes: list[Change] = []  # as of the last look
        # Of the present sampling:
        self.object_patches: dict[str, object] = {}  # on the BaseModel
        self._patcher: Callable[[], ModelPatcher | None] = lambda: None
        self._is_known = True  # every node that has held the model is stock or listed
        self._is_in_use = self._is_checked = self._has_read_ahead = self._shows_batch = False
        self._guard: RemovableHandle | None = None
        self._late_causes: list[Cause] = []
        self._unsplit: Unsplit | None = None

    @property
    def is_unsplit(self) -> bool:
        return self._unsplit is not None

    @property
    def batches_as_stock(self) -> bool:
        """Otherwise guidance branches are always joined, so that workers can divide them."""
        return self._shows_batch or self.is_unsplit

    def load_ahead(self, patcher: ModelPatcher) -> None:
        if not self.handle.is_loaded and not self.standing_causes(patcher):
            self.handle.load_ahead(busy_gpus())

    def use(self, patcher: ModelPatcher) -> None:
        """Take the patches of the launched `patcher`. As loading a clone does, this takes out another branch's."""
        self.finish()
        self.stock.unpatch_model(unpatch_weights=False)
        self._patcher = weakref.ref(patcher)
        self._is_in_use, self._has_read_ahead = True, False
        self._is_known = has_known_provenance(self.stock, "MODEL")

    def begin(self) -> None:
        """A sampling. Code that runs around the network could call one of its layers, which needs the weights here."""
        if self.runs_split() and (self._changes or not self._is_known):
            layers = set(self.network.modules()) - {self.network}
            self._guard = register_module_forward_pre_hook(partial(self._before_layer, layers))

    def _before_layer(self, layers: set[nn.Module], layer: nn.Module, _inputs: object) -> None:
        if layer in layers and not self.is_unsplit:
            self.runs_split([Cause(f"a call of the network's {type(layer).__name__} from outside")])

    def finish(self) -> None:
        if self._unsplit:
            self._unsplit.patcher.clean_hooks()
        if self._guard:
            self._guard.remove()
        self._unsplit = self._guard = None
        self._is_in_use = self._is_checked = self._shows_batch = False
        self._late_causes = []
        self.loras.forget()

    def choose_batching(self, model_options: dict[str, Any]) -> None:
        """Code other than the network's may tell a joined call from two, so it gets the calls that stock makes."""
        leaves: list[object] = []
        map_leaves(
            [model_options.get("model_function_wrapper"), model_options.get("transformer_options")], leaves.append
        )
        has_patches = any(key.startswith(causes.NETWORK_PREFIX) for key in self._patcher_in_use().object_patches)
        self._shows_batch = has_patches or bool(self._changes) or not self._is_known or any(map(callable, leaves))

    def add_cause(self, cause: Cause) -> None:
        """For a change after which calls may not come through here, so that the weights must be here by then."""
        self._late_causes.append(cause)
        if self._is_checked:
            self.runs_split([cause])

    def standing_causes(self, patcher: ModelPatcher) -> list[Cause]:
        """All that is known before the first call, without asking a worker."""
        if changed := self.source.changed_files(self.stock):
            return changed
        options, weight_patches = patcher.model_options.get("transformer_options", {}), self.loras.of(patcher)
        self._changes = self._sameness.look()
        on_base = replaced_methods(self.stock.model, "model")
        nested = [key for key in patcher.object_patches if "." in key and not key.startswith(causes.NETWORK_PREFIX)]
        found = [
            *self._finder.find(self._changes, patcher, options).causes,
            *causes.in_patcher(patcher),
            *causes.in_weight_patches(weight_patches),
            *(causes.in_lora_code() if weight_patches else ()),
            *causes.in_options(self.network, options),
            *causes.in_layer_attention(self.network, options),
            *causes.in_changes(
                each for each in on_base if all(each.code is not v for v in self.written_through.values())
            ),
            *(Cause(f'the object patch "{key}"', patcher.object_patches[key]) for key in nested),
        ]
        if self._gguf_pack and not self._finder.can_send_code:
            found.append(Cause("a GGUF model", fix=ONE_HOST_ONLY, loader_of="model"))
        return found

    def runs_split(self, in_call: Iterable[Cause] = (), room: Callable[[], int] = int) -> bool:
        """Whether the next call goes to the workers. If not, the weights are now here, with `room` to work in."""
        patcher = self._patcher_in_use()
        if self._unsplit is None:
            found = [] if self._is_checked else [*self.standing_causes(patcher), *self._late_causes]
            found += [*in_call, *causes.in_weight_patches(patcher.get_combined_hook_patches(patcher.current_hooks))]
            if not (found := found or self._differences(with_weights=not (self._is_checked or self._is_known))):
                self._is_checked = True
                return True
            self._fallback.report("Sampling", found, self._lasting_causes)
            executors.release_models()
            self._unsplit = Unsplit(self.stock, patcher)
        self._unsplit.load(room())
        self._unsplit.use_hooks(patcher.current_hooks, self.loras.hooks_version)
        return False

    def _differences(self, with_weights: bool) -> list[Cause]:
        found = self._sameness.differences(but=lambda code: getattr(code, "func", None) == self._before_layer)
        return (
            found if found or not with_weights else self._sameness.changed_weights(self._sameness.weight_identities())
        )

    def _lasting_causes(self, patcher: ModelPatcher) -> list[Cause]:
        """Between prompts, when no worker should be started for the answer."""
        self.stock.unpatch_model(unpatch_weights=False)
        return self.standing_causes(patcher) or (self._differences(True) if self._sameness.has_asked else [])

    def _patcher_in_use(self) -> ModelPatcher:
        patcher = self._patcher()
        if patcher is None:
            raise ValueError("A node called the model without loading it through ComfyUI. Wire it before the launcher.")
        return patcher

    def _network_here(self, options: dict[str, Any] | None = None) -> Any:
        assert self._unsplit is not None
        return self._unsplit.network(options)

    @torch.compiler.disable
    def call(self, *args: object, **kwargs: Any) -> Output:
        """In place of calling the network, which runs its hooks too."""
        if self.runs_split((), partial(self._room_for, args, kwargs)):
            return self._forward_split(self.network, args, kwargs)
        return self._network_here(kwargs.get("transformer_options"))(*args, **kwargs)

    @torch.compiler.disable
    def forward(self, *args: object, **kwargs: Any) -> Output:
        """In place of the `forward` of the network's class. A step cache may keep it after a sampling."""
        if not self._is_in_use:
            return type(self.network).forward(self.network, *args, **kwargs)
        if self.runs_split((), partial(self._room_for, args, kwargs)):
            return self._forward_split(partial(type(self.network).forward, self.network), args, kwargs)
        return type(self.network).forward(self._network_here(kwargs.get("transformer_options")), *args, **kwargs)

    def read_text(self, context: torch.Tensor, **options: object) -> torch.Tensor:
        """In place of the `preprocess_text_embeds` of the network's class."""
        if not self.runs_split(self._find({}).causes):
            return type(self.network).preprocess_text_embeds(self._network_here(), context, **options)
        layer = self._family.widest_layer
        room = 16 * layer.in_features * layer.out_features  # a layer of a text connector, with room to patch it
        arguments = {
            "context": Reused(context),
            "options": options,
            "settings": ambient_state(context.device),
            "working_bytes": room,
            "dequantiser": self._dequantiser(),
            **self.loras.arguments(self._patcher_in_use()),
        }
        return self.handle.call("read_text", arguments, working_bytes=room)[0].to(context.device)

    def _room_for(self, args: tuple[object, ...], kwargs: dict[str, Any]) -> int:
        """What ComfyUI would leave free for a call."""
        x: Any = args[0] if args else kwargs["x"]
        return int(self.stock.model.memory_required(streams(x)[0].shape))

    def _forward_split(self, forward: Callable[..., Output], args: tuple[object, ...], kwargs: Arguments) -> Output:
        """The network's outer `forward` runs here, with wrappers such as EasyCache. Ours is the innermost."""
        bound = _signature(type(self.network).forward).bind(self.network, *args, **kwargs).arguments
        if (options := bound.get("transformer_options")) is None:
            options = kwargs["transformer_options"] = {}
        wrappers = options.get("wrappers", {})
        around = {**wrappers.get(WrappersMP.DIFFUSION_MODEL, {}), "splitreel": [self._innermost]}
        options["wrappers"] = {**wrappers, WrappersMP.DIFFUSION_MODEL: around}
        try:
            return forward(*args, **kwargs)
        finally:
            options["wrappers"] = wrappers

    @torch.compiler.disable
    def _innermost(self, _executor: object, *args: object, **kwargs: object) -> Output:
        bound = _signature(type(self.network)._forward).bind(self.network, *args, **kwargs).arguments
        arguments: Arguments = {name: bound[name] for name in list(bound)[1:] if name != "kwargs"}
        arguments |= bound.get("kwargs", {})
        options, room = arguments.get("transformer_options") or {}, partial(self._room_for, args, kwargs)
        arguments = self._family.for_sending(arguments | {"transformer_options": causes.plain_options(options)})
        found = self._find(options)
        in_call = [*found.causes, *causes.in_options(self.network, options), *causes.in_inputs(arguments)]
        if self.runs_split(in_call, room):
            try:
                if (output := self._on_workers(arguments, options, found.patches)) is not None:
                    return output
                self.runs_split((), room)
            except Unsendable as error:
                self.runs_split(self._finder.give_up(found.patches, str(error)), room)
        return self._network_here(options)._forward(*args, **kwargs)

    def _find(self, options: dict[str, Any]) -> Found:
        """Unknown code may have changed the network since the last call."""
        if not (self._is_known and self._is_checked) and not self.is_unsplit:
            self._changes = self._sameness.look()
        return self._finder.find(self._changes, self._patcher_in_use(), options)

    def _on_workers(self, arguments: Arguments, options: dict[str, Any], patches: list[CodePatch]) -> Output | None:
        """Raises Unsendable if the patches turn out not to run there. Nothing has changed here in that case.

        None if a weight has changed here. That is found out while the workers compute, so it costs them no time.
        """
        parcel, patcher = None, self._patcher_in_use()
        if patches:
            parcel = self._finder.packer.pack(patches, causes.own_options(options), self._sameness.unread_attributes())
        inputs = ComfyInputs(
            arguments={
                name: value if name in _CHANGING else map_leaves(value, _reused) for name, value in arguments.items()
            },
            backend=causes.backend_name(options),
            settings=ambient_state(streams(arguments["x"])[0].device),
            compile=_compile_options(patcher),
            patches=parcel.sent if parcel else None,
            dequantiser=self._dequantiser(),
        )
        working = self._family.activation_bytes(arguments, Layout())  # one worker may get all the work
        may_be_written = not self._is_known and is_surrounded(patcher.model_options, patcher.callbacks, options)
        try:
            with ThreadPoolExecutor(1) as thread:
                identities = thread.submit(self._sameness.weight_identities) if may_be_written else None
                results = self.handle.forward(inputs, working, **self.loras.arguments(patcher))
        except WorkerError as error:
            kind, _, reason = error.cause.partition(": ")
            if kind != PatchFailed.__name__:
                raise
            self.handle.executor.forget_error()
            raise Unsendable(reason) from None
        if identities and not self.runs_split(self._sameness.changed_weights(identities.result())):
            return None
        if not self._has_read_ahead:  # now, as this model has left the disk
            self._has_read_ahead = True
            read_later_models(self._fallback.launcher_id, Path(self.source.origin["file"]["path"]))
        if parcel and results[0]["outcome"]:
            parcel.commit(results[0]["outcome"], options, self.stock.load_device)
        outputs = [streams(result["output"]) for result in results if result["output"] is not None]
        joined = [torch.cat(samples).to(streams(arguments["x"])[0].device) for samples in zip(*outputs, strict=True)]
        return joined[0] if isinstance(results[0]["output"], torch.Tensor) else joined

    def _dequantiser(self) -> SentDequantiser | None:
        return gguf_pack.dequantiser_of(self._family.widest_layer) if self._gguf_pack else None


def network_of(patcher: ModelPatcher) -> Any:
    """As its loader made it, even while an object patch stands in its place. None if the model has none."""
    return patcher.object_patches_backup.get("diffusion_model", getattr(patcher.model, "diffusion_model", None))


def _compile_options(patcher: ModelPatcher) -> CompileOptions | None:
    """What ComfyUI's and KJNodes' compile nodes have noted on a MODEL."""
    asked = patcher.model_options.get("torch_compile_kwargs")
    if not asked or not isinstance(asked.get("backend"), str):
        return None
    mode, dynamic, fullgraph = asked.get("mode"), asked.get("dynamic"), bool(asked.get("fullgraph"))
    return CompileOptions(backend=asked["backend"], mode=mode, dynamic=dynamic, fullgraph=fullgraph)


def _reused(leaf: object) -> object:
    return Reused(leaf) if isinstance(leaf, torch.Tensor) else leaf
