"""What users saved with each released commit still opens. Each file here was written by the commit in its name."""

import pickle
import subprocess
import sys
from pathlib import Path

import attnswitch
import pytest
import torch
from attnswitch.patcher.hosts.layer import layer_of
from exact import scene, tensors
from fakes import Attend

HERE = Path(__file__).parent
RELEASES = ("4c7b0cc", "b844aa1", "2915d52")
# In a process of its own, whose routers have the serial numbers that those of the saving process had.
LOAD_GRAPHS = """
import sys, torch, attnswitch, attnswitch.patcher.ops

patches = [attnswitch.patch(torch.nn.Identity(), "downcast", "fast") for _ in range(5)]
q = torch.randn(16, 2, 8, generator=torch.Generator().manual_seed(0))
parts = [x.transpose(0, 1).double() for x in q.split([11, 5])]
exact = torch.cat([(x @ x.mT / 8**0.5).softmax(-1) @ x for x in parts], 1).transpose(0, 1)
for path in sys.argv[1:]:
    out = torch.export.load(path).module()(q, torch.tensor([0, 11, 16]))
    assert (out - exact).abs().max() < 1e-5, path
assert not any(patch.report().calls for patch in patches)
"""


def load(name):
    return pickle.loads((HERE / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("release", RELEASES)
def test_a_pickled_pipeline_keeps_its_patch_and_its_plan(release):
    """A DDPMPipeline, patched with precision="fast", error_budget=0.03 and the plan of an earlier run."""
    pipe = load(f"pipeline-{release}")

    def picture():
        return pipe(num_inference_steps=2, generator=torch.Generator().manual_seed(0), output_type="np").images

    patched = picture()
    (router,) = {layer.router for module in pipe.unet.modules() if (layer := layer_of(module))}
    assert (router.settings.precision, router.settings.error_budget) == ("fast", 0.03)
    plan = router.settings.plan
    assert any(plan.choices.values()) and attnswitch.Plan.from_dict(plan.to_dict()).choices == plan.choices
    assert [(row.step, row.count) for row in router.report().layers] == [(0, 1), (1, 1)]
    attnswitch.unpatch(pipe)
    assert not any(map(layer_of, pipe.unet.modules())) and "progress_bar" not in vars(pipe)
    assert abs(picture() - patched).max() < 0.01


def test_an_exported_graph_is_exact_and_binds_to_no_patch():
    """Each is `varlen_attention(q, q, q, offsets, offsets)`."""
    subprocess.run([sys.executable, "-c", LOAD_GRAPHS, *(HERE / f"graph-{name}.pt2" for name in RELEASES)], check=True)


def test_a_pickle_keeps_its_fast_steps():
    """A minimal pipeline around an Attend, patched with "downcast", "fast" and fast_steps=(2, None)."""
    pipe, inputs = load("steps-4c7b0cc"), tensors(1, 2, 64, 64, 16)
    model, stock = pipe.components["unet"], Attend()(*inputs)
    assert [torch.equal(model(*inputs), stock) for _ in pipe.progress_bar([4, 3, 2, 1])] == [True, True, False, False]
    attnswitch.unpatch(pipe)
    assert pipe.progress_bar is list and "forward" not in vars(model)


def test_a_pickle_keeps_its_sparse_steps():
    """Patched with "cpu" and the plan in core/plan-v2.json: sparse from the third step on."""
    pipe, inputs = load("steps-b844aa1"), scene(1, 1, 4096, 16)
    model, stock = pipe.components["transformer"], Attend()(*inputs)
    assert [torch.equal(model(*inputs), stock) for _ in pipe.progress_bar([3, 2, 1])] == [True, True, False]
    attnswitch.unpatch(pipe)
    assert pipe.progress_bar is list and "forward" not in vars(model)
