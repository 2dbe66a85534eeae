"""Mistral's tokenizer, as model files hold it."""

import base64
import json

import transformers
from support import read_tensors
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tools.reference.dumps import groups, under


def tekken_of(model):
    """The stand-in's vocabulary as a tekken file has it: it lists more tokens than count, and fewer special ones."""
    as_byte = {letter: byte for byte, letter in bytes_to_unicode().items()}
    file = json.loads((model / "tokenizer/tokenizer.json").read_text())
    special = [token["content"] for token in file["added_tokens"]]
    tokens = [bytes(map(as_byte.get, token)) for token in file["model"]["vocab"] if token not in special]
    return {
        "config": {
            "pattern": r"[^\r\n\p{L}\p{N}]?\p{Lu}*\p{Ll}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
            "default_vocab_size": len(tokens) - 9,
            "default_num_special_tokens": len(special) + 2,
        },
        "special_tokens": [{"rank": rank, "token_str": token} for rank, token in enumerate(special)][::-1],
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for rank, token in enumerate(tokens)],
    }


def assert_tokenizes_as(project, settings, theirs):
    """The stand-in's own tokenizer, whose ids are others, shows what text each caption becomes."""
    theirs.enable_padding(direction="left", pad_id=theirs.token_to_id("<pad>"), length=settings["model.max_tokens"])
    stand_in = transformers.AutoTokenizer.from_pretrained(project.model / "tokenizer")
    by_folder = groups(
        under(read_tensors(project.probe("batches", settings | {"model.tokenizers": project.model})), "pictures")
    )
    for name, ours in groups(under(read_tensors(project.probe("batches", settings)), "pictures")).items():
        chat = stand_in.decode(by_folder[name]["text_encoder"]).replace("<pad>", "")
        assert ours["text_encoder"].tolist() == theirs.encode(chat).ids != by_folder[name]["text_encoder"].tolist()
