"""The tokenizers give transformers' ids."""

import io
import json
import random
import shutil

import pytest
import sentencepiece
from support import call, release_data
from transformers import AutoTokenizer, CLIPTokenizer, T5Tokenizer

from tools.programs import PROBE
from tools.standin.vocabularies import SENTENCES, write_clip, write_mistral, write_qwen

FRAGMENTS = [
    *" ".join(SENTENCES).split(),
    *(
        "Café",
        "cafe\u0301",
        "naïve",
        "Ångström",
        "STRASSE",
        "Straße",
        "ẞ",
        "İstanbul",
        "ΟΔΟΣ",
        "Привет",
        "Tiếng Việt",
        "ǅ",
    ),
    *(
        "猫の写真",
        "ｶﾞｷﾞ",
        "ＡＢＣ１２３",
        "一只猫",
        "고양이",
        "\u1100\u1161\u11a8",
        "مرحبا",
        "שָׁלוֹם",
        "नमस्ते",
        "สวัสดี",
        "㍿",
    ),
    *("😀", "👩‍👩‍👧", "👍🏽", "🇩🇪🇫🇷", "❤️", "1️⃣", "™️", "ﬁne", "①②", "x²", "½", "ª\u0301", "…", "“quoted”", "it’s", "—"),
    *(
        "it's",
        "WE'LL",
        "'d",
        "rock'n'roll",
        "1girl",
        "score_9_up",
        "(masterpiece:1.2)",
        "3.14159",
        "{a|b}",
        "&amp;",
        "\\",
    ),
    *(
        "</s>",
        "<pad>",
        "<unk>",
        "<extra_id_0>",
        "<extra_id_3>",
        "<|endoftext|>",
        "<|startoftext|>",
        "<|ENDOFTEXT|>",
        "▁",
        "a▁b",
    ),
    *("<|im_start|>", "<think>", "</think>", "[INST]", "<s>"),
    *("\x00", "\x1f", "\x7f", "\u00ad", "\u200b", "\ufeff", "\u180e", "\ufffd", "\U0010ffff"),
]
SPACES = ["", " ", " ", " ", ", ", "  ", "     ", "\t", "\n", "\r\n", "\u00a0", "\u3000", "\u2028", "\u0085"]
SCRIPTS = [
    (0x20, 0x7E),
    (0xA0, 0x24F),
    (0x300, 0x52F),
    (0x1E00, 0x22FF),
    (0x3000, 0x33FF),
    (0x4E00, 0x9FA5),
    (0xFF00, 0xFFEE),
    (0x1F300, 0x1F64F),
]


def varied_texts(count):
    rng = random.Random(0)

    def piece():
        kind = rng.random()
        if kind < 0.15:
            return rng.choice(".,!?-_*=()#~") * rng.randint(1, 40)
        if kind < 0.3:
            return "".join(chr(rng.randint(*script)) for script in [rng.choice(SCRIPTS)] * rng.randint(1, 6))
        return rng.choice(FRAGMENTS)

    texts = [
        "".join(rng.choice(SPACES) + piece() for _ in range(rng.choice([1, 3, 8, 20]))) + rng.choice(SPACES)
        for _ in range(count)
    ]
    return ["", *SPACES, *FRAGMENTS, "word " * 600, *texts]


def check(kind, folder, count=4000):
    length = 77 if kind == "clip" else 256
    texts = varied_texts(count)
    tokenizer = {"clip": CLIPTokenizer, "t5": T5Tokenizer, "bytes": AutoTokenizer}[kind].from_pretrained(folder)
    expected = tokenizer(texts, padding="max_length", truncation=True, max_length=length).input_ids
    actual = json.loads(call(PROBE, "tokenize", kind, folder, length, input=json.dumps(texts)).stdout)
    wrong = [text for text, ours, theirs in zip(texts, actual, expected, strict=True) if ours != theirs]
    assert not wrong, f"{len(wrong)} of {len(texts)} differ; the shortest are {sorted(wrong, key=len)[:5]!a}"
    return tokenizer


def copy_files(target, *files):
    for file in files:
        shutil.copyfile(file, target / file.name)


