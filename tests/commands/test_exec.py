"""`attnswitch exec` on small scripts that call attention as the repositories of well-known models do."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import attnswitch
import pytest
import torch
from attnswitch.cli.main import main
from attnswitch.patcher.device import describe
from attnswitch.patcher.plan import Choice
from backends.libraries import folder_of

ROOT = Path(attnswitch.__file__).parent
PRELUDE = """
import sys, torch, torch.nn.functional as F
from exact import assert_exact, exact, tensors
x = tensors(1, 2, 8, 8, 8)[0]
by_token, expected = x.transpose(1, 2), exact(x, x, x)
"""
posix = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals or gloo's launcher")


@pytest.fixture
def run(tmp_path):
    def run(script, *arguments, folders=(), launcher=(str(ROOT),)):
        (tmp_path / "job.py").write_text(PRELUDE + script)
        paths = [*map(str, folders), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
        done = subprocess.run(
            [sys.executable, *launcher, "exec", "--report", "report.json", *(arguments or ["job.py"])],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert (tmp_path / "report.json").exists(), done.stderr
        done.report = json.loads((tmp_path / "report.json").read_text())
        return done

    return run


def counts(report, *fields):
    found = Counter()
    for row in report["calls"]:
        found[tuple(row[field] for field in fields)] += row["count"]
    return dict(found)


EVERY_LIBRARY = """
import importlib.metadata, os, threading
assert importlib.metadata.packages_distributions()["flash_attn"]  # transformers 5.5 asks, before any import of it
from torch.nn.attention.bias import causal_lower_right
try:
    import flash_attn
    from flash_attn.flash_attn_interface import _flash_attn_forward, flash_attn_varlen_func
except ImportError:
    flash_attn_varlen_func = None
import xformers.ops
from sageattention.core import sageattn
from sageattention import sageattn_qk_int8_pv_fp16_cuda, sageattn_varlen
from flash_attn.flash_attn_interface import flash_attn_unpadded_func, flash_attn_unpadded_qkvpacked_func
from flash_attn.layers.rotary import apply_rotary_emb

def scripted(x):
    return F.scaled_dot_product_attention(x, x, x)

assert __name__ == "__main__" and sys.argv[1:] == ["--report", "a b", "--", "-m"], sys.argv
assert sys.path[0] == os.path.dirname(__file__)
os.chdir("..")
offsets, blocks = torch.tensor([0, 8]), xformers.ops.fmha.BlockDiagonalMask.from_seqlens([8], [8])
assert_exact(flash_attn_varlen_func(*[by_token[0]] * 3, offsets, offsets, 8, 8).transpose(0, 1), expected[0])
assert_exact(xformers.ops.memory_efficient_attention(*[by_token] * 3, attn_bias=blocks).transpose(1, 2), expected)
assert_exact(sageattn(x, x, x), expected)
assert_exact(F.scaled_dot_product_attention(query=x, key=x, value=x), expected)
assert_exact(F.scaled_dot_product_attention(x[:, :, 5:], x, x, causal_lower_right(3, 8)),
             exact(x[:, :, 5:], x, x, window=(-1, 0)))
assert_exact(torch.jit.script(scripted)(x), expected)
try:
    F.scaled_dot_product_attention(x, x.double(), x)
except RuntimeError as error:
    print(error)
