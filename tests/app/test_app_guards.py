import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from attnswitch import InputError
from attnswitch.cli.main import main
from attnswitch.measure.loading import Parts
from attnswitch.measure.meters import Cancelled
from attnswitch.web.confinement import confined, models_in
from attnswitch.web.model_loader import SMALL, ModelLoader, _as_pasted, download
from attnswitch.web.tasks import Task, Worker
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from safetensors.torch import save_file

CPU = torch.device("cpu")
links = pytest.mark.skipif(os.name == "nt", reason="making a link needs a privilege on Windows")


def tiny():
    unet = UNet2DModel(8, block_out_channels=(32,), down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"])
    return DDPMPipeline(unet, DDPMScheduler())


@pytest.fixture
def root(tmp_path):
    for place in ("models/family/tiny", "models-private/tiny"):
        tiny().save_pretrained(tmp_path / place)
    save_file({"vae.weight": torch.ones(1)}, tmp_path / "models/checkpoint.safetensors")
    return (tmp_path / "models").resolve()


def test_models_in_the_folder_are_listed_and_loaded_once(root):
    save_file({"unet.lora_A.weight": torch.ones(1)}, root / "a lora.safetensors")
    (root / "broken.safetensors").write_bytes(b"half a download")
    assert models_in(root) == ["family/tiny", "checkpoint.safetensors"]
    loader = ModelLoader(CPU, root)
    pipe, _ = loader.load("family/tiny", Parts(), Task())
    assert isinstance(pipe, DDPMPipeline) and loader.load(' "family/../family/tiny" ', Parts(), Task())[0] is pipe


@pytest.mark.parametrize("name", ["../models-private/tiny", "{}-private/tiny", SMALL, "~", "a\0b", "x" * 5000])
def test_neither_a_model_nor_its_settings_may_be_elsewhere(root, name):
    for source, config in ((name.format(root), ""), ("checkpoint.safetensors", name.format(root))):
        with pytest.raises(InputError, match="in the models folder"):
            ModelLoader(CPU, root).load(source, Parts(config), Task())


def test_a_confined_checkpoint_fetches_no_settings(root):
    with pytest.raises(InputError, match="cannot be fetched here"):
        ModelLoader(CPU, root).load("checkpoint.safetensors", Parts(), Task())


@links
@pytest.mark.parametrize("link", ["family/tiny", "family/tiny/extra", "family/tiny/unet/extra.json"])
def test_a_link_out_of_the_folder_is_refused_at_any_depth(root, link):
    if (root / link).exists():
        (root / link).rename(root / "moved")
    (root / link).symlink_to(root.parent / "models-private/tiny")
    with pytest.raises(InputError, match="models folder"):
        confined("family/tiny", root)


@links
def test_links_within_the_folder_are_followed_even_in_a_circle(root):
    (root / "family/tiny/again").symlink_to(root / "family/tiny")
    assert confined("family/tiny", root) == root / "family/tiny"
    (root / "parts").mkdir()
    (root / "family/tiny/parts").symlink_to(root / "parts")
    (root / "parts/away").symlink_to(root.parent / "models-private")
    with pytest.raises(InputError, match="away is a link"):
        confined("family/tiny", root)


AWAY = "../../../../models-private/tiny/model_index.json"


@pytest.mark.parametrize(
    "file, settings",
    [
        ("unet/model.safetensors.index.json", {"weight_map": {"weight": AWAY}}),
        ("unet/tokenizer_config.json", {"tokenizer_file": AWAY}),
        ("unet/adapter_config.json", {"base_model_name_or_path": SMALL}),
        ("model_index.json", {"_class_name": "KandinskyV22CombinedPipeline"}),
    ],
)
def test_settings_that_lead_out_of_the_folder_are_refused(root, file, settings):
    (root / "family/tiny/README.md").write_text("A model card can name other models.")
    (root / "family/tiny" / file).write_text(json.dumps(settings))
    with pytest.raises(InputError, match="refers to files elsewhere"):
        confined("family/tiny", root)


def test_no_pickle_is_read_and_no_code_of_a_model_is_run(root):
    loader = ModelLoader(CPU, root)
    tiny().save_pretrained(root / "pickled", safe_serialization=False)
    with pytest.raises(InputError, match="Cannot load pickled") as refusal:
        loader.load("pickled", Parts(), Task())
    assert str(root) not in str(refusal.value)
    with pytest.raises(InputError, match="is a pickle"):
        loader.load("checkpoint.safetensors", Parts("pickled"), Task())
    (root / "family/tiny/unet/diffusers.py").write_text("raise SystemExit")
    with pytest.raises(InputError, match="needs code"):
        loader.load("family/tiny", Parts(), Task())


@pytest.mark.parametrize("password, folder", [("", False), ("", True), ("secret", False)])
def test_listening_needs_both_a_password_and_a_folder(password, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ATTNSWITCH_PASSWORD", password)
    assert main(["ui", "--listen", "127.0.0.1", *["--models", str(tmp_path)] * folder]) == 2
    assert "ATTNSWITCH_PASSWORD" in capsys.readouterr().err


def test_a_port_in_use_is_one_line(monkeypatch, capsys):
    for name in ("GRADIO_TEMP_DIR", "GRADIO_ANALYTICS_ENABLED"):
        monkeypatch.setenv(name, "")  # so that they are put back
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["ui", "--port", str(taken.getsockname()[1])]) == 2
    assert capsys.readouterr().err.startswith("error: Cannot listen on 127.0.0.1")


def test_the_next_job_runs_after_one_that_ran_out_of_memory_or_broke():
    runner = Worker()
    works = (lambda job: torch.empty(2**58), lambda job: 1 / 0, lambda job: None)
    jobs = [runner.submit(work, "tab", "part") for work in works]
    jobs[-1][1].result()
    runner.close()
    assert [job.status.state for job, _ in jobs] == ["failed", "failed", "done"]
    assert jobs[0][0].status.text.startswith("Out of memory.")


def test_a_download_can_be_cancelled_once_it_has_begun(tmp_path):
    class Impatient(Task):
        def say(self, text, share=None):
            if any(tmp_path.glob("models--*/blobs/*")):
                self.stop.set()
            super().say(text, share)

    job = Impatient()
    with pytest.raises(Cancelled):
        download(SMALL, job, str(tmp_path))
    assert job.status.text.startswith(f"Downloading {SMALL}")


def test_importing_the_package_loads_neither_gradio_nor_torch():
    code = "import sys, attnswitch.web; assert not {'gradio', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parent)


def test_the_address_of_a_models_hub_page_means_its_id():
    assert _as_pasted(f' "https://huggingface.co/{SMALL}/tree/main" ') == SMALL