@pytest.mark.parametrize("configs", ["flux1-dev/tokenizer", "sdxl-base/tokenizer_2"])
def test_real_clip_as_published_and_resaved(tmp_path, configs):
    copy_files(tmp_path, *release_data("tokenizers/clip").iterdir(), *release_data(f"releases/{configs}").iterdir())
    check("clip", tmp_path).save_pretrained(tmp_path / "resaved")
    check("clip", tmp_path / "resaved")


@pytest.mark.parametrize("without", [None, "spiece.model", "tokenizer.json"])
def test_real_t5_as_published_and_resaved(tmp_path, without):
    copy_files(tmp_path, *(file for file in release_data("tokenizers/t5").iterdir() if file.name != without))
    check("t5", tmp_path).save_pretrained(tmp_path / "resaved")
    check("t5", tmp_path / "resaved")


def test_real_qwen_as_published_and_resaved(tmp_path):
    check("bytes", release_data("tokenizers/qwen")).save_pretrained(tmp_path)
    check("bytes", tmp_path)


def test_real_qwen_without_tokenizer_json(tmp_path):
    copy_files(tmp_path, *(file for file in release_data("tokenizers/qwen").iterdir() if file.name != "tokenizer.json"))
    check("bytes", tmp_path)


@pytest.mark.parametrize("write", [write_qwen, write_mistral])
def test_a_small_byte_level_tokenizer(tmp_path, write):
    write(tmp_path, SENTENCES)
    check("bytes", tmp_path, 1000)


def test_a_pattern_that_can_match_an_empty_text_ends(tmp_path):
    write_qwen(tmp_path, SENTENCES)
    file, ids = json.loads((tmp_path / "tokenizer.json").read_text()), []
    for pattern in (r"\p{L}+", r"\p{L}*"):
        file["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = pattern
        (tmp_path / "tokenizer.json").write_text(json.dumps(file))
        ids.append(call(PROBE, "tokenize", "bytes", tmp_path, 16, input='["a cat, 42"]').stdout)
    assert ids[0] == ids[1]


def test_a_small_clip_tokenizer(tmp_path):
    write_clip(tmp_path, SENTENCES)
    check("clip", tmp_path, 1000).save_pretrained(tmp_path / "resaved")
    check("clip", tmp_path / "resaved", 1000)


def test_a_small_sentencepiece_model(tmp_path):
    model = io.BytesIO()
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES),
        model_writer=model,
        vocab_size=200,
        hard_vocab_limit=False,
        minloglevel=2,
        **ids,
    )
    (tmp_path / "spiece.model").write_bytes(model.getvalue())
    check("t5", tmp_path, 1000).save_pretrained(tmp_path / "resaved")
    check("t5", tmp_path / "resaved", 1000)


SPIECE_FAULTS = {
    "cut short": b"\x0a\x10\x0a\x01a",
    "a piece's text cut short": b"\x0a\x03\x0a\x05a",
    "a score cut short": b"\x0a\x03\x15\x00\x00",
    "an endless number": b"\x0a" + b"\xff" * 11,
    "zeros": bytes(64),
    "a web page": b"<!DOCTYPE html>",
}


@pytest.mark.parametrize("case", SPIECE_FAULTS)
def test_a_damaged_spiece_model_is_refused(tmp_path, case):
    (tmp_path / "spiece.model").write_bytes(SPIECE_FAULTS[case])
    message = call(PROBE, "tokenize", "t5", tmp_path, 8, input='["a cat"]', status=1).stderr
    assert f"{tmp_path}/spiece.model is damaged. Download it again." in message


@pytest.mark.parametrize("text", ["not base64!", "====", "A"])
def test_a_damaged_character_map_is_refused(tmp_path, text):
    file = {"model": {"vocab": [["<pad>", 0], ["</s>", 0], ["<unk>", 0]]}, "normalizer": {"precompiled_charsmap": text}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(file))
    message = call(PROBE, "tokenize", "t5", tmp_path, 8, input='["a cat"]', status=1).stderr
    assert f"The tokenizer in {tmp_path} is damaged (a value is not base64)" in message
