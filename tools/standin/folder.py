"""A diffusers folder that is being written, and the parts that the families share."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors.torch import load_file, save_file

from tools.standin import vocabularies
from tools.standin.hollow import write_zeros
from tools.standin.sizes import Sizes

LARGE = 1_000_000_000  # values


def randomise_constants(model: Any) -> None:
    """Fresh norm weights are all 1 and many biases all 0, which would hide their being swapped or left out."""
    with torch.no_grad():
        for tensor in model.parameters():
            if tensor.min() == tensor.max():
                tensor.add_(torch.randn_like(tensor), alpha=0.2)
        for name, tensor in model.named_buffers():
            if name in ("pos_embed.pos_embed", "bn.running_mean"):
                tensor.normal_(0, 0.3)
            elif name == "bn.running_var":
                tensor.uniform_(2.2, 3.8)


def write_random_shards(folder: Path, outlines: dict[str, Any], dtype: torch.dtype) -> None:
    """Each tensor is a scaled run of one pool of random numbers, which is much faster than drawing them all."""
    pool = torch.randn(2 * max(outline.numel() for outline in outlines.values()), dtype=torch.float32).to(dtype)
    shards: list[list[str]] = [[]]
    for name in outlines:
        if sum(outlines[other].numel() for other in shards[-1]) > LARGE:
            shards.append([])
        shards[-1].append(name)

    def values(name: str) -> Any:
        outline = outlines[name]
        drawn = pool[int(torch.randint(len(pool) // 2, ())) :][: outline.numel()].view(outline.shape)
        return (
            drawn * (3 * outline[0].numel()) ** -0.5
            if outline.dim() > 1
            else 0.1 * drawn + float(name.endswith("weight"))
        )

    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"diffusion_pytorch_model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: values(name) for name in names}, folder / file, metadata={"format": "pt"})
        files |= dict.fromkeys(names, file)
    (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )


def restore_published_clip_names(folder: Path) -> None:
    """The releases have a prefix that today's transformers no longer writes."""

    def published(name: str) -> str:
        return "text_model." + name.removeprefix("text_model.")

    for file in folder.glob("*.safetensors"):
        tensors = {published(name): tensor.clone() for name, tensor in load_file(file).items()}
        save_file(tensors, file, metadata={"format": "pt"})
    for file in folder.glob("*.index.json"):
        index = json.loads(file.read_text())
        index["weight_map"] = {published(name): shard for name, shard in index["weight_map"].items()}
        file.write_text(json.dumps(index))


