"""The shape of WanVideoWrapper's transformer: its module imports one function that has every attention mode."""

import torch
import torch.nn.functional as F


def attention(q, k, v, attention_mode="sdpa"):
    if attention_mode == "sageattn":
        from sageattention import sageattn

        return sageattn(q, k, v, tensor_layout="NHD")
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


class Transformer(torch.nn.Module):
    samplings, mode = 0, "sdpa"

    def forward(self, x, t, is_uncond=False, last_step=False, current_step=0, current_step_percentage=0.0):
        return x + attention(x, x.flip(3), x, attention_mode=self.mode) / 4
