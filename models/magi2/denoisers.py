"""The preview and the refiner on a worker: built from mapped files, then kept whole, sharded or streamed."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ...parallel import memory
from ...parallel.files import FileRef
from ...parallel.layout import Mesh
from ...parallel.weights.blocks import BlockWeights
from ...parallel.weights.modes import choose_mode
from ...parallel.workers.resident import Job, Resident
from .checkpoint import assign_weights, check_tensors, map_shards
from .config import PreviewConfig, RefinerConfig, read_config
from .experts import is_expert_weight, require_grouped_products, share_experts
from .footprint import Footprint, compute_dtype
from .latents import Grid, grid_of
from .plans import Plan, Site, capacity_of, plan_call
from .preview import Preview
from .refiner import Refiner
from .split import Conditioning, Passes, preview_samples, run_preview, run_refiner

logger = logging.getLogger("splitreel")

# A call whose activations outgrow those that `weights = auto` chose for by this factor makes it choose again.
_OUTGROWN = 1.1


def map_transformer(folder: Path, config: PreviewConfig | RefinerConfig) -> dict[str, Tensor]:
    """The tensors of the preview or the refiner in the checkpoint `folder`, checked against the whole model."""
    with torch.device("meta"):
        name, whole = (
            ("preview", Preview(config)) if isinstance(config, PreviewConfig) else ("refiner", Refiner(config))
        )
    tensors = map_shards(folder / name)
    check_tensors(folder / name, whole.state_dict(), tensors)
    return tensors


class _Transformer(Resident):
    def __init__(self, job: Job, model: Preview | Refiner, tensors: dict[str, Tensor]) -> None:
        # By name within the model and within a layer: `BlockWeights` asks by both.
        self._dtypes = {name: p.dtype for part in (model, *model.layers) for name, p in part.named_parameters()}
        self._layers = assign_weights(model, tensors).layers
        self._whole = model
        self._served: list[BlockWeights] = []
        self._working = 0
        self._capacity = int(min(job.group.share_numbers(capacity_of(job)))[0])

    def offload(self) -> None:
        for weights in self._served:
            weights.offload()
        self._served = []

    def _plan(self, job: Job, grid: Grid, other_tokens: list[int]) -> tuple[Plan, Mesh | None]:
        site = Site(job.device, self._capacity, job.machine, job.weights, job.layout)
        plan = plan_call(self._whole.config, grid, other_tokens, site)
        if not plan.for_memory:
            return plan, job.plan(plan.work)
        job.note("layout", f"{plan.layout} on all {job.group.size} workers (a faster layout would not fit in memory)")
        return plan, Mesh.of(job.group, plan.layout)

    def _serve(self, job: Job, footprint: Footprint) -> tuple[BlockWeights, BlockWeights]:
        """The layers' weights, and those that always stay on the device. Nothing is placed yet."""
        stale = not self._served or (job.weights == "auto" and footprint.working > self._working * _OUTGROWN)
        # Another model may have pushed this one off some of the devices only, and choosing a mode takes all ranks.
        if any(flag for (flag,) in job.group.share_numbers(stale)):
            self.offload()
            mode = choose_mode(job, footprint.dense, footprint.outside + sum(footprint.experts) + footprint.working)
            job.make_room(footprint.total(mode))
            if mode == "stream":
                self._warn_of_small_host(job)

            def stays(name: str) -> bool:
                return mode == "shard" and is_expert_weight(name)

            def follows_layer(name: str) -> bool:
                return name.startswith("block.") and not stays(name)

            self._served = [
                BlockWeights(job, self._layers, mode, dtype_of=self._dtype_of, skip=stays),
                BlockWeights(job, [self._whole], "replicate", dtype_of=self._dtype_of, skip=follows_layer),
            ]
            self._working = footprint.working
        job.make_room(footprint.working)
        return self._served[0], self._served[1]

    def _warn_of_small_host(self, job: Job) -> None:
        """Streaming works with any amount of RAM, but without enough it goes at the speed of the disk."""
        hosts, rank = job.machine.hosts, job.group.rank
        sharing = hosts.count(hosts[rank])
        needed = sum(
            p.nbytes * (sharing if is_expert_weight(name) else 1) for name, p in self._whole.named_parameters()
        )
        available = memory.total_bytes(torch.device("cpu"))
        if needed > available and rank == hosts.index(hosts[rank]):
            logger.warning(
                "MAGI-2 streams %s of weights on this host, which has %s of RAM, so every step will read them from "
                "the disk. For more speed, add RAM, GPUs or a second host.",
                memory.gigabytes(needed),
                memory.gigabytes(available),
            )

    def _dtype_of(self, name: str, _weight: Tensor) -> torch.dtype:
        return self._dtypes[name]


class PreviewResident(_Transformer):
    """Only this rank's rows of the expert tensors are ever touched, so only they are read from the disk."""

    def __init__(self, job: Job, source: FileRef) -> None:
        folder, dtype = job.locate(source), compute_dtype(job.device)
        require_grouped_products(job.device, dtype)
        config = read_config(folder).preview
        share = share_experts(config, job.group.size)[job.group.rank]
        with torch.device("meta"):
            self.model = Preview(config, dtype, share)
        tensors = map_transformer(folder, config)
        own = {name: tensor[share.start : share.stop] for name, tensor in tensors.items() if is_expert_weight(name)}
        super().__init__(job, self.model, tensors | own)

    def predict(self, job: Job, video: Tensor, audio: Tensor, conditioning: Conditioning, timestep: int) -> Passes:
        samples, grid = preview_samples(video, audio, conditioning), grid_of(video)
        others = [sum(map(len, sample)) - math.prod(grid) for sample in samples]
        plan, mesh = self._plan(job, grid, others)
        assert mesh is not None, "every rank holds experts"
        layers, rest = self._serve(job, plan.footprint)
        rest.place(job)
        with layers.running(job):
            return [run_preview(self.model, samples, timestep, job.group, mesh, job.kernels)]


class RefinerResident(_Transformer):
    def __init__(self, job: Job, source: FileRef) -> None:
        folder = job.locate(source)
        config = read_config(folder).refiner
        with torch.device("meta"):
            self.model = Refiner(config, compute_dtype(job.device))
        super().__init__(job, self.model, map_transformer(folder, config))

    def predict(self, job: Job, video: Tensor, audio: Tensor, texts: Sequence[Tensor]) -> Passes:
        plan, mesh = self._plan(job, grid_of(video), [len(audio) + len(text) for text in texts])
        layers, rest = self._serve(job, plan.footprint)
        if mesh is None:
            for _ in range(len(texts) // plan.layout.batch):
                layers.idle_pass(job)
            return []
        rest.place(job)
        with layers.running(job):
            return run_refiner(self.model, video, audio, texts, mesh, job.kernels)
