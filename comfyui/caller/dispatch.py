"""Each call of a launched network: on the workers if they would give the same result, and else in this process.

Once a call has run unsplit, so does the rest of that sampling. Moving the weights back and forth would cost more.
"""

from __future__ import annotations

import inspect
import uuid
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import comfy.hooks
import comfy.model_management as mm
import torch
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
from ..family import Arguments, Family, streams
from ..shared.ambient import ambient_state
from ..shared.calls import ComfyInputs, CompileOptions
from ..shared.gguf_files import SentDequantiser
from ..shared.patch_sites import PatchFailed
from ..shared.pickling import Unsendable
from ..shared.weight_patches import WeightPatches
from . import causes, gguf_pack, loras, merges
from .culprits import Cause
from .fallback import Fallback
from .head_start import ADAPTER, RUNNER, busy_gpus
from .loaded_files import has_known_provenance
from .patch_finder import ONE_HOST_ONLY, Found, PatchFinder
from .patches import CodePatch
from .provenance import is_surrounded
from .read_ahead import read_later_models
from .sameness import Sameness
from .sources import Source, model_files_in_prompt

_CHANGING = ("x", "timestep", "transformer_options")  # the other arguments of a network tend to repeat
# What a patcher holds that acts on the network.
_PATCHER_FIELDS = (
    "patches",
    "patches_uuid",
    "weight_wrapper_patches",
    "force_cast_weights",
    "injections",
    "hook_patches",
)
_METHODS = ("_forward", "preprocess_text_embeds")  # of a network, that workers call
_signature = cache(inspect.signature)


