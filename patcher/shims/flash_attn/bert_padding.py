"""flash-attn's padding helpers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...masks.offsets import pad, unpad


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return input.index_select(0, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return pad(values, indices, 1, first_axis_dim)[0]


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    return *unpad(hidden_states, kept), attention_mask.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each row of `attention_mask_in_length` lists the lengths of the samples in that row, then zeros."""
    columns = torch.arange(attention_mask_in_length.shape[1], device=attention_mask_in_length.device)
    packed, places, _, _ = unpad(hidden_states, columns < attention_mask_in_length.sum(1, keepdim=True))
    lengths = attention_mask_in_length[attention_mask_in_length != 0]
    return packed, places, F.pad(lengths.cumsum(0), (1, 0)).int(), max(lengths.tolist(), default=0)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    return pad(hidden_states, indices, batch, seqlen)
