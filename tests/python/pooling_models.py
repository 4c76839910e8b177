"""Small random embedding models and rerankers, saved by sentence-transformers, which is also their oracle."""

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tiny_models import make_model, save_tokenizer
from transformers import AutoTokenizer, BertConfig, BertModel, BertTokenizer, PreTrainedTokenizerFast

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz.,[]"]
WORDS += [f"##{letter}" for letter in WORDS[5:31]]
POSITIONS = 200
ROLES_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}<end>{% endfor %}"
    "{% if add_generation_prompt %}verdict: {% endif %}"
)


def save_bert(folder, kind=BertModel):
    torch.manual_seed(0)
    sizes = {"hidden_size": 60, "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": 3}
    model = kind(BertConfig(vocab_size=len(WORDS), max_position_embeddings=POSITIONS, num_labels=1, **sizes))
    for name, values in model.named_parameters():
        spread = (0, 1 / values.shape[1] ** 0.5) if values.ndim == 2 else (name.endswith("weight"), 0.3)
        values.data = values.data.normal_(*spread).bfloat16().float()
    model.save_pretrained(folder)
    BertTokenizer({word: i for i, word in enumerate(WORDS)}).save_pretrained(folder)
    return folder


def save_decoder(folder, family="qwen3", **settings):
    """With the tokens that Qwen3-Reranker's prompt and answers need."""
    make_model(
        family, **{"vocab_size": 270, "max_position_embeddings": 1500} | settings
    ).bfloat16().float().save_pretrained(folder)
    save_tokenizer(folder)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(
        folder, pad_token="</s>", chat_template=ROLES_TEMPLATE
    )
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    return folder


def save_embedder(base, folder, pooling, dense=False, normalizes=True, chats=False, **options):
    """With `chats`, a decoder's texts go through its chat template."""
    transformer = Transformer(
        str(base), processing_kwargs={"chat_template": {"add_generation_prompt": True}} if chats else None
    )
    if not chats:
        transformer.modality_config.pop("message", None)
    width = transformer.get_embedding_dimension()
    modules = [transformer, Pooling(width, pooling)]
    modules += [Dense(width, 33), Dense(33, 20, bias=False, activation_function=None)] if dense else []
    modules += [Normalize()] if normalizes else []
    oracle = SentenceTransformer(modules=modules, device="cpu", **options)
    oracle.save(str(folder), create_model_card=False)
    return oracle


def save_reranker(base, folder, **options):
    oracle = CrossEncoder(str(base), device="cpu", **options)
    oracle.save(str(folder), create_model_card=False)
    return oracle


def count_tokens(folder, *texts):
    return len(AutoTokenizer.from_pretrained(folder)(*texts).input_ids)