threading.Thread(target=lambda: (threading.main_thread().join(), scripted(x))).start()
sys.exit(7)
"""


@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]])
def test_a_script_runs_unchanged_with_every_library_routed(run, target):
    done = run(EVERY_LIBRARY, "--backend", "chunked", *target, "--report", "a b", "--", "-m")
    assert done.returncode == 7, done.stderr
    assert counts(done.report, "backend") == {("chunked",): 6}
    assert "same dtype" in done.stdout
    assert "6 attention calls" in done.stderr


SAMPLER = """
import attnswitch.patcher.hosts.functions as functions
class Block(torch.nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(F.scaled_dot_product_attention(x, x, x), x, x)
class Denoiser(torch.nn.Sequential):
    def forward(self, x, t):
        return super().forward(x)
class Words(torch.nn.Sequential):
    def forward(self, ids):
        return self[0](x)
class Decoder(Block): pass
model, seen = Denoiser(Block(), Block()), []
Words(Block())(torch.ones(1, 8, dtype=torch.long))
functions.script_router.observer = lambda call, at, run: seen.append((at.layer, at.step, at.steps, at.branch)) or run()
def sample(timesteps):
    for t in timesteps:
        model(x, t), model(x, t)
sample(torch.tensor([1, 0.7, 0.2]))
calls = [(layer, 2 * passes + call) for passes in (0, 1) for layer in ("Denoiser.0", "Denoiser.1") for call in (0, 1)]
assert seen == [(layer, step, 3, branch) for step in range(3) for layer, branch in calls], seen
Decoder()(x)
"""


def test_layers_and_steps_are_found_and_text_encoders_stay_exact(run, tmp_path):
    options = "--backend downcast --precision fast --exact-steps 1 --save-plan plan.json job.py"
    done = run(SAMPLER, *options.split())
    assert done.returncode == 0, done.stderr
    assert counts(done.report, "component", "backend") == {
        ("text encoder", "stock"): 2,
        ("Denoiser", "stock"): 8,
        ("Denoiser", "downcast"): 16,
        ("vae", "downcast"): 2,
    }
    assert not done.report["notes"], "a VAE has no steps to miss"
    pinned = run(SAMPLER, "--plan", "plan.json", "job.py")
    assert counts(pinned.report, "component", "route") == counts(done.report, "component", "route")


@pytest.mark.parametrize(
    "script,pin,words",
    [
        ("", "--plan plan.json", "made no attention call"),
        ("F.scaled_dot_product_attention(x, x, x)\nsys.exit(1)", "", "because the script failed"),
        ("import os\nos.chdir('..')\nF.scaled_dot_product_attention(x, x, x)", "--plan plan.json", "went unused"),
    ],
)
def test_a_script_that_ends_early_takes_nothing_from_a_saved_plan(run, tmp_path, script, pin, words):
    plan = attnswitch.Plan()
    plan.add(describe(torch.device("cpu")), "a later call", Choice("cpu/dense"))
    plan.save(tmp_path / "plan.json")
    done = run(script, *pin.split(), "--save-plan", "plan.json", "job.py")
    assert words in done.stderr
    assert attnswitch.Plan.load(tmp_path / "plan.json").choices == plan.choices


@posix
def test_a_full_disk_leaves_the_old_report(run, tmp_path):
    (tmp_path / "report.json").write_text('"old"')
    done = run("import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))")
    assert done.report == "old" and "error: Cannot write" in done.stderr


def test_a_script_that_assumes_cuda_once_flash_attn_imports_is_told_the_flag(run):
    script = """
try:
    import flash_attn
    assert x.is_cuda
except ModuleNotFoundError:
    F.scaled_dot_product_attention(x, x, x)
"""
    failed = run(script)
    assert failed.returncode == 1
    assert "AssertionError" in failed.stderr
    assert "add `--without flash_attn`." in failed.stderr
    assert f"{sys.executable} -O " in failed.report["notes"][1]
    done = run(script, "--without", "flash_attn", "job.py")
    assert (done.returncode, counts(done.report, "backend")) == (0, {("stock",): 1})


@pytest.mark.skipif(torch.__version__ < "2.10", reason="xformers 0.0.35 needs torch 2.10")
def test_installed_packages_are_routed_and_keep_their_other_parts(run, tmp_path):
    (tmp_path / "sageattention").mkdir()  # laid out as version 2 is, where `sageattn` picks a kernel by name
    (tmp_path / "sageattention/__init__.py").write_text("from .core import *")
    (tmp_path / "sageattention/core.py").write_text(
        "import torch\n"
        "def sageattn(*args, **kwargs): return sageattn_qk_int8_pv_fp8_cuda(*args)\n"
        "def sageattn_qk_int8_pv_fp8_cuda(q, k, v, **kwargs):\n"
        "    return (q @ k.mT / q.shape[3] ** 0.5).softmax(3).half().float() @ v\n"
    )
    script = """
import flash_attn, sageattention, xformers.ops as ops
from xformers.ops.fmha import attn_bias as masks
assert ops.swiglu
for mask in masks.LowerTriangularMask(), masks.BlockDiagonalMask.from_seqlens([3, 5]).make_causal():
    out = ops.memory_efficient_attention(by_token, by_token, by_token, mask)
    assert_exact(out.transpose(1, 2), exact(x, x, x, mask.materialize((8, 8))))
from attnswitch.patcher.shims.xformers import BlockDiagonalPaddedKeysMask as Ours
real, ours = (kind.from_seqlens([5, 3], 4, [3, 1]) for kind in (masks.BlockDiagonalPaddedKeysMask, Ours))
for mask in real, ours:
    out = ops.memory_efficient_attention(by_token, by_token, by_token, mask)
    assert_exact(out.transpose(1, 2), exact(x, x, x, real.materialize((8, 8))))
own = (x @ x.mT / 8**0.5).softmax(3).half().float() @ x
for function in sageattention.sageattn, sageattention.core.sageattn, sageattention.sageattn_qk_int8_pv_fp8_cuda:
    assert torch.equal(function(x, x, x), own)
assert torch.equal(sageattention.sageattn(x, x, x, novelty=1), own)
from attnswitch.patcher.backends import sage
from attnswitch.patcher.call import Options
assert sage._dense(*tensors(1, 1, 8, 8192, 64), None, Options(1.0)).shape == (1, 1, 8, 64)
"""
    done = run(script, folders=[folder_of("xformers")])
    assert done.returncode == 0, done.stderr
    assert sum(counts(done.report).values()) == 8


def test_a_scripts_working_sage_is_the_baseline_and_is_guarded(run, tmp_path):
    (tmp_path / "sageattention.py").write_text(
        "factor = 1.01\n"
        "def sageattn(q, k, v, **kwargs): return (q @ k.mT / q.shape[3] ** 0.5).softmax(3) @ v * factor\n"
    )
    script = """
import sageattention
assert_exact(sageattention.sageattn(x, x, x), expected * 1.01)
sageattention.factor = torch.nan
assert_exact(sageattention.sageattn(x, x, x), expected)
"""
    done = run(script)
    assert done.returncode == 0, done.stderr
    assert counts(done.report, "backend") == {("stock",): 1, ("cpu",): 1} and "gave NaN" in done.report["notes"][0]


def test_a_scripts_sage_keeps_any_call_and_is_guarded_in_each(run, tmp_path):
    (tmp_path / "sageattention.py").write_text(
        "def sageattn(q, k, v, return_lse=False, **ignored):\n"
        "    out = (q @ k.mT / q.shape[3] ** 0.5).softmax(3) @ v * factor\n"
        "    return (out, None) if return_lse else out\n"
    )
    script = """
import sageattention
for options in ({"scale": x.shape[3] ** -0.5}, {"output_dtype": x.dtype}, {"return_lse": True}):
    for sageattention.factor, right in ((1.01, 1.01), (torch.nan, 1), (1000, 1)):
        out = sageattention.sageattn(x, x, x, **options)
        assert_exact(out[0] if isinstance(out, tuple) else out, expected * right)
sageattention.factor = 1.01
for ignored in ({"scale": 3.0}, {"attn_mask": torch.arange(x.shape[2]) < 2}):
    assert_exact(sageattention.sageattn(x, x, x, **ignored), expected * 1.01)
"""
    done = run(script)
    assert done.returncode == 0, done.stderr


def test_two_experts_share_one_run_and_a_skipped_layer_stays_skipped(run):
    script = """
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from families import build, output
from attnswitch.patcher.hosts import functions
(high, inputs), (low, _), seen = build("wan"), build("wan"), []
functions.script_router.observer = lambda call, at, run: seen.append((at.step, at.steps)) or run()
def sample(timesteps):
    for t in timesteps:
        output(high if t > 875 else low, inputs | {"timestep": t.expand_as(inputs["timestep"])})
sample(torch.tensor([1000, 937, 833, 625]))
assert list(dict.fromkeys(seen)) == [(step, 4) for step in range(4)], seen
qwen, inputs = build("qwen_image")
plain = output(qwen, inputs)
apply_layer_skip(qwen, LayerSkipConfig([0], skip_attention=False, skip_ff=False, skip_attention_scores=True))
assert (output(qwen, inputs) - plain).norm() > 0.01 * plain.norm()
"""
    done = run(script, "--backend", "cpu", "--precision", "sparse", "job.py")
    assert done.returncode == 0, done.stderr


def test_a_replacement_of_sdpa_before_attnswitch_is_imported_changes_no_result():
    script = """
F.scaled_dot_product_attention = lambda q, k, v, *args, **kwargs: (q @ k.mT).softmax(-1) @ v
import attnswitch
from fakes import Attend
mask = torch.arange(8) < 3
for backend in "auto", "stock", "cpu", "chunked":
    assert_exact(attnswitch.attention(x, x, x, mask[None], backend=backend, strict=True), exact(x, x, x, mask))
model = torch.nn.Sequential(Attend())
before = model[0](x, x, x)
handle = attnswitch.patch(model)
assert torch.equal(model[0](x, x, x), before)
assert list(handle.report().not_reached) == ["0"] and "replaced by __main__.<lambda>" in handle.report().notes[0]
"""
    paths = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    subprocess.run([sys.executable, "-c", PRELUDE + script], check=True, env=os.environ | {"PYTHONPATH": paths})


@posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_ends_the_script_as_it_would_and_the_report_is_kept(run, name):
    script = f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
F.scaled_dot_product_attention(x, x, x)
signal.raise_signal(signal.{name})
"""
    done = run(script)
    assert (done.returncode, len(done.report["calls"])) == (-getattr(signal, name), 1)


def test_the_report_is_kept_when_a_web_ui_exits_at_once(run):
    done = run("import os\nF.scaled_dot_product_attention(x, x, x)\nos._exit(3)")
    assert (done.returncode, len(done.report["calls"])) == (3, 1)


@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"], ["folder"]])
def test_the_script_is_still_main_for_its_threads_and_exit_handlers(run, tmp_path, target):
    script = """
import atexit, pickle, sys
class Checkpoint: pass
atexit.register(lambda: print(pickle.loads(pickle.dumps(Checkpoint)) is Checkpoint, sys.argv[0]))
"""
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "__main__.py").write_text(script)
    done = run(script, *target)
    own_name = tmp_path.resolve() / "job.py" if "-m" in target else target[0]
    assert done.stdout.strip() == f"True {own_name}", done.stderr


