"""A tiny text model with random weights, as on the hub. Texts that share words come out alike."""

import torch
from transformers import BertConfig, BertModel, BertTokenizer


def write_text_model(folder, texts):
    words = sorted({word for text in texts for word in text.lower().split()})
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    BertTokenizer({token: row for row, token in enumerate(tokens)}).save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    BertModel(BertConfig(vocab_size=len(tokens), **shape)).save_pretrained(folder)
    return folder
