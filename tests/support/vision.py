"""Tiny random vision-language models, media files, and the stock pipelines to compare against."""

import hashlib
import io
from fractions import Fraction
from unittest import mock

import av
import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers

from rollbook_core.data import DataSettings
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.models.vision import families
from rollbook_core.models.vision.images import from_png
from rollbook_core.models.vision.media_tags import media_tag
from rollbook_core.models.vision.preparer import Preparer
from rollbook_core.models.vision.sources import Source

# Tests run over the registry, so a new family needs only an entry in `_TINY_MODELS`.
FAMILIES = [family.model_types[0] for family in families.FAMILIES]
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_SMOL_TOKENS = ["<fake_token_around_image>", "<global-img>", "<image>"] + [
    f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)
]
_GEMMA_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
_MINICPM_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"} | {
    f"{name}_{end}_token": f"<{slash}{name}>"
    for name in ("image", "slice", "image_id")
    for end, slash in (("start", ""), ("end", "/"))
}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
_DELTA_NET |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_QWEN_PART = "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
_QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Like SmolVLM's first template, it silently writes nothing for content that is a string.
_SMOL_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def make_vlm(folder, family="qwen2_5_vl", *, seed=0, **changes):
    torch.manual_seed(seed)
    extra, configure = _TINY_MODELS[family]
    named = extra if isinstance(extra, dict) else {}  # its processor asks for these by name
    extra = [*named.values()] or extra
    words = [*_SPECIAL, *extra, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={word: i for i, word in enumerate(words)},
        merges=[],
        eos_token="<|im_end|>",
        extra_special_tokens=[*_SPECIAL, *extra],
        **named,
    )
    text = {"vocab_size": len(words), "hidden_size": 64, "intermediate_size": 96}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    text |= {"max_position_embeddings": 2048, "initializer_range": 0.1}
    text |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0} | changes
    config, processor = configure(family, text, tokenizer)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if family == "gemma3":  # whose projection starts at zero, which would hide every picture
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    model.save_pretrained(folder)
    if family == "gemma3":  # as its released files name the tower, which is what vLLM knows
        tensors = load_file(file := folder / "model.safetensors")
        old, new = "vision_tower.", "vision_tower.vision_model."
        save_file({k.replace(old, new): v for k, v in tensors.items()}, file, {"format": "pt"})
    processor.save_pretrained(folder)
    return folder


def _qwen(family, text, tokenizer):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
    vision = {"depth": 2, "hidden_size": 64, "intermediate_size": 48, "num_heads": 2}
    vision |= {"out_hidden_size": text["hidden_size"], "initializer_range": 0.1}
    if family.startswith("qwen3_5"):
        text |= _DELTA_NET
        rope |= {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
    if family == "qwen3_5_moe":
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        text |= {"shared_expert_intermediate_size": 32}
    if family.startswith("qwen3"):
        text |= {"head_dim": 32, "rope_parameters": rope | {"mrope_interleaved": True}}
        vision |= {"num_position_embeddings": 16}
        vision |= {"deepstack_visual_indexes": [0]} if family == "qwen3_vl" else {}
        patch, kind, videos = 16, transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor
    else:
        text |= {"rope_parameters": rope}
        vision |= {"fullatt_block_indexes": [1], "window_size": 56, "tokens_per_second": 2}
        patch, kind = 14, transformers.Qwen2_5_VLProcessor
        videos = transformers.Qwen2VLVideoProcessor
    names = ("vision_start", "vision_end", "image", "video")
    ids = {f"{name}_token_id": 3 + place for place, name in enumerate(names)}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=vision, **ids
    )
    size = {"shortest_edge": 4 * (2 * patch) ** 2, "longest_edge": 256 * (2 * patch) ** 2}
    images = transformers.Qwen2VLImageProcessor(patch_size=patch, size=size)
    videos = videos(patch_size=patch, size=size)
    return config, kind(images, tokenizer, videos, chat_template=_QWEN_TEMPLATE)


def _smolvlm(family, text, tokenizer):
    vision = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 64, "patch_size": 16}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text | {"model_type": "llama"},
        vision_config=vision,
        scale_factor=2,
        image_token_id=5,
        pad_token_id=0,
    )
    sizes = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
    if family == "idefics3":
        images = transformers.Idefics3ImageProcessor(**sizes)
        return config, transformers.Idefics3Processor(images, tokenizer, 4, _SMOL_TEMPLATE)
    images = transformers.SmolVLMImageProcessor(**sizes)
    videos = transformers.SmolVLMVideoProcessor(**sizes)
    with spelling_four():
        return config, transformers.SmolVLMProcessor(images, tokenizer, videos, 4, _SMOL_TEMPLATE)


def spelling_four():
    """SmolVLM2's processor needs a package that spells numbers. Our clips have four frames."""
    name = "transformers.models.smolvlm.processing_smolvlm.num2words"
    return mock.patch(name, {4: "four"}.__getitem__)


