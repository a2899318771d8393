"""Reads how a checkpoint is quantized from its config, without torch, and refuses the formats that cannot be served.

The config decides whether a checkpoint is accepted. The format of each matrix is then told by the tensors that hold it,
so the rules here on which matrices are quantized serve only to estimate the size of a model that is not downloaded.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from engine.base_model.files import downloaded_snapshot, read_side_file
from engine.records.errors import StartupError

# ModelOpt's earlier releases, and Inkling 2, describe the quantization in this file.
MODELOPT_FILE = "hf_quant_config.json"
# These files and keys of `config.json` say that a model is quantized.
QUANTIZATION_FILES = (MODELOPT_FILE, "quantize_config.json", "quant_config.json")
QUANTIZATION_KEYS = ("quantization_config", "compression_config")

_SUPPORTED = "FP8, MXFP8, MXFP4, NVFP4, or INT4 from compressed-tensors, GPTQ or AWQ"


class Scheme(NamedTuple):
    """One of a checkpoint's formats."""

    name: str
    # This counts a weight's share of the scales and zero points.
    bits: float
    # So many outputs and inputs share a scale. Zero stands for all of them.
    block: tuple[int, int]
    # It applies to the modules whose whole name matches this regular expression.
    modules: str = ".*"


@dataclass(frozen=True)
class Quantization:
    """What a config says of its checkpoint's quantization."""

    method: str
    schemes: Sequence[Scheme]
    # The modules whose whole name matches one of these regular expressions are not quantized.
    ignored: Sequence[str] = ()
    # The first version of GPTQ's format stores each zero point less one.
    has_lowered_zeros: bool = False

    @property
    def name(self) -> str:
        return " and ".join(sorted({scheme.name for scheme in self.schemes}))

    def scheme_of(self, spellings: Sequence[str]) -> Scheme | None:
        """Returns the format of a linear layer that has one of these names, or None if it is not quantized."""

        def matches(pattern: str) -> bool:
            # GPTQModel's rules are written for PCRE, and an estimate can do without one that Python cannot read.
            with suppress(re.error):
                return any(re.fullmatch(pattern, name) for name in spellings)
            return False

        if any(map(matches, self.ignored)):
            return None
        # A format that names its modules comes before one that takes all of them.
        ordered = sorted(self.schemes, key=lambda scheme: scheme.modules == ".*")
        return next((scheme for scheme in ordered if matches(scheme.modules)), None)


class _UnsupportedError(Exception):
    """Its message names the format, as in "quantized with ..."."""


