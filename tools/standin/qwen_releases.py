"""What the releases with a Qwen text encoder are made of."""

import functools
import json
from typing import Any

import diffusers
import transformers

from tools.standin import vocabularies
from tools.standin.folder import Folder

Flow = diffusers.FlowMatchEulerDiscreteScheduler

# With the first few tokens, these give the Edit pipelines' template as many tokens as the real vocabulary does.
EDIT_TOKENS = ["'s", " (", "),", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
EDIT_WORDS = [
    "Picture",
    "Describe the key features of the input image color, shape, size, texture, objects, background, then explain how "
    "the user text instruction should alter or modify the image. Generate a new image that meets the user requirements "
    "while maintaining consistency with the original input where appropriate",
    "color",
]


def write_z_image(folder: Folder, release: str) -> None:
    text = folder.sizes["llm"] | {"num_hidden_layers": 3, "rope_theta": 1e6}
    folder.add_qwen(transformers.Qwen3ForCausalLM, transformers.Qwen3Config, text)
    folder.index["text_encoder"][1] = "Qwen3Model"
    vae = folder.make_vae(
        16, scaling_factor=0.3611, shift_factor=0.1159, use_quant_conv=False, use_post_quant_conv=False
    )
    folder.add("vae", vae)
    transformer = functools.partial(
        diffusers.ZImageTransformer2DModel,
        in_channels=vae.config.latent_channels,
        cap_feat_dim=text["hidden_size"],
        axes_lens=(1536, 512, 512),
        **folder.sizes["z_image"],
    )
    folder.add_denoiser("transformer", transformer)
    folder.add("scheduler", Flow(shift=3.0 if release.endswith("turbo") else 6.0))
    folder.finish("ZImagePipeline")


def write_krea2(folder: Folder, release: str) -> None:
    rotation = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    text = folder.sizes["llm"] | {"num_hidden_layers": 36, "rope_parameters": rotation}
    folder.add_qwen(transformers.Qwen3VLModel, transformers.Qwen3VLConfig, text, {"deepstack_visual_indexes": []})
    transformer = functools.partial(
        diffusers.Krea2Transformer2DModel,
        in_channels=4 * folder.add_qwen_image_vae(),
        text_hidden_dim=text["hidden_size"],
        **folder.sizes["krea2"],
    )
    folder.add_denoiser("transformer", transformer)
    folder.add("scheduler", Flow(use_dynamic_shifting=True, max_image_seq_len=6400))
    folder.finish("Krea2Pipeline", is_distilled=release.endswith("turbo"))


def write_qwen_image(folder: Folder, _release: str) -> None:
    text = folder.sizes["qwen2_vl"]
    eighth = text["hidden_size"] // text["num_attention_heads"] // 8
    rotation = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [eighth, eighth, 2 * eighth]}
    folder.add_qwen(
        transformers.Qwen2_5_VLForConditionalGeneration,
        transformers.Qwen2_5_VLConfig,
        text | {"num_hidden_layers": 2, "rope_parameters": rotation, "rms_norm_eps": 1e-6},
        {"fullatt_block_indexes": [0]},
    )
    add_qwen_image_denoiser(folder)
    folder.finish("QwenImagePipeline")


def write_qwen_image_edit(folder: Folder, release: str) -> None:
    """`release` is qwen-image-edit, or that with -2509 or -2511. The sizes need a "qwen_tower"."""
    path = folder.tokenizer_of("text_encoder", "Qwen2Tokenizer")
    vocabularies.write_qwen(path, [*folder.sentences, vocabularies.QWEN_TEMPLATE, *EDIT_WORDS])
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(path)
    tokenizer.add_tokens([*EDIT_TOKENS])
    tokenizer.save_pretrained(path)
    images = transformers.Qwen2VLImageProcessor(min_pixels=3136, max_pixels=12845056)
    for part in (tokenizer, images):
        part.save_pretrained(folder.path / "processor")
    folder.index["processor"] = ["transformers", "Qwen2VLProcessor"]

    text = folder.sizes["qwen2_vl"]
    width = text["hidden_size"]
    sections = [share * width // text["num_attention_heads"] // 16 for share in (2, 3, 3)]
    rotation = {"rope_type": "default", "rope_theta": text.get("rope_theta", 1e6), "mrope_section": sections}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text
        | {"vocab_size": len(tokenizer), "initializer_range": width**-0.5, "num_hidden_layers": 2}
        | {"rope_parameters": rotation, "rms_norm_eps": 1e-6},
        vision_config=folder.sizes["qwen_tower"] | {"out_hidden_size": width, "initializer_range": 0.2},
        image_token_id=tokenizer.convert_tokens_to_ids("<|image_pad|>"),
    )
    folder.add("text_encoder", transformers.Qwen2_5_VLForConditionalGeneration(config))
    add_qwen_image_denoiser(folder, zero_cond_t=release.endswith("2511"))
    folder.finish("QwenImageEditPipeline" if release.endswith("edit") else "QwenImageEditPlusPipeline")


def add_qwen_image_denoiser(folder: Folder, **config: Any) -> None:
    """With its VAE and its scheduler."""
    channels = folder.add_qwen_image_vae()
    transformer = functools.partial(
        diffusers.QwenImageTransformer2DModel,
        in_channels=4 * channels,
        out_channels=channels,
        joint_attention_dim=folder.sizes["qwen2_vl"]["hidden_size"],
        **folder.sizes["qwen_image"],
        **config,
    )
    folder.add_denoiser("transformer", transformer)
    folder.add("scheduler", Flow(use_dynamic_shifting=True, max_image_seq_len=8192, max_shift=0.9, shift_terminal=0.02))


def write_anima(folder: Folder, _release: str) -> None:
    """As published, it has only the index of a modular pipeline."""
    text = folder.sizes["llm"] | {"num_hidden_layers": 2, "rope_theta": 1e6}
    folder.add_qwen(transformers.Qwen3Model, transformers.Qwen3Config, text)
    folder.index["t5_tokenizer"] = ["transformers", "T5Tokenizer"]
    vocabulary = vocabularies.write_t5(folder.path / "t5_tokenizer", folder.sentences)
    sizes = folder.sizes["anima_text"]
    conditioner = diffusers.AnimaTextConditioner(
        source_dim=text["hidden_size"], target_dim=sizes["model_dim"], target_vocab_size=vocabulary, **sizes
    )
    folder.add("text_conditioner", conditioner)
    channels = folder.add_qwen_image_vae()
    transformer = functools.partial(
        diffusers.CosmosTransformer3DModel,
        in_channels=channels,
        out_channels=channels,
        text_embed_dim=sizes["model_dim"],
        rope_scale=(1.0, 4.0, 4.0),
        extra_pos_embed_type=None,
        **folder.sizes["anima"],
    )
    folder.add_denoiser("transformer", transformer)
    folder.add("scheduler", Flow(shift=3.0))
    index: dict[str, Any] = {"_class_name": "AnimaModularPipeline", "_blocks_class_name": "AnimaAutoBlocks"}
    for part, kind in folder.index.items():
        place = {"pretrained_model_name_or_path": str(folder.path), "subfolder": part, "type_hint": kind}
        index[part] = [*kind, place]
    (folder.path / "modular_model_index.json").write_text(json.dumps(index, indent=2) + "\n")