class ModelLink:
    """Shared by a launched patcher and its clones. `stock` is the patcher that went into the first launcher."""

    def __init__(self, stock: Any, source: Source, parallel_config: ParallelConfig, fallback: Fallback) -> None:
        self.stock, self.source, self._fallback = stock, source, fallback
        network = self.network = network_of(stock)
        self.handle = TransformerHandle(parallel_config, ADAPTER, source.origin, stock.model_size(), RUNNER)
        model = Family.of(network)
        assert model is not None
        self._model, self._gguf_pack = model, gguf_pack.pack_of(model.widest_layer)
        self._finder = PatchFinder(model, parallel_config.device_set().cluster is None)
        self._sameness = Sameness(
            stock, network, causes.NETWORK_PREFIX, self.handle, _METHODS, stand_ins=self._gguf_pack
        )
        self.object_patches: dict[str, object] = {}  # of the BaseModel, in the present sampling
        self.written_through: dict[str, object] = {}  # what nodes have set on it by way of its hollow twin
        self._patcher: Any = lambda: None
        self._is_checked = self._has_read_ahead = self.is_loading = self._shows_batch = False
        self._is_known = True  # every node that has held the model is stock or listed
        self._changes: list[Change] = []  # as of the last look
        self._guard: RemovableHandle | None = None
        self._late_causes: list[Cause] = []
        self._unsplit: Any = None  # the stock patcher that runs the present sampling, if one does
        self._room: int | None = None  # that was asked for when it was loaded
        self._hooks_version = self._applied_hooks_version = ""
        self._loras: dict[str, Any] = {"lora_version": object()}
        self._weight_patches: tuple[object, WeightPatches] = (None, {})  # by the patcher's version of them

    @property
    def is_unsplit(self) -> bool:
        return self._unsplit is not None

    @property
    def batches_as_stock(self) -> bool:
        """Otherwise guidance branches are always joined, so that workers can divide them."""
        return self._shows_batch or self.is_unsplit

    def load_ahead(self, patcher: Any) -> None:
        if not self.handle.is_loaded and not self.standing_causes(patcher):
            self.handle.load_ahead(busy_gpus())

    def use(self, patcher: Any) -> None:
        """Take the patches of the launched `patcher`. As loading a clone does, this takes out another branch's."""
        self.finish()
        self.stock.unpatch_model(unpatch_weights=False)
        self._patcher, self._has_read_ahead = weakref.ref(patcher), False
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
        if self.is_unsplit:
            self._unsplit.clean_hooks()
        if self._guard:
            self._guard.remove()
        self._unsplit, self._room, self._guard = None, None, None
        self._is_checked = self._shows_batch = False
        self._late_causes = []
        self._weight_patches = (None, {})  # they would keep a LoRA alive

    def choose_batching(self, model_options: dict[str, Any]) -> None:
        """Code other than the network's may tell a joined call from two, so it gets the calls that stock makes."""
        leaves: list[object] = []
        map_leaves(
            [model_options.get("model_function_wrapper"), model_options.get("transformer_options")], leaves.append
        )
        has_patches = any(key.startswith(causes.NETWORK_PREFIX) for key in self._patcher_in_use().object_patches)
        self._shows_batch = has_patches or bool(self._changes) or not self._is_known or any(map(callable, leaves))

    def hooks_changed(self) -> None:
        self._hooks_version = uuid.uuid4().hex

    def add_cause(self, cause: Cause) -> None:
        """For a change after which calls may not come through this link, so that the weights must be here by then."""
        self._late_causes.append(cause)
        if self._is_checked:
            self.runs_split([cause])

    def standing_causes(self, patcher: Any) -> list[Cause]:
        """All that is known before the first call, without asking a worker."""
        if changed := self.source.changed_files(self.stock):
            return changed
        options, weight_patches = patcher.model_options.get("transformer_options", {}), self._weight_patches_of(patcher)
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
        if not self.is_unsplit:
            found = [] if self._is_checked else [*self.standing_causes(patcher), *self._late_causes]
            found += [*in_call, *causes.in_weight_patches(patcher.get_combined_hook_patches(patcher.current_hooks))]
            found = found or self._sameness.differences(lambda code: getattr(code, "func", None) == self._before_layer)
            if not (found or self._is_checked or self._is_known):
                found = self._sameness.changed_weights(self._sameness.weight_identities())
            if not found:
                self._is_checked = True
                return True
            self._fallback.report("Sampling", found, self.standing_causes)
            executors.release_models()
            self._unsplit = self.stock_patcher(patcher)
        self._make_ready(patcher, room())
        return False

    def _patcher_in_use(self) -> Any:
        patcher = self._patcher()
        if patcher is None:
            raise ValueError("A node called the model without loading it through ComfyUI. Wire it before the launcher.")
        return patcher

    def stock_patcher(self, patcher: Any) -> Any:
        """What the launched `patcher` would be without the launcher, as far as the network goes."""
        stock = self.stock.clone()
        for name in _PATCHER_FIELDS:
            setattr(stock, name, getattr(patcher, name))
        stock.object_patches = {key: value for key, value in patcher.object_patches.items() if key != "diffusion_model"}
        stock.hook_mode = comfy.hooks.EnumHookMode.MinVram
        return stock.get_non_dynamic_delegate() if stock.hook_patches and stock.is_dynamic() else stock

    def load_here(self, stock: Any, room: int) -> None:
        """Load `stock` in mid-run. The models in use are asked for again, or ComfyUI could unload them to make room."""
        self.is_loading = True
        try:
            mm.load_models_gpu([stock, *self._in_use()], room)
        finally:
            self.is_loading = False

    def _in_use(self) -> list[Any]:
        loaded = mm.loaded_models(only_currently_used=True)
        return [other for other in loaded if other is not None and other.model is not self.stock.model]

    def _make_ready(self, patcher: Any, room: int) -> None:
        if self._room is None or (room > self._room and not self._unsplit.is_dynamic()):  # that makes room as it goes
            self.load_here(self._unsplit, room)
            self._room, self._applied_hooks_version = room, "none"
        if self._applied_hooks_version != self._hooks_version:
            self._unsplit.patch_hooks(patcher.current_hooks)
            self._applied_hooks_version = self._hooks_version

    @torch.compiler.disable
    def call(self, *args: Any, **kwargs: Any) -> Any:
        """In place of calling the network, which runs its hooks too."""
        if self.runs_split((), partial(self._room_for, args, kwargs)):
            return self._forward_split(self.network, args, kwargs)
        return self._unsplit_network(kwargs.get("transformer_options"))(*args, **kwargs)

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """In place of the `forward` of the network's class."""
        if self.runs_split((), partial(self._room_for, args, kwargs)):
            return self._forward_split(partial(type(self.network).forward, self.network), args, kwargs)
        return type(self.network).forward(self._unsplit_network(kwargs.get("transformer_options")), *args, **kwargs)

    def read_text(self, context: torch.Tensor, **options: Any) -> Any:
        """In place of the `preprocess_text_embeds` of the network's class."""
        if not self.runs_split(self._find({}).causes):
            return type(self.network).preprocess_text_embeds(self._unsplit.model.diffusion_model, context, **options)
        layer: Any = self._model.widest_layer
        room = 16 * layer.in_features * layer.out_features  # a layer of a text connector, with room to patch it
        arguments = {
            "context": Reused(context),
            "options": options,
            "settings": ambient_state(context.device),
            "working_bytes": room,
            **self._sent_loras(),
        }
        arguments["dequantiser"] = self._dequantiser()
        return self.handle.call("read_text", arguments, working_bytes=room)[0].to(context.device)

    def _room_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """What ComfyUI would leave free for a call."""
        x = args[0] if args else kwargs["x"]
        return int(self.stock.model.memory_required((x[0] if isinstance(x, (list, tuple)) else x).shape))

    def _forward_split(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The network's outer `forward` runs here, with wrappers such as EasyCache. Ours is the innermost."""
        bound = _signature(type(self.network).forward).bind(self.network, *args, **kwargs).arguments
        options = (
            bound["transformer_options"]
            if "transformer_options" in bound
            else kwargs.setdefault("transformer_options", {})
        )
        wrappers = options.get("wrappers", {})
        around = {**wrappers.get(WrappersMP.DIFFUSION_MODEL, {}), "splitreel": [self._innermost]}
        options["wrappers"] = {**wrappers, WrappersMP.DIFFUSION_MODEL: around}
        try:
            return forward(*args, **kwargs)
        finally:
            options["wrappers"] = wrappers

    @torch.compiler.disable
    def _innermost(self, _executor: Any, *args: Any, **kwargs: Any) -> Any:
        bound = _signature(type(self.network)._forward).bind(self.network, *args, **kwargs).arguments
        arguments: Arguments = {name: bound[name] for name in list(bound)[1:] if name != "kwargs"}
        arguments |= bound.get("kwargs", {})
        options, room = arguments.get("transformer_options") or {}, partial(self._room_for, args, kwargs)
        arguments = self._model.for_sending(arguments | {"transformer_options": causes.plain_options(options)})
        found = self._find(options)
        in_call = [*found.causes, *causes.in_options(self.network, options), *causes.in_inputs(arguments)]
        if self.runs_split(in_call, room):
            try:
                if (output := self._on_workers(arguments, options, found.patches)) is not None:
                    return output
                self.runs_split((), room)
            except Unsendable as error:
                self.runs_split(self._finder.give_up(found.patches, str(error)), room)
        return self._unsplit_network(options)._forward(*args, **kwargs)

    def _find(self, options: dict[str, Any]) -> Found:
        """Unknown code may have changed the network since the last call."""
        if not (self._is_known and self._is_checked) and not self.is_unsplit:
            self._changes = self._sameness.look()
        return self._finder.find(self._changes, self._patcher_in_use(), options)

    def _unsplit_network(self, options: dict[str, Any] | None) -> Any:
        """ComfyUI fetches blocks ahead only under a dynamic patcher, and it has asked the launched one."""
        if options and "prefetch_dynamic_vbars" in options:
            options["prefetch_dynamic_vbars"] = self._unsplit.is_dynamic()
        return self._unsplit.model.diffusion_model

    def _on_workers(self, arguments: Arguments, options: dict[str, Any], patches: list[CodePatch]) -> Any:
        """Raises Unsendable if the patches turn out not to run there. Nothing has changed here in that case.

        None if a weight has changed here. That is found out while the workers compute, so it costs them no time.
        """
        parcel = (
            self._finder.packer.pack(patches, causes.own_options(options), self._sameness.unread_attributes())
            if patches
            else None
        )
        inputs = ComfyInputs(
            arguments={
                name: value if name in _CHANGING else map_leaves(value, _reused) for name, value in arguments.items()
            },
            backend=causes.backend_name(options),
            settings=ambient_state(streams(arguments["x"])[0].device),
            compile=_compile_options(self._patcher()),
            patches=parcel.sent if parcel else None,
            dequantiser=self._dequantiser(),
        )
        working = self._model.activation_bytes(arguments, Layout())  # one worker may get all the work
        patcher = self._patcher_in_use()
        may_be_written = not self._is_known and is_surrounded(patcher.model_options, patcher.callbacks, options)
        try:
            with ThreadPoolExecutor(1) as thread:
                identities = thread.submit(self._sameness.weight_identities) if may_be_written else None
                results = self.handle.forward(inputs, working, **self._sent_loras())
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
        return gguf_pack.dequantiser_of(self._model.widest_layer) if self._gguf_pack else None

    def _weight_patches_of(self, patcher: Any) -> WeightPatches:
        if self._weight_patches[0] != patcher.patches_uuid:
            self._weight_patches = patcher.patches_uuid, merges.by_file(patcher.patches, model_files_in_prompt())
        return self._weight_patches[1]

    def _sent_loras(self) -> dict[str, Any]:
        """The arguments that give a call the weight patches of the patcher in use, and of its conditioning's hooks."""
        patcher = self._patcher()
        hooked = patcher.get_combined_hook_patches(patcher.current_hooks)
        is_dynamic = self.stock.is_dynamic() and not patcher.hook_patches  # for hooks, ComfyUI loads the classic way
        dtype = patcher.model.get_dtype_inference()
        version = f"{patcher.patches_uuid} {patcher.force_cast_weights} {self._hooks_version if hooked else ''}"
        version += f" {dtype}" * is_dynamic
        is_plain = not (patcher.patches or hooked or patcher.force_cast_weights or is_dynamic)
        if self._loras["lora_version"] != (None if is_plain else version):
            own = loras.applied_by_stock(self._weight_patches_of(patcher), self.stock.model)
            patches = own | {key: own.get(key, []) + more for key, more in hooked.items()}
            dynamic = loras.dynamic_loading(self.stock.model, patches, dtype) if is_dynamic else None
            sent = loras.for_sending(patches, patcher.force_cast_weights, version, dynamic)
            self._loras = {"loras": sent, "lora_version": None if is_plain else version}
        return self._loras


def network_of(patcher: Any) -> Any:
    """As its loader made it, even while an object patch stands in its place. None if the model has none."""
    return patcher.object_patches_backup.get("diffusion_model", getattr(patcher.model, "diffusion_model", None))


def _compile_options(patcher: Any) -> CompileOptions | None:
    """What ComfyUI's and KJNodes' compile nodes have noted on a MODEL."""
    asked = patcher.model_options.get("torch_compile_kwargs")
    if not asked or not isinstance(asked.get("backend"), str):
        return None
    mode, dynamic, fullgraph = asked.get("mode"), asked.get("dynamic"), bool(asked.get("fullgraph"))
    return CompileOptions(backend=asked["backend"], mode=mode, dynamic=dynamic, fullgraph=fullgraph)


def _reused(leaf: object) -> object:
    return Reused(leaf) if isinstance(leaf, torch.Tensor) else leaf