def read_quantization(source: str, revision: str | None, config: dict[str, Any]) -> Quantization | None:
    """Returns a model's quantization, given the content of its `config.json`, or None if it has none."""
    parts = (config, config.get("text_config") or {})
    described = next((part[key] for part in parts for key in QUANTIZATION_KEYS if part.get(key)), None)
    try:
        # Inkling 2's config says that all its weights are in NVFP4, and only its side file lists their real formats.
        if described and config.get("model_type") == "inkling2_loop" and described.get("quant_method") == "modelopt":
            side_file = _modelopt_file(source, revision)
            described = side_file if side_file.get("quant_method") == "inkling2" else described
        if not described:
            if not (side_file := _modelopt_file(source, revision)):
                return None
            is_inkling = side_file.get("quant_method") == "inkling2"
            described = side_file if is_inkling else side_file | {"quant_method": "modelopt"}
        # Early checkpoints from bitsandbytes name no method, and nor do some from ModelOpt.
        unnamed = "modelopt" if "quant_algo" in described else "bitsandbytes"
        method = str(described.get("quant_method", unnamed)).lower()
        if method not in _READERS:
            raise _UnsupportedError(method)
        return _READERS[method](described)
    except _UnsupportedError as error:
        raise StartupError(
            f"{source} is quantized with {error}, which is not supported: "
            f"give --base-model the unquantized model, or one in {_SUPPORTED}"
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise StartupError(f"the quantization config of {source} is damaged ({error!r}): copy it again") from None


def _modelopt_file(source: str, revision: str | None) -> dict[str, Any]:
    # The file is fetched before the weights. Asking for it after them would cost each start a request to the Hub.
    return read_side_file(str(downloaded_snapshot(source, revision) or source), revision, MODELOPT_FILE)


def _fp8(described: dict[str, Any]) -> Quantization:
    if described.get("fmt", "e4m3") not in ("e4m3", "float8_e4m3fn"):
        raise _UnsupportedError(f"fp8 in {described['fmt']}")
    outputs, inputs = described.get("weight_block_size") or (0, 0)
    ignored = _containing(described.get("modules_to_not_convert") or described.get("ignored_layers"))
    return Quantization("fp8", [_fp8_scheme(outputs, inputs)], ignored)


def _mxfp4(described: dict[str, Any]) -> Quantization:
    return Quantization("mxfp4", [_MXFP4._replace(modules=r".*\.experts\..*")])


def _gptq(described: dict[str, Any]) -> Quantization:
    layout = described.get("checkpoint_format") or described.get("format") or "gptq"
    layout = "marlin" if described.get("is_marlin_format") else layout
    if layout not in ("gptq", "gptq_v2") or described.get("pack_dtype", "int32") != "int32":
        raise _UnsupportedError(f"gptq in the layout {layout}, packed in {described.get('pack_dtype', 'int32')}")
    return _packed_int4("gptq", described, has_lowered_zeros=layout == "gptq")


def _awq(described: dict[str, Any]) -> Quantization:
    layouts = {str(described.get(key) or "gemm").lower() for key in ("version", "checkpoint_format", "format")}
    if described.get("backend") == "llm-awq":
        layouts.add("llm-awq")
    if others := layouts - {"gemm"}:
        raise _UnsupportedError(f"awq in the layout {min(others)}")
    return _packed_int4("awq", described, has_lowered_zeros=False)


def _packed_int4(method: str, described: dict[str, Any], has_lowered_zeros: bool) -> Quantization:
    """Reads what GPTQ and AWQ share, including GPTQModel's `dynamic` rules, which change or skip some modules."""
    for key in ("rotation", "adapter"):
        if described.get(key):
            raise _UnsupportedError(f"{method} and its {key}")
    ignored = _containing(described.get("modules_to_not_convert"))
    schemes = []
    for rule, changes in (*(described.get("dynamic") or {}).items(), ("", {})):
        modules = f"(?:{rule.removeprefix('+:').removeprefix('-:')}).*" if rule else ".*"
        if rule.startswith("-:"):
            ignored.append(modules)
            continue
        own = described | changes
        if own["bits"] != 4:
            raise _UnsupportedError(f"{method} in {own['bits']} bits")
        schemes.append(_int4_scheme(own.get("group_size"), has_zeros=True)._replace(modules=modules))
    return Quantization(method, schemes, ignored, has_lowered_zeros)


def _compressed_tensors(described: dict[str, Any]) -> Quantization:
    for key in ("sparsity_config", "moe_sparsity_config", "transform_config"):
        # Sparse weights that are stored densely are just weights with many zeros.
        if described.get(key) and described[key].get("format") != "dense":
            raise _UnsupportedError(f"compressed-tensors and a {key}")
    if "sparse" in (described.get("format") or ""):
        raise _UnsupportedError(f"compressed-tensors in {described['format']}")
    schemes = []
    for group in (described.get("config_groups") or {}).values():
        # A group without weights quantizes only activations.
        if group.get("weights"):
            scheme = _compressed_scheme(group["weights"], group.get("format") or described.get("format"))
            schemes += [
                scheme._replace(modules=_compressed_target(each)) for each in group.get("targets") or ["Linear"]
            ]
    return Quantization("compressed-tensors", schemes, list(map(_compressed_target, described.get("ignore") or ())))


def _compressed_scheme(weights: dict[str, Any], layout: str | None) -> Scheme:
    number = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
    group, is_symmetric = max(weights.get("group_size") or 0, 0), weights.get("symmetric", True)
    if number == "int4" and layout in ("pack-quantized", "mixed-precision"):
        return _int4_scheme(group, has_zeros=not is_symmetric)
    if is_symmetric and layout in _FLOAT_LAYOUTS:
        if number == "float4" and group in (16, 32):
            return _NVFP4 if group == 16 else _MXFP4
        if number == "float8" and layout == "mxfp8-quantized":
            return _MXFP8
        if number == "float8":
            outputs, inputs = weights.get("block_structure") or (1, group)
            return _fp8_scheme(outputs, inputs)
    raise _UnsupportedError(f"compressed-tensors in {'' if is_symmetric else 'asymmetric '}{number} ({layout})")


def _compressed_target(target: str) -> str:
    if target.startswith("re:"):
        return f"(?:{target.removeprefix('re:')}).*"
    return ".*" if target == "Linear" else re.escape(target)


def _modelopt(described: dict[str, Any]) -> Quantization:
    described = described.get("quantization") or described
    algorithm = described["quant_algo"]
    layers = described["quantized_layers"] if algorithm == "MIXED_PRECISION" else {"*": described} if algorithm else {}
    schemes = []
    for name, layer in layers.items():
        if layer["quant_algo"] not in _MODELOPT_SCHEMES:
            raise _UnsupportedError(f"ModelOpt's {layer['quant_algo']}")
        modules = ".*" if name == "*" else rf"{re.escape(name)}(\..*)?"
        schemes.append(_MODELOPT_SCHEMES[layer["quant_algo"]]._replace(modules=modules))
    ignored = described.get("exclude_modules") or described.get("ignore") or ()
    return Quantization("modelopt", schemes, list(map(fnmatch.translate, ignored)))


def _inkling(described: dict[str, Any]) -> Quantization:
    """Reads Inkling 2's groups of tensors. Only its experts are quantized, and each layer's have one format."""
    schemes = []
    for group in described["model"]["parameter_groups"]:
        if scheme := {"nvfp4": _NVFP4, "mxfp8": _MXFP8}.get(group["compute_dtype"]):
            layers = "|".join(re.findall(r"layers\.(\d+)\.mlp\.experts\.", " ".join(group["tensors"])))
            schemes.append(scheme._replace(modules=rf".*\.layers\.({layers})\.mlp\.experts\..*"))
        elif group["compute_dtype"] not in ("bfloat16", "float32"):
            raise _UnsupportedError(f"inkling2 in {group['compute_dtype']}")
    return Quantization("inkling2", schemes)


def _fp8_scheme(outputs: int, inputs: int) -> Scheme:
    # In memory, each output has a float32 scale for each step of the kernels, or for each block if those are narrower.
    return Scheme("FP8", 8 + 32 / min(inputs or 128, 128), (outputs, inputs))


def _int4_scheme(group: int | None, has_zeros: bool) -> Scheme:
    group = max(group or 0, 0)
    return Scheme("INT4", 4 + max((24 if has_zeros else 16) / (group or 128), 32 / 128), (1, group))


def _containing(parts: Iterable[str] | None) -> list[str]:
    """Returns patterns for the modules whose name has one of these parts, between dots."""
    return [rf"(.*\.)?{re.escape(part).replace(re.escape('*'), '.*')}(\..*)?" for part in parts or ()]


_NVFP4 = Scheme("NVFP4", 4.5, (1, 16))
_MXFP4 = Scheme("MXFP4", 4.25, (1, 32))
_MXFP8 = Scheme("MXFP8", 8.25, (1, 32))
_FLOAT_LAYOUTS = (
    "float-quantized",
    "naive-quantized",
    "mxfp8-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
)
# The names also tell how activations are rounded, which they are not here.
_MODELOPT_SCHEMES = {
    "FP8": _fp8_scheme(0, 0),
    "FP8_PER_CHANNEL_PER_TOKEN": _fp8_scheme(1, 0),
    "FP8_PB_WO": _fp8_scheme(128, 128),
    "MXFP8": _MXFP8,
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}
_READERS: dict[str, Callable[[dict[str, Any]], Quantization]] = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "inkling2": _inkling,
}