def _gemma(family, text, tokenizer):
    # An image has more tokens than the window.
    text |= {"head_dim": 32, "sliding_window": 12}
    text |= {"layer_types": ["sliding_attention", "full_attention"]}
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    vision |= {
        "num_attention_heads": 2,
        "image_size": 64,
        "patch_size": 8,
        "vision_use_head": False,
    }
    ids = {"boi_token_index": 3, "eoi_token_index": 4, "image_token_index": 5}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=16, **ids
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    template = _QWEN_TEMPLATE.replace(_QWEN_PART, "<start_of_image>")
    return config, transformers.Gemma3Processor(images, tokenizer, template, 16)


def _minicpm(family, text, tokenizer):
    rope = {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
    text |= _DELTA_NET | {"model_type": "qwen3_5_text", "rope_parameters": rope}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 64, "patch_size": 8}
    config = transformers.MiniCPMV4_6Config(
        text_config=text,
        vision_config=vision,
        insert_layer_id=0,
        image_token_id=3,
        video_token_id=4,
    )
    sizes = {"scale_resolution": 64, "patch_size": 8, "max_slice_nums": 4}
    images = transformers.MiniCPMV4_6ImageProcessor(**sizes)
    videos = transformers.MiniCPMV4_6VideoProcessor(**sizes)
    template = _QWEN_TEMPLATE.replace(_QWEN_PART, "<|image_pad|>")
    return config, transformers.MiniCPMV4_6Processor(images, videos, tokenizer, template)


# By model type: its added tokens, and what makes its config and its processor.
_TINY_MODELS = {
    "qwen2_5_vl": (_QWEN_TOKENS, _qwen),
    "qwen3_vl": (_QWEN_TOKENS, _qwen),
    "qwen3_5": (_QWEN_TOKENS, _qwen),
    "qwen3_5_moe": (_QWEN_TOKENS, _qwen),
    "gemma3": (_GEMMA_TOKENS, _gemma),
    "minicpmv4_6": (_MINICPM_TOKENS, _minicpm),
    "idefics3": (_SMOL_TOKENS, _smolvlm),
    "smolvlm": (_SMOL_TOKENS, _smolvlm),
}


def noise(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def encoded(image, kind="PNG", **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def film(path, times, *, size=(64, 48), codec="mpeg4", rotation=0, **options):
    """Write a video whose frame i comes at `times[i]`, and has the brightness `10 * i`."""
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate=10)
        stream.width, stream.height = size
        if rotation:
            stream.set_display_rotation(rotation)
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_image(Image.new("RGB", size, (10 * number,) * 3))
            frame.pts, frame.time_base = round(time * 10), Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


class Studio:
    """Prepares pictures for a model and keeps their blobs, as a run does."""

    def __init__(self, folder, **model):
        self.folder, self.blobs = folder, {}
        self.read = self.blobs.__getitem__
        self.tokenizer = Tokenizer(folder)
        settings = ModelSettings(name=str(folder), **model)
        self.preparer = Preparer(self.tokenizer.family, settings, self.put)

    def put(self, data):
        self.blobs[digest := hashlib.sha256(data).hexdigest()] = data
        return digest

    def image(self, width, height, seed=0):
        return self.preparer.image(noise(width, height, seed))

    def video(self, path, start=None, end=None, cached=None, **data):
        settings = DataSettings(**{"train": "x", "video_min_pixels": 3000} | data)
        return self.preparer.source(Source("video", str(path), start, end, cached), settings)

    def frames(self, picture):
        return from_png(self.read(picture.digest), picture.size)

    def prompt(self, *parts):
        text = "".join(part if isinstance(part, str) else media_tag(part) for part in parts)
        return self.tokenizer.encode_prompt(text)

    @spelling_four()
    def stock_inputs(self, *parts):
        """What Transformers' processor makes of the same message, from the stored frames."""
        processor = transformers.AutoProcessor.from_pretrained(self.folder)
        content, media = [], {}
        for part in parts:
            if isinstance(part, str):
                content.append({"type": "text", "text": part})
            elif not part.times:
                content.append({"type": "image"})
                media.setdefault("images", []).append(Image.fromarray(self.frames(part)[0]))
            else:
                content.append({"type": "video"})
                count, fps = len(part.times), 1 / part.times[1]
                timing = {"total_num_frames": count, "fps": fps, "frames_indices": [*range(count)]}
                media |= {"videos": [self.frames(part)], "video_metadata": [timing]}
                media["do_sample_frames"] = False
        messages = [{"role": "user", "content": content}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        if "3VL" in type(processor).__name__:  # each pair of frames has a wrapper of its own
            text = text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")
        resizes = "MiniCPM" in type(processor).__name__  # whose images are stored as they are
        return processor(text=[text], **media, do_resize=resizes, return_tensors="pt")


def load_vlm(folder, adapter=None):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    if adapter is not None:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
    return model.eval()


def stock_logprobs(model, inputs, reply):
    """Return the log-probs of a reply, by the model's own forward pass over the whole row."""
    reply = torch.tensor(np.asarray(reply), dtype=torch.long)[None]
    inputs = {key: value for key, value in inputs.items() if key != "attention_mask"}
    start = inputs["input_ids"].shape[1]
    inputs["input_ids"] = torch.cat([inputs["input_ids"], reply], 1)
    for key in inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
        inputs[key] = torch.cat([inputs[key], reply * 0], 1)
    logits = model(**inputs, use_cache=False).logits[0, start - 1 : -1]
    return logits.log_softmax(-1).gather(-1, reply.T)[:, 0]
