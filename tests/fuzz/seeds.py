"""Writes good inputs for each fuzz target to start from: python seeds.py FOLDER"""

import io
import json
import sys
from pathlib import Path

import gguf
import numpy as np
import sentencepiece
from safetensors.numpy import save

from tools.photographs import CAPTIONS
from tools.programs import BUILD, ROOT


def tokenizer(kind, *files):
    contents = [json.dumps(file).encode() if isinstance(file, dict) else file or b"" for file in files]
    return kind + b"<FILE>".join(contents)


def tokenizers(folder):
    (folder / "rules.tsv").write_text("FF21\t41\n65 301\tE9\n")
    spiece = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CAPTIONS.values()),
        model_writer=spiece,
        vocab_size=40,
        normalization_rule_tsv=str(folder / "rules.tsv"),
        user_defined_symbols=["<pad>"],
        minloglevel=2,
    )
    words = ["<|startoftext|>", "<|endoftext|>", "<pad>", "a", "c", "t", "ca", "t</w>", "cat</w>", "cat"]
    vocabulary = {word: index for index, word in enumerate(words)}
    combined = {
        "added_tokens": [{"id": 1, "content": "<|endoftext|>", "normalized": True}],
        "normalizer": None,
        "pre_tokenizer": {"pretokenizers": [{"pattern": {"Regex": r" ?\p{L}+|[^\s\p{L}]+|\s+(?!\S)"}}]},
        "model": {"vocab": vocabulary, "merges": [["c", "a"], "ca t"], "ignore_merges": True},
    }
    config = {"padding_side": "left", "added_tokens_decoder": {"2": {"content": "<pad>"}}, "extra_ids": 2}
    return [
        tokenizer(b"b", combined, config),
        tokenizer(b"c", combined),
        tokenizer(b"c", None, None, {"pad_token": {"content": "a"}}, vocabulary, b"#version: 0.2\nc a\nca t</w>\n"),
        tokenizer(b"t", (ROOT / "demo/model/tokenizer_2/tokenizer.json").read_bytes()),
        tokenizer(b"t", None, config, None, None, None, spiece.getvalue()),
    ]


def gguf_file(file):
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_head_count(2)
    writer.add_custom_alignment(8)
    writer.add_token_list(["a", "b"])
    writer.add_token_types([3, 1])
    writer.add_array("comfy.gguf.orig_shape.a", [4, 16])
    writer.add_tensor("a", np.ones((2, 34), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.add_tensor("b", np.ones(3, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file.read_bytes()


def import_files():
    files = sorted(file for file in (ROOT / "tests/foreign").rglob("*") if file.is_file())
    return [
        *(file.read_bytes() for file in files),
        b'%YAML 1.1\n---\na: &a {b: [1_0, .5, ~, !!str 2]}\nprocess:\n- <<: [*a]\n  c: |\n    "C:\\x"\n...\n',
        b"export A='b c'\npython train.py --a=$A ^\n --b ${A} \"%A%\" \\\n --c x=1 'y=(1,' 2) 2>log # end\n",
        b"10:00:00-1 INFO     Showing toml\n10:00:00-2 INFO     a = [1,\n   2]\n10:00:00-3 INFO     end of toml\n",
    ]


def onetrainer_configs():
    """Each version's steps run on today's keys, and on the oldest."""
    today = json.loads((ROOT / "tests/foreign/onetrainer/config.json").read_text())
    oldest = {"optimizer": "ADAMW", "optimizer_beta1": 0.9, "train_unet": True, "weight_dtype": "FLOAT_16"}
    oldest |= {"min_snr_gamma": 5, "lora_layers": "attn", "save_after": 2, "concepts": [{"repeats": 2}]}
    return [json.dumps(keys | {"__version": version}).encode() for keys in (today, oldest) for version in range(12)]


def write_seeds(folder):
    table = 'Title\r\nFile Name;text;note\r\n"a;b.png";"a ""red""\ncafé";x\r\n'
    run = ROOT / "tests/stored/v1/run"
    seeds = {
        "safetensors": [save({"a": np.ones((2, 3), np.float16), "b": np.zeros((0,), np.int64)}, {"format": "pt"})],
        "gguf": [gguf_file(folder / "seed.gguf")],
        "import_files": import_files(),
        "onetrainer_versions": onetrainer_configs(),
        "plugin_note": [(BUILD / "lib/test-plugins/witness.so").read_bytes()],
        "caption_table": [table.encode(), table.encode("utf-16"), b'{"file_name": "a.png", "text": ["a", "b"]}\n'],
        "checkpoint": [file.read_bytes() for file in (run / "ledger.jsonl", *run.glob("checkpoints/*/state.json"))],
        "tokenizer": tokenizers(folder),
    }
    for target, inputs in seeds.items():
        (folder / target).mkdir(exist_ok=True)
        for index, contents in enumerate(inputs):
            (folder / target / f"seed-{index}").write_bytes(contents)


if __name__ == "__main__":
    write_seeds(Path(sys.argv[1]))
