"""Our models against what the originals' code returned for the same weights and inputs."""

import json

import torch
from safetensors.torch import load_file

from lib.config import read_config
from lib.losses.syncnet import cosine_bce
from lib.mel import sync_mel
from lib.models.syncnet import SyncNet, build_syncnet
from lib.schemas.syncnet import SyncNetConfig
from lib.weights import load_weights, read_weights
from tests.jobs import ROOT


def assert_matches(ours, expected, tolerance=1e-4):
    atol = tolerance * expected.abs().max().item()
    torch.testing.assert_close(ours.reshape(expected.shape), expected, rtol=0, atol=atol)


def assert_full_size(weights, folder):
    shapes = {name: list(tensor.shape) for name, tensor in weights.items()}
    assert shapes == json.loads((folder / "full_size_shapes.json").read_text())


def test_syncnet_embeddings_and_loss(shared):
    folder = shared / "reference" / "syncnet"
    expected = load_file(folder / "expected.safetensors")
    cfg = read_config(SyncNetConfig, folder / "config.yaml")
    model = build_syncnet(cfg, tuple(expected["frames"].shape[1:])).eval()
    load_weights(model, read_weights(next(folder.glob("*.pt"))), "reference")
    visual, audio = model(expected["frames"].float(), expected["mel"].float())
    assert_matches(visual, expected["vision_embeds"])
    assert_matches(audio, expected["audio_embeds"])
    assert_matches(cosine_bce(visual, audio, expected["y"].flatten() > 0), expected["loss"])


def test_syncnet_mel(shared):
    expected = load_file(shared / "reference" / "syncnet" / "expected.safetensors")
    assert_matches(sync_mel(expected["wave"].float()), expected["wave_mel"])


def test_syncnet_full_size_names_and_shapes(shared):
    cfg = read_config(SyncNetConfig, ROOT / "configs/syncnet/pixel_16.yaml").model
    with torch.device("meta"):
        model = SyncNet(cfg.audio_encoder, cfg.visual_encoder)
    assert_full_size(model.state_dict(), shared / "reference" / "syncnet")