def test_a_spawned_process_is_routed_too(run):
    script = """
from flash_attn import flash_attn_func
def work(rank):
    flash_attn_func(by_token, by_token, by_token)
if __name__ == "__main__":
    torch.multiprocessing.spawn(work)
"""
    done = run(script, "--backend", "chunked", "job.py")
    assert done.returncode == 0, done.stderr
    assert "1 attention call: 1 on chunked" in done.stderr


@posix
def test_each_rank_of_torchrun_writes_its_own_report(run, tmp_path):
    script = "import os\nfor _ in range(int(os.environ['RANK']) + 1): F.scaled_dot_product_attention(x, x, x)"
    torchrun = "-m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --nproc-per-node 2"
    done = run(script, launcher=[*torchrun.split(), "--local-addr", "127.0.0.1", str(ROOT)])
    second = json.loads((tmp_path / "report.rank1.json").read_text())
    assert (done.returncode, counts(done.report), counts(second)) == (0, {(): 1}, {(): 2})


def test_a_budget_without_a_precision_is_said_to_do_nothing(run):
    done = run("F.scaled_dot_product_attention(x, x, x)", "--error-budget", "0.1", "job.py")
    assert done.returncode == 0 and "does nothing without --precision" in done.stderr


@pytest.mark.parametrize(
    "arguments,words",
    [
        ("", "No script was given"),
        ("python job.py", "no `python` before it"),
        ("--report job.py job.py", "the script itself"),
        ("--report job.py/report.json job.py", "Cannot write"),
        ("--plan p.json --report ./p.json job.py", "also given to --plan"),
        ("--report p.json --save-plan p.json job.py", "also given to --report"),
        ("--backend flush job.py", "Unknown backend"),
        ("--backend sparse job.py", "set precision to 'sparse'"),
        ("--exact-steps -1 job.py", "--exact-steps is -1"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_runs(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("job.py").write_text("raise SystemExit(9)")
    assert main(["exec", *arguments.split()]) == 2
    assert words in capsys.readouterr().err
