"""Small tokenizers, learnt from a few sentences. Each function returns the size of the vocabulary."""

import json
import string
from collections.abc import Sequence
from pathlib import Path

from diffusers.pipelines.flux2.system_messages import SYSTEM_MESSAGE
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast, Qwen2Tokenizer, T5Tokenizer

START, END = "<|startoftext|>", "<|endoftext|>"

SENTENCES = [
    "a photo of a cat lying on a sofa, looking at the camera",
    "an astronaut in an orange suit smiles beside a flag",
    "a cup of coffee with a spoon on a wooden table",
    "a rocket stands on the launch pad at dusk!",
    "the quick brown fox jumps over 12 lazy dogs... isn't it (very) quick?",
]

# With its words whole, it has as many tokens as with the real vocabulary, which the pipelines count on.
QWEN_TEMPLATE = (
    "system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial relationships of "
    "the objects and background:\nuser\nassistant\n"
)


def write_clip(folder: Path, sentences: Sequence[str], pad: str = END) -> int:
    """As published: vocab.json and merges.txt."""
    learner = Tokenizer(models.BPE(end_of_word_suffix="</w>"))
    learner.pre_tokenizer = pre_tokenizers.Whitespace()
    learner.train_from_iterator(
        sentences, trainers.BpeTrainer(vocab_size=300, end_of_word_suffix="</w>", show_progress=False)
    )
    merges = json.loads(learner.to_str())["model"]["merges"]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [*alphabet, *(c + "</w>" for c in alphabet), *(a + b for a, b in merges), START, END]
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges))
    special = {"bos_token": START, "eos_token": END, "pad_token": pad, "unk_token": END}
    (folder / "special_tokens_map.json").write_text(json.dumps(special))
    config = {**special, "model_max_length": 77, "tokenizer_class": "CLIPTokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return len(vocabulary)


def write_t5(folder: Path, sentences: Sequence[str]) -> int:
    """With one token for each word and letter."""
    words = sorted({"▁" + word for sentence in sentences for word in sentence.split()})
    pieces = ["<pad>", "</s>", "<unk>", "▁", *words, *string.ascii_lowercase]
    tokenizer = T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0, model_max_length=512)
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def learn_bytes(sentences: Sequence[str], pattern: str) -> Tokenizer:
    learner = Tokenizer(models.BPE(ignore_merges=True))
    words = pre_tokenizers.Split(Regex(pattern), "isolated")
    learner.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    learner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    learner.train_from_iterator(
        sentences, trainers.BpeTrainer(vocab_size=800, initial_alphabet=alphabet, show_progress=False)
    )
    return learner


def write_qwen(folder: Path, sentences: Sequence[str]) -> int:
    learnt = json.loads(learn_bytes([*sentences, "user assistant\n\n"], r" ?\p{L}+|\s+|.").to_str())["model"]
    tokenizer = Qwen2Tokenizer(vocab=learnt["vocab"], merges=list(map(tuple, learnt["merges"])), pad_token=END)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in ("<think>", "</think>")])
    tokenizer.chat_template = (
        "{{ '<|im_start|>user\n' + messages[0].content + '<|im_end|>\n<|im_start|>assistant\n' }}"
        "{{ '' if enable_thinking else '<think>\n\n</think>\n\n' }}"
    )
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def write_mistral(folder: Path, sentences: Sequence[str]) -> int:
    """It pads on the left. Its pattern leaves punctuation unmatched, which is a case of its own for the splitter."""
    learner = learn_bytes([*sentences, SYSTEM_MESSAGE], r" ?\p{Lu}*\p{Ll}+|\p{N}|\s+(?!\S)|\s+")
    learner.add_special_tokens(["<s>", "<pad>", "[INST]", "[/INST]", "[IMG]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=learner, pad_token="<pad>", padding_side="left")
    tokenizer.chat_template = (
        "<s>[SYSTEM_PROMPT]{{ messages[0].content[0].text }}[/SYSTEM_PROMPT]"
        "[INST]{{ messages[1].content[0].text }}[/INST]"
    )
    tokenizer.save_pretrained(folder)
    return len(tokenizer)
