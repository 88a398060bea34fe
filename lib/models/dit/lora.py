"""peft's LoRA on Wan's blocks, and the key layouts in which other programs take it."""

from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from ...files import atomic_file
from ...weights import Weights

COMFYUI_FILE = "comfyui.safetensors"
# Each block's adapted layers: diffusers' names, and those of Wan's own code, which ComfyUI uses.
LAYERS = {
    "attn1.to_q": "self_attn.q",
    "attn1.to_k": "self_attn.k",
    "attn1.to_v": "self_attn.v",
    "attn1.to_out.0": "self_attn.o",
    "attn2.to_q": "cross_attn.q",
    "attn2.to_k": "cross_attn.k",
    "attn2.to_v": "cross_attn.v",
    "attn2.to_out.0": "cross_attn.o",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
}


def add_lora(transformer: Any, rank: int) -> None:
    """Freezes the rest. Alpha is the rank, which every loader assumes of a file that has none."""
    from peft import LoraConfig

    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=list(LAYERS))
    transformer.requires_grad_(False).add_adapter(config)
    for parameter in transformer.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()  # peft gives it the base's dtype


def adapter_of(transformer: nn.Module) -> nn.Module:
    """The same layers in a tree of their own, whose keys are those of diffusers' LoRA files."""
    adapter = nn.Module()
    for name, layer in transformer.named_modules(prefix="transformer"):
        if name.endswith((".lora_A.default", ".lora_B.default")):
            *parents, leaf, _ = name.split(".")
            node = adapter
            for parent in parents:
                if not hasattr(node, parent):
                    node.add_module(parent, nn.Module())
                node = node.get_submodule(parent)
            node.add_module(leaf, layer)
    return adapter


def write_for_comfyui(path: Path, adapter: Weights) -> None:
    tensors = {}
    for name, tensor in adapter.items():
        renamed = name.replace("transformer.", "diffusion_model.", 1)
        for ours, theirs in LAYERS.items():
            renamed = renamed.replace(f".{ours}.", f".{theirs}.")
        tensors[renamed] = tensor.detach().cpu().contiguous()
    with atomic_file(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
