import re

import pytest

from lib.config import read_config, to_yaml, walk
from lib.errors import UserError
from lib.schemas.autoencoder import AutoencoderConfig
from lib.schemas.avatar import AvatarConfig
from lib.schemas.codec import CodecConfig
from lib.schemas.dit import DiTConfig
from lib.schemas.syncnet import SyncNetConfig
from tests.jobs import ROOT

SCHEMAS = {
    "syncnet": SyncNetConfig,
    "codec": CodecConfig,
    "autoencoder": AutoencoderConfig,
    "dit": DiTConfig,
    "avatar": AvatarConfig,
}
DEMO = ROOT / "configs/syncnet/demo.yaml"


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*/*.yaml")), ids=lambda p: p.name)
def test_a_shipped_config_loads_and_its_resolved_copy_is_the_same(path, tmp_path):
    schema = SCHEMAS[path.parent.name]
    cfg = read_config(schema, path)
    (tmp_path / "config.yaml").write_text(to_yaml(cfg))
    assert read_config(schema, tmp_path / "config.yaml") == cfg


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_docs_name_every_key(name):
    docs = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in (name, "training"))
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", docs))))
    assert [key for key, _, _ in walk(SCHEMAS[name]()) if key.split(".")[-1] not in words] == []


@pytest.mark.parametrize("text", ["010", "1e3", "no", "a: b", "${oc.env:HOME}", "данные 1", "[x]"])
def test_text_stays_text(text, tmp_path):
    cfg = read_config(SyncNetConfig, DEMO, [f"data.train_output_dir={text}"])
    (tmp_path / "config.yaml").write_text(to_yaml(cfg), encoding="utf-8")
    assert read_config(SyncNetConfig, tmp_path / "config.yaml").data.train_output_dir == text


@pytest.mark.parametrize(
    "override",
    [
        "data.batch_size=many",
        "data.batch_size=0",
        "data.windows_per_clip=5",
        "optimizer.lr=nan",
        "run.dtype=half",
        "runs.seed=1",
        "model.audio_encoder.norm_groups=5",
        "model.audio_encoder.downsample_factors=[0,1,1,1]",
    ],
)
def test_a_wrong_value_names_its_key(override):
    with pytest.raises(UserError, match=override.partition("=")[0]):
        read_config(SyncNetConfig, DEMO, [override])


def test_a_config_saved_on_windows(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(DEMO.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_config(SyncNetConfig, path) == read_config(SyncNetConfig, DEMO)
    path.write_text(DEMO.read_text(), encoding="utf-16")
    with pytest.raises(UserError, match="not UTF-8"):
        read_config(SyncNetConfig, path)


def test_a_section_given_twice_is_refused(tmp_path):
    (tmp_path / "config.yaml").write_text(DEMO.read_text() + "run:\n  seed: 1\n")
    with pytest.raises(UserError, match="run is given twice"):
        read_config(SyncNetConfig, tmp_path / "config.yaml")


def test_a_tilde_is_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/somewhere")
    data = read_config(
        SyncNetConfig, DEMO, ["data.train_output_dir=~/a", "data.val_data_dir=~/b"]
    ).data
    assert (data.train_output_dir, data.val_data_dir) == ("/somewhere/a", ["/somewhere/b"])
