"""A graph names its router by a token, and may be loaded in a process that has other routers."""

import subprocess
import sys

SAVE = """
import sys, torch, attnswitch
from attnswitch.patcher import ops

class Packed(torch.nn.Module):
    def forward(self, q, offsets):
        own = attnswitch.varlen_attention(q, q, q, offsets, offsets)
        # As release 0.1.0 wrote it, with a bare number for a token.
        return own, ops.VARLEN(q, q, q, offsets, offsets, [-1, -1], None, [-1, -1], 0.0, False, "2", False)

torch.export.save(torch.export.export(Packed(), (torch.ones(16, 2, 8), torch.tensor([0, 4, 16]))), sys.argv[1])
"""
LOAD = """
import sys, torch, attnswitch, attnswitch.patcher.ops

patches = [attnswitch.patch(torch.nn.Identity()), attnswitch.patch(torch.nn.Identity(), "downcast", "fast")]
q = torch.randn(16, 2, 8, generator=torch.Generator().manual_seed(0))
parts = [x.transpose(0, 1).double() for x in q.split([11, 5])]
exact = torch.cat([(x @ x.mT / 8**0.5).softmax(-1) @ x for x in parts], 1).transpose(0, 1)
for out in torch.export.load(sys.argv[1]).module()(q, torch.tensor([0, 11, 16])):
    assert (out - exact).abs().max() < 1e-5
assert [patch.report().calls for patch in patches] == [[], []]
"""


def test_a_saved_graph_is_exact_elsewhere_and_binds_to_no_patch_there(tmp_path):
    for script in (SAVE, LOAD):
        subprocess.run([sys.executable, "-c", script, tmp_path / "graph.pt2"], check=True)
