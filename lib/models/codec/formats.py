"""A codec's weights and settings as transformers and AudioCraft store them."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from ...errors import BadFile, require
from ...files import read_json
from ...schemas.codec import CodecConfig, CodecModelConfig
from ...weights import EXPORT_CONFIG, load_weights, read_export, read_file, save_export
from ..pretrained import load_pretrained
from .model import Codec

Weights = dict[str, Tensor]

# Our key: its name in transformers.
TRANSFORMERS_KEYS = {
    "sample_rate": "sampling_rate",
    "channels": "audio_channels",
    "causal": "use_causal_conv",
    "filters": "num_filters",
    "dimension": "hidden_size",
    "strides": "upsampling_ratios",
    "residual_layers": "num_residual_layers",
    "lstm_layers": "num_lstm_layers",
    "conv_skip": "use_conv_shortcut",
    "pad_mode": "pad_mode",
    "codebook_size": "codebook_size",
    "bandwidths": "target_bandwidths",
}
# What our model always has, and which no tensor's shape would give away.
TRANSFORMERS_FIXED = {
    "normalize": False,
    "chunk_length_s": None,
    "norm_type": "weight_norm",
    "dilation_growth_rate": 2,
    "trim_right_ratio": 1.0,
}
AUDIOCRAFT_FIXED = {
    "renormalize": False,
    "activation": "ELU",
    "norm": "weight_norm",
    "dilation_base": 2,
    "trim_right_ratio": 1.0,
    "final_activation": None,
}
AUDIOCRAFT_NAMES = {
    r"\.model\.": ".layers.",
    r"conv\.conv|convtr\.convtr": "conv",
    r"weight_g$": "parametrizations.weight.original0",
    r"weight_v$": "parametrizations.weight.original1",
    r"vq\.layers\.(\d+)\._codebook": r"layers.\1.codebook",
}


def export_codec(folder: Path, cfg: CodecConfig, model: Codec) -> None:
    """A folder that transformers.EncodecModel opens."""
    weights = {k: v for k, v in model.state_dict().items() if not k.startswith("quantizer.")}
    for stage, (codebook, usage) in enumerate(
        zip(model.quantizer.codebooks, model.quantizer.usage, strict=True)
    ):
        prefix = f"quantizer.layers.{stage}.codebook"
        weights[f"{prefix}.embed"] = codebook.clone()
        weights[f"{prefix}.embed_avg"] = codebook * usage[:, None]
        weights[f"{prefix}.cluster_size"] = usage.clone()
        weights[f"{prefix}.inited"] = torch.ones(1)
    settings = {theirs: getattr(cfg.model, ours) for ours, theirs in TRANSFORMERS_KEYS.items()}
    files = {
        "config.json": {"model_type": "encodec", "architectures": ["EncodecModel"]}
        | settings
        | TRANSFORMERS_FIXED,
        "preprocessor_config.json": {
            "feature_extractor_type": "EncodecFeatureExtractor",
            "feature_size": cfg.model.channels,
            "sampling_rate": cfg.model.sample_rate,
        },
    }
    save_export(folder, cfg, weights, json_files=files)


def _stack_codebooks(weights: Weights) -> Weights:
    stages = sum(name.endswith(".codebook.embed") for name in weights)
    books = torch.stack([weights[f"quantizer.layers.{n}.codebook.embed"] for n in range(stages)])
    return {name: tensor for name, tensor in weights.items() if "quantizer." not in name} | {
        "quantizer.codebooks": books,
        "quantizer.usage": torch.ones(books.shape[:2]),
        "quantizer.started": torch.tensor(True),
    }


def _check_fixed(source: str, settings: dict[str, Any], fixed: dict[str, Any]) -> None:
    for key, value in fixed.items():
        if settings.get(key, value) != value:
            raise BadFile(source, f"has {key} {settings[key]}, and this codec only has {value}")


def _from_audiocraft(source: str, content: dict[str, Any]) -> tuple[CodecModelConfig, Weights]:
    try:
        settings = yaml.safe_load(content["xp.cfg"])
        net = settings["seanet"]
        rvq = settings["rvq"]
        _check_fixed(source, settings["encodec"] | net | net["decoder"], AUDIOCRAFT_FIXED)
        cfg = CodecModelConfig(
            sample_rate=settings["sample_rate"],
            channels=settings["channels"],
            causal=settings["encodec"]["causal"],
            filters=net["n_filters"],
            dimension=net["dimension"],
            strides=net["ratios"],
            residual_layers=net["n_residual_layers"],
            lstm_layers=net["lstm"],
            conv_skip=not net["true_skip"],
            pad_mode=net["pad_mode"],
            codebook_size=rvq["bins"],
        )
        cfg.bandwidths = [(rvq["n_q"] * cfg.codebook_rate + 0.5) / 1000]  # safe from rounding down
    except (KeyError, TypeError, yaml.YAMLError) as error:
        raise BadFile(source, f"has no EnCodec settings in xp.cfg ({error!r})") from None
    weights = {}
    for name, tensor in content["best_state"].items():
        for pattern, replacement in AUDIOCRAFT_NAMES.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    return cfg, _stack_codebooks(weights)


def read_codec(source: str) -> tuple[CodecModelConfig, Weights]:
    """From our export or checkpoint, an AudioCraft export, or a transformers name or folder."""
    path = Path(source)
    if (path / EXPORT_CONFIG).exists():
        cfg, weights = read_export(path, CodecConfig)
        return cfg.model, _stack_codebooks(weights)
    if (path / "compression_state_dict.bin").exists():
        path = path / "compression_state_dict.bin"
    if path.is_file():
        content = read_file(path)
        if "best_state" in content:
            return _from_audiocraft(source, content)
        if "quantizer.codebooks" not in content.get("ema", {}):
            raise BadFile(
                path, "is neither a checkpoint of train_codec.py nor an AudioCraft export"
            )
        saved = {key: content["experiment"][f"model.{key}"] for key in TRANSFORMERS_KEYS}
        return CodecModelConfig(**saved), content["ema"]
    if path.is_dir() and not (
        (path / "config.json").exists()
        and read_json(path / "config.json").get("model_type") == "encodec"
    ):
        raise BadFile(path, "holds no codec; give the export folder of a run")

    from transformers import EncodecModel

    model = load_pretrained(EncodecModel, source, "the codec")
    settings = model.config.to_dict()
    _check_fixed(source, settings, TRANSFORMERS_FIXED)
    ours = CodecModelConfig(**{key: settings[name] for key, name in TRANSFORMERS_KEYS.items()})
    ours.strides = list(ours.strides)
    ours.bandwidths = list(ours.bandwidths)
    return ours, _stack_codebooks(model.state_dict())


def load_codec(source: str) -> Codec:
    cfg, weights = read_codec(source)
    model = Codec(cfg)
    load_weights(model, weights, source)
    return model.eval().requires_grad_(False)


def init_codec(model: Codec, source: str, may_differ: list[str]) -> None:
    """Padding, causality and the sample rate change no shape, so the settings are compared too."""
    theirs, weights = read_codec(source)
    if theirs.codebooks >= model.cfg.codebooks:  # fewer bitrates are the first codebooks
        theirs.bandwidths = model.cfg.bandwidths
        for name in ("quantizer.codebooks", "quantizer.usage"):
            weights[name] = weights[name][: model.cfg.codebooks]
    needed = [
        f"model.{key}={str(value).lower().replace(' ', '')}"
        for key, value in dataclasses.asdict(theirs).items()
        if value != getattr(model.cfg, key) and f"model.{key}" not in may_differ
    ]
    require(
        not needed,
        f"{source} has other settings. Add {' '.join(needed)}, "
        "or list the keys that may differ in ckpt.init_may_differ",
    )
    load_weights(model, weights, source, may_differ)
    if not model.quantizer.codebooks.any():  # they were among what may differ
        model.quantizer.started.fill_(False)