@dataclass
class Folder:
    """Each part is made, saved and freed before the next."""

    path: Path
    sizes: Sizes
    dtype: torch.dtype = torch.float32
    shard_size: str = "10GB"
    sentences: Sequence[str] = tuple(vocabularies.SENTENCES)
    randomise: bool = True
    hollow: bool = False  # whether the denoiser is zeros in a sparse file
    index: dict[str, Any] = field(default_factory=dict)

    def add(self, name: str, part: Any) -> None:
        if isinstance(part, torch.nn.Module):
            if self.randomise:
                randomise_constants(part)
            torch.nn.Module.to(part, self.dtype)
        part.save_pretrained(self.path / name, max_shard_size=self.shard_size)
        self.index[name] = [type(part).__module__.split(".")[0], type(part).__name__]

    def add_denoiser(self, name: str, make: Callable[[], Any]) -> None:
        """One that is too large for the memory, or slow to initialise, is written a shard at a time."""
        with torch.device("meta"):
            outline = make()
        if not self.hollow and sum(tensor.numel() for tensor in outline.parameters()) < LARGE:
            return self.add(name, make())
        outline.save_config(self.path / name)
        self.index[name] = ["diffusers", type(outline).__name__]
        if self.hollow:
            shapes = {key: list(tensor.shape) for key, tensor in outline.state_dict().items()}
            return write_zeros(self.path / name / "diffusion_pytorch_model.safetensors", shapes)
        return write_random_shards(self.path / name, outline.state_dict(), self.dtype)

    def tokenizer_of(self, encoder: str, kind: str) -> Path:
        name = encoder.replace("text_encoder", "tokenizer")
        self.index[name] = ["transformers", kind]
        return self.path / name

    def finish(self, pipeline: str, **extra: Any) -> None:
        index = {"_class_name": pipeline, "_diffusers_version": "0.30.0"} | dict(sorted(self.index.items())) | extra
        (self.path / "model_index.json").write_text(json.dumps(index, indent=2) + "\n")

    def add_clip(self, name: str, size: str, *, projects: bool) -> None:
        large = size == "clip_l"
        pad = vocabularies.END if large else "!"
        vocabulary = vocabularies.write_clip(self.tokenizer_of(name, "CLIPTokenizer"), self.sentences, pad)
        # The published configs have these ids, although the tokenizers use others.
        ids = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
        config = transformers.CLIPTextConfig(
            vocab_size=vocabulary, hidden_act="quick_gelu" if large else "gelu", **ids, **self.sizes[size]
        )
        self.add(name, (transformers.CLIPTextModelWithProjection if projects else transformers.CLIPTextModel)(config))
        if not projects:
            restore_published_clip_names(self.path / name)

    def add_t5(self, name: str) -> None:
        vocabulary = vocabularies.write_t5(self.tokenizer_of(name, "T5TokenizerFast"), self.sentences)
        config = transformers.T5Config(vocab_size=vocabulary, feed_forward_proj="gated-gelu", **self.sizes["t5"])
        self.add(name, transformers.T5EncoderModel(config))

    def add_language_model(self, *, mistral: bool, tied: bool) -> None:
        """It has one layer more than is read, because transformers applies the final norm to its last output."""
        tokenizer = self.tokenizer_of("text_encoder", "PreTrainedTokenizerFast" if mistral else "Qwen2TokenizerFast")
        vocabulary = (vocabularies.write_mistral if mistral else vocabularies.write_qwen)(tokenizer, self.sentences)
        text = {"vocab_size": vocabulary, "initializer_range": self.sizes["llm"]["hidden_size"] ** -0.5} | self.sizes[
            "llm"
        ]
        if mistral:
            text |= {
                "model_type": "mistral",
                "num_hidden_layers": 31,
                "rope_theta": 1e9,
                "rms_norm_eps": 1e-5,
                "sliding_window": None,
            }
            vision = {
                "model_type": "pixtral",
                "hidden_size": 8,
                "intermediate_size": 8,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
            }
            config = transformers.Mistral3Config(text_config=text, vision_config=vision, tie_word_embeddings=tied)
            self.add("text_encoder", transformers.Mistral3ForConditionalGeneration(config))
        else:
            config = transformers.Qwen3Config(num_hidden_layers=28, rope_theta=1e6, tie_word_embeddings=tied, **text)
            self.add("text_encoder", transformers.Qwen3ForCausalLM(config))

    def add_qwen(self, model: Any, config: Any, text: dict[str, Any], vision: dict[str, Any] | None = None) -> None:
        """`model` and `config` are transformers' classes."""
        sentences = [*self.sentences, vocabularies.QWEN_TEMPLATE]
        vocabulary = vocabularies.write_qwen(self.tokenizer_of("text_encoder", "Qwen2Tokenizer"), sentences)
        text = {"vocab_size": vocabulary, "initializer_range": text["hidden_size"] ** -0.5} | text
        if vision is None:
            return self.add("text_encoder", model(config(**text)))
        tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 8} | vision
        return self.add("text_encoder", model(config(text_config=text, vision_config=tower)))

    def add_qwen_image_vae(self) -> int:
        """Returns its channels."""
        vae = diffusers.AutoencoderKLQwenImage(**self.sizes["qwen_vae"])
        self.add("vae", vae)
        return int(vae.config.z_dim)

    def make_vae(self, channels: int, *, folds: bool = False, **config: Any) -> Any:
        levels = len(self.sizes["vae"]["block_out_channels"])
        blocks = {
            "down_block_types": ("DownEncoderBlock2D",) * levels,
            "up_block_types": ("UpDecoderBlock2D",) * levels,
        }
        kind = diffusers.AutoencoderKLFlux2 if folds else diffusers.AutoencoderKL
        return kind(**{"latent_channels": channels} | blocks | config | self.sizes["vae"])
