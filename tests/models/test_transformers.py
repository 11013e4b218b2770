import attnswitch
import pytest
import torch
from fakes import rows
from families import distance, randomise
from transformers import AutoModel, AutoTokenizer, Gemma2Config

BERT, GPT = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
TEXTS = ["A lighthouse on a cliff at sunset, painted in thick oils.", "A cat.", "Two red boats in fog."]


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    attnswitch.register_transformers()
    monkeypatch.setenv("ATTNSWITCH_BACKEND", "cpu")  # these calls are too small for auto to lower
    with torch.no_grad():
        yield


def both(name):
    return [AutoModel.from_pretrained(name, attn_implementation=kind).eval() for kind in ("attnswitch", "sdpa")]


@pytest.mark.parametrize(
    "name,side,form", [(BERT, "right", "padding"), (BERT, "left", "padding"), (GPT, "left", "bias")]
)
def test_a_pretrained_model_matches_sdpa_on_a_padded_batch(name, side, form):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert distance(*(model(**batch).last_hidden_state for model in both(name))) < 1e-5
    assert rows(attnswitch.report()) == [("cpu", form, 6)]


def check_packed(ours, stock, samples, with_offsets):
    alone = torch.cat([stock(torch.tensor([ids])).last_hidden_state for ids in samples], 1)
    positions = torch.cat([torch.arange(len(ids)) for ids in samples])[None]
    offsets, longest = attnswitch.offsets_from_position_ids(positions)
    packing = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": longest, "max_length_k": longest}
    ids = torch.tensor([sum(samples, [])])
    packed = ours(ids, position_ids=positions, use_cache=False, **(packing if with_offsets else {}))
    assert distance(packed.last_hidden_state, alone) < 1e-5


@pytest.mark.parametrize("name,with_offsets", [(BERT, True), (GPT, True), (GPT, False)])
def test_packed_samples_match_each_sample_alone(name, with_offsets):
    check_packed(*both(name), AutoTokenizer.from_pretrained(name)(TEXTS).input_ids, with_offsets)
    assert rows(attnswitch.report()) == [("cpu", "segments" if with_offsets else "bias", 6)]


def test_packed_samples_keep_a_models_window_softcap_and_gqa():
    def gemma(kind):
        torch.manual_seed(0)
        config = Gemma2Config(
            vocab_size=20,
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=8,
            sliding_window=3,
            attn_logit_softcapping=0.5,
        )
        return randomise(AutoModel.from_config(config, attn_implementation=kind))

    check_packed(gemma("attnswitch"), gemma("eager"), [list(range(1, 10)), [4, 9, 2, 7, 7]], with_offsets=True)
