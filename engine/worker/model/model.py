"""The base model as the trainer and the sampler see it. Its own weights are never written to."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import structlog
from torch import Size, Tensor, nn

from engine.base_model.families import family_of
from engine.records.errors import StartupError
from engine.records.launch import WorkerSettings
from engine.worker.batch.packed import CHUNK_TOKENS, PAGE_TOKENS, Mode, PackedBatch
from engine.worker.device import Device
from engine.worker.kernels.base_weight import FP8, BaseWeight
from engine.worker.kernels.interface import Kernels
from engine.worker.kernels.torch.kernels import TorchKernels
from engine.worker.layers.assembly import build_layer
from engine.worker.layers.builder import Builder
from engine.worker.layers.decoder_layer import DecoderLayer
from engine.worker.layers.head import Head
from engine.worker.layers.sharded_layout import ShardedLayout
from engine.worker.layers.sharding import Shard
from engine.worker.layers.streams import GatedStreams
from engine.worker.layout import Weights
from engine.worker.model.backends import choose_numerics, has_shared_outer_layout, why_no_kernels, why_not_native
from engine.worker.model.decoder import Decoder, Forward, NativeDecoder
from engine.worker.model.graphs import GraphedDecoder
from engine.worker.model.loading import kept_quantized, load_model, load_skeleton
from engine.worker.model.media_tokens import read_media_tokens_as_padding
from engine.worker.model.mtp_head import MtpHead, build_head
from engine.worker.model.mtp_weights import (
    DamagedHeadError,
    head_skeleton,
    quantized_in_head,
    randomize_head,
    read_head,
)
from engine.worker.model.quantized_parameters import QuantizedParameter, parameters_under, placeholder
from engine.worker.model.refusals import refusing_on_failure
from engine.worker.model.sizes import is_tied, packs_weights
from engine.worker.model.stepwise import KEEP_ALL, Recompute
from engine.worker.model.targets import build_layout
from engine.worker.model.transformers_backend.decoder import TransformersDecoder
from engine.worker.model.vision import load_tower

log = structlog.get_logger()


class Model:
    """A loaded base model: its decoder on the chosen backend, its output layer, and the layout of its adapters.

    `module` is transformers' model, whose parameters share their memory with the native layers. `native` is None on the
    transformers backend, and `graphs` is None where CUDA graphs are not used. `mtp_head` is None unless the checkpoint
    has one and speculation is on. `layout` is that of this rank's buffers, and is `sharded` if the model is split.
    """

    def __init__(self, settings: WorkerSettings, device: Device, shard: Shard) -> None:
        self.name = settings.base_model
        self.settings, self.device = settings, device
        skeleton, published = load_skeleton(settings, device)
        self.config = skeleton.config.get_text_config()
        self._family = family_of(self.config.model_type)
        not_native = why_not_native(self.config)
        if not_native:
            _check_transformers_backend(settings, self.config.model_type, not_native)
        self.has_kernels = device.has_kernels and not not_native and _suits_kernels(self.config)
        self.is_exact = choose_numerics(settings, self.has_kernels, not_native)
        torch_kernels = TorchKernels(device, packs_weights(skeleton, settings, device))
        self.kernels = self._gpu_kernels() if self.has_kernels else torch_kernels
        self.shard = shard._replace(sum_in_order=self.kernels.sum_in_order)
        self._is_on_transformers = bool(not_native)
        with self.on_trial():
            whole = build_layout(skeleton, published, shares_outer=has_shared_outer_layout(self.config))
        self.sharded = ShardedLayout(whole, self.shard) if shard.ranks > 1 else None
        self.layout = self.sharded or whole
        self.cache_dtype = FP8 if settings.kv_cache_dtype == "fp8" else device.dtype
        # These are the parameters of `module` that were freed, each with a function that rebuilds its values.
        self.emptied: dict[Tensor, Callable[[], Tensor]] = {}
        self.linear_weights: list[BaseWeight] = []

        self.native: NativeDecoder | None = None
        self.graphs: GraphedDecoder | None = None
        kept = kept_quantized(skeleton, settings)
        if not_native:
            self.module = load_model(settings, device, kept=kept)
            stacks = {self.module.get_parameter(name): each.read(device.where) for name, each in kept.items()}
            self.emptied |= {each: partial(values.dequantized, device.dtype) for each, values in stacks.items()}
            with self.on_trial():
                self._decoder: Decoder = TransformersDecoder(self.module, self.layout, torch_kernels, device, stacks)
        else:
            layers: list[DecoderLayer] = []
            self.module = load_model(
                settings, device, lambda _, layer: layers.append(self._build(layer, layers, kept)), kept
            )
            decoder = self.module.get_decoder()
            final, builder = getattr(decoder, self._family.final_norm), self._builder(decoder, "")
            norm = GatedStreams(final, builder) if self._family.layer == "gated_streams" else builder.norm(final)
            self._decoder = self.native = NativeDecoder(decoder, layers, norm, self.kernels, device)
            if self.has_kernels and settings.compile and device.has_graphs:
                self._decoder = self.graphs = GraphedDecoder(self.native, device, self.config.hidden_size)
        read_media_tokens_as_padding(self.module)
        self.mtp_head = self._load_mtp_head(skeleton, self.native) if self.native else None
        self.tower = load_tower(settings, published, device) if self.native else None
        self.layout.parameters = dict(self.module.named_parameters())
        self.layout.emptied = self.emptied
        softcap = getattr(self.config, "final_logit_softcapping", None) or 0.0
        output = self.module.get_output_embeddings()
        self.head = Head(output, whole.targets[-1], softcap, is_tied(self.module), self._builder(output, ""))
        if self.sharded:
            self.sharded.finish()

    @property
    def is_recurrent(self) -> bool:
        return bool(self.native and self.native.recurrent)

    @property
    def has_kv_shared_layers(self) -> bool:
        """Whether the last layers attend to earlier layers' keys and values, so that most of a prompt can skip them."""
        return bool(self.native and self.native.kv_shared_layers)

    @property
    def state_shape(self) -> Size:
        """The shape of one sequence's recurrent state, which is float32."""
        return self.native.state_shape if self.native else Size([0, 0])

    @property
    def sharing_tokens(self) -> int:
        """The number of tokens that the length of a shared prefix must be a multiple of."""
        return CHUNK_TOKENS if self.is_recurrent else PAGE_TOKENS

    @property
    def training_graph_tokens(self) -> int:
        """The most tokens in a micro-batch that runs as a CUDA graph, or 0 while there are no training graphs."""
        return self.graphs.most_rows(Mode.TRAIN) if self.graphs else 0

    def runs_as_graph(self, batch: PackedBatch) -> bool:
        """Returns whether `forward` replays a CUDA graph for the batch. A graph owns the memory of its activations."""
        return self.graphs is not None and self.graphs.accepts(batch)

    def on_trial(self) -> AbstractContextManager[None]:
        """Returns a context for start-up, in which an error on the transformers backend refuses the model."""
        stage = "in transformers' own layers, as the server calls them"
        return refusing_on_failure(self.config.model_type, stage) if self._is_on_transformers else nullcontext()

    def forward(self, batch: PackedBatch, recompute: Recompute = KEEP_ALL) -> Forward:
        """Runs the batch up to its final hidden states.

        The caller runs this, the head and the backward pass inside `use_full_weights(batch.full_weights)`.
        """
        result = self._decoder.forward(batch, recompute)
        if self.native and self.native.returns_streams and batch.cache:
            return Forward(result.hidden[:, : self.config.hidden_size].contiguous(), result.backward, result.hidden)
        return result

    @contextmanager
    def use_full_weights(self, full: Weights | None) -> Iterator[None]:
        """Returns a context in which a fully fine-tuned model's weights take the place of the base model's.

        Each gradient is added to that model's float32 buffer as soon as it has been computed.
        """
        if full is None:
            yield
            return
        parameters = self.layout.parameters
        hooks = []
        base = {name: parameter.data for name, parameter in parameters.items()}
        for name, values in self.layout.parameter_views(full.values):
            parameters[name].data = values
        if full.gradient is not None:
            for name, total in self.layout.parameter_views(full.gradient):
                trained = parameters[name].requires_grad_()
                hooks.append(trained.register_post_accumulate_grad_hook(partial(_move_gradient, total)))
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
            for name, parameter in parameters.items():
                parameter.requires_grad_(False)
                parameter.data = base[name]
                parameter.grad = None

    def _load_mtp_head(self, skeleton: Any, decoder: NativeDecoder) -> MtpHead | None:
        """Returns the checkpoint's MTP head, or None. No result depends on it, so a damaged one is only left out."""
        if not (module := head_skeleton(skeleton, self.settings)):
            return None
        kept = quantized_in_head(module, self.settings)
        if self.settings.random_weights:
            randomize_head(module, skeleton, self.device.where)
        else:
            try:
                read_head(module, self.settings, self.device, kept)
            except DamagedHeadError as error:
                log.warning("sampling without the checkpoint's MTP head, which is damaged", why=str(error))
                return None
        # The layer borrows the targets of one with the same shapes, though it never runs with an adapter.
        layer = module.requires_grad_(False).layers[0]
        with self._building(layer, module.template, parameters_under(kept, 0)) as builder:
            # A draft reads these weights once for each of its tokens, and need not be exact.
            has_fast_fp8 = self.device.is_gpu and self.has_kernels and self.device.has_fp8
            quantize = builder.quantize or ("fp8" if has_fast_fp8 and not kept else None)
            own = replace(builder, quantize=quantize, emptied={}, weights=[])
            decoder.returns_streams = decoder.streams > 1
            return build_head(module, decoder, self.config, self.cache_dtype, own)

    def _build(
        self, module: nn.Module, earlier: list[DecoderLayer], kept: Mapping[str, QuantizedParameter]
    ) -> DecoderLayer:
        index = len(earlier)
        with self._building(module, index, parameters_under(kept, index)) as builder:
            return build_layer(module, earlier, self.config, self.cache_dtype, builder)

    @contextmanager
    def _building(self, layer: nn.Module, index: int, kept: Mapping[str, QuantizedParameter]) -> Iterator[Builder]:
        """Returns a context with a layer's builder. It reads `kept`, the parameters that stay quantized."""
        where, dtype = self.device.where, self.device.dtype
        stored = {name: parameter.read(where) for name, parameter in kept.items()}
        for name, weights in stored.items():
            # The scales of an FP8 cache are worked out from the values of these.
            if self.cache_dtype == FP8 and name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
                layer.get_parameter(name).data = weights.dequantized(dtype)
        shapes = {parameter: parameter.shape for parameter in layer.parameters()} if kept else {}
        yield replace(self._builder(layer, f".layers.{index}."), stored=stored)
        # A full fine-tune needs the shapes of the parameters that the builder has emptied.
        for parameter, shape in shapes.items():
            if not parameter.numel():
                parameter.data = placeholder(shape, where, dtype)

    def _gpu_kernels(self) -> Kernels:
        # A machine without a GPU may not have Triton.
        from engine.worker.kernels.triton.kernels import TritonKernels

        return TritonKernels(self.device, self.settings.max_lora_rank, self.is_exact)

    def _builder(self, module: nn.Module, path: str) -> Builder:
        """Returns a builder for the module whose targets have `path` in their names. An empty path gives none."""
        inside = (each for each in self.layout.whole.targets if path and path in each.name)
        targets = {each.name.partition(path)[2]: each for each in inside}
        return Builder(
            kernels=self.kernels,
            shard=self.shard,
            sharded=self.sharded,
            dtype=self.device.dtype,
            quantize=self.settings.quantize,
            norm_offset=self._family.norm_offset,
            targets=targets,
            names={child: name for name, child in module.named_modules()},
            emptied=self.emptied,
            weights=self.linear_weights,
        )


def _check_transformers_backend(settings: WorkerSettings, model_type: str, why: str) -> None:
    """Refuses the flags that only the native backend supports, and warns that this backend is slower."""
    asked = {
        "--tensor-parallel-size": settings.tensor_parallel_size > 1,
        "--quantize": settings.quantize,
        "--kv-cache-dtype": settings.kv_cache_dtype != "auto",
    }
    for flag, is_given in asked.items():
        if is_given:
            raise StartupError(f"{flag} does not support {model_type}, since {why}: leave it out")
    log.warning("serving on the transformers backend, which is slower than the native one", why=why)


def _suits_kernels(config: Any) -> bool:
    if why := why_no_kernels(config):
        log.warning("serving without GPU kernels, which is several times slower", why=why)
    return not why


def _move_gradient(total: Tensor, parameter: Any) -> None:
    total += parameter.grad
    parameter.grad = None
