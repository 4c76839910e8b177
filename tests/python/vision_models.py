"""A small random SmolVLM, pictures for it, and `transformers` as its oracle."""

import base64
import io
import json

import numpy as np
import torch
import transformers
from oracle import Bounds, absolute_errors, flat, in_bf16
from PIL import Image
from tiny_models import load_tokenizer, save_tokenizer

# Like the template that SmolVLM was published with, it drops a content that is a string.
TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role }}"
    "{{ ':' if message.content[0].type == 'image' else ': ' }}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}"
    "{% endfor %}<end>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_smolvlm(folder):
    """A tile has 48 x 48 pixels and gives 9 rows. No width is a multiple of 32."""
    save_tokenizer(folder)
    tokenizer = load_tokenizer(folder)
    cells = [f"<row_{row}_col_{col}>" for row in (1, 2, 3) for col in (1, 2, 3)]
    tokenizer.add_special_tokens(
        ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *cells]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.1}
    text = {"hidden_size": 72, "intermediate_size": 136, "vocab_size": tokenizer.get_vocab_size()}
    text |= {"model_type": "llama", "max_position_embeddings": 1024, "bos_token_id": 256, "eos_token_id": 257}
    vision = {"hidden_size": 40, "intermediate_size": 88, "image_size": 48, "patch_size": 8}
    torch.manual_seed(0)
    config = transformers.Idefics3Config(
        text_config=sizes | text,
        vision_config=sizes | vision,
        scale_factor=2,
        image_token_id=tokenizer.token_to_id("<image>"),
        pad_token_id=None,
    )
    model = transformers.Idefics3ForConditionalGeneration(config)
    for parameter in model.parameters():
        is_matrix = parameter.dim() > 1
        noise = torch.randn_like(parameter) * (parameter[0].numel() ** -0.5 if is_matrix else 0.2)
        parameter.data = noise if is_matrix else parameter.data + noise
    model.bfloat16().save_pretrained(folder)
    pictures = {"size": {"longest_edge": 130}, "max_image_size": {"longest_edge": 48}, "resample": 1}
    pictures |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
    for name, content in {
        "preprocessor_config.json": pictures | {"image_processor_type": "Idefics3ImageProcessor"},
        "processor_config.json": {"image_seq_len": 9, "processor_class": "Idefics3Processor"},
        "chat_template.json": {"chat_template": TEMPLATE},
    }.items():
        (folder / name).write_text(json.dumps(content))


def picture(seed, height=60, width=90):
    """Smooth patches of colour, which resizing does not average away."""
    coarse = np.random.default_rng(seed).integers(0, 256, (7, 7, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def file_of(image, form="PNG"):
    file = io.BytesIO()
    image.save(file, form)
    return file.getvalue()


def url_of(image):
    data = image if isinstance(image, bytes) else file_of(image)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def turn(*parts, role="user"):
    """A message of texts, Pillow images and files' bytes."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": url_of(part)}}
        for part in parts
    ]
    return {"role": role, "content": content}


class VisionOracle:
    def __init__(self, folder):
        self.processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
        self.exact = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.rounded = in_bf16(self.exact)

    def inputs(self, parts):
        """For one user message of texts and Pillow images."""
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts
        ]
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        images = [part for part in parts if not isinstance(part, str)]
        return self.processor(text=text, images=images or None, add_special_tokens=False, return_tensors="pt")

    @torch.no_grad()
    def logprobs(self, model, parts, answer):
        inputs = self.inputs(parts)
        assert answer["prompt_token_ids"] == inputs["input_ids"][0].tolist()
        tokens = torch.tensor(answer["token_ids"])
        ids = torch.cat([inputs["input_ids"][0], tokens[:-1]])[None]
        logits = model(input_ids=ids, pixel_values=inputs.get("pixel_values")).logits[0, -len(tokens) :]
        return logits.float().log_softmax(-1)[range(len(tokens)), tokens]

    def check(self, cases, answers):
        """Forerun's log-probabilities may be as far from fp32 as those of `transformers` in bf16."""
        exact, rounded = (
            flat(self.logprobs(model, parts, answer) for parts, answer in zip(cases, answers, strict=True))
            for model in (self.exact, self.rounded)
        )
        actual = flat(torch.tensor(answer["logprobs"]) for answer in answers)
        Bounds(absolute_errors(rounded, exact)).check(absolute_errors(actual, exact))
