"""Small models as AWQ, GPTQ and compressed-tensors store them."""

import shutil

import torch
from expert_models import edit_tensors
from tiny_models import edit_json


def in_words(codes, bits, axis, places=None):
    """`places` says where in its word each of the codes goes."""
    each = 32 // bits
    codes = codes.long().movedim(axis, -1)
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % each)).unflatten(-1, (-1, each))
    return (codes << bits * torch.tensor(places or range(each))).sum(-1).int().movedim(-1, axis)


def to_codes(values, bits, size, symmetric, shuffled):
    """The codes, the scales and zeros by output and group, and each input's group."""
    groups = torch.arange(values.shape[1]) // (size if size > 0 else values.shape[1])
    groups = groups[torch.randperm(len(groups))] if shuffled else groups
    top = 2**bits - 1
    largest = torch.stack([values[:, groups == group].abs().amax(1) for group in groups.unique()], 1)
    scales = (2 * largest / top).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    if not symmetric:
        zeros += torch.randint(-2, 3, zeros.shape)
        zeros[1, 0], zeros[2, -1] = 0, top  # the first GPTQ format stores 0 as its largest code
    codes = ((values / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return codes, scales, zeros, groups


def stored_as(form, bits, symmetric, codes, scales, zeros, groups):
    if form == "awq":
        places = [0, 4, 1, 5, 2, 6, 3, 7]
        words = {"qweight": in_words(codes.T, 4, 1, places), "qzeros": in_words(zeros.T, 4, 1, places)}
        return words | {"scales": scales.T}
    if form.startswith("gptq"):
        zeros = (zeros - int(form == "gptq")) % 2**bits
        words = {"qweight": in_words(codes.T, bits, 0), "qzeros": in_words(zeros.T, bits, 1)}
        return words | {"scales": scales.T, "g_idx": groups.int()}
    parts = {"weight_packed": in_words(codes, bits, 1), "weight_scale": scales}
    parts |= {} if symmetric else {"weight_zero_point": in_words(zeros, bits, 0)}
    parts |= {"weight_g_idx": groups.int()} if groups.diff().min() < 0 else {}
    return parts | {"weight_shape": torch.tensor(codes.shape)}


def config_of(form, bits=4, size=32, symmetric=False):
    if form == "awq":
        return {
            "quant_method": "awq",
            "bits": bits,
            "group_size": size,
            "version": "GEMM",
            "zero_point": True,
        }
    if form.startswith("gptq"):
        config = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": symmetric}
        return config | ({} if form == "gptq" else {"checkpoint_format": form})
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric}
    weights |= {"strategy": "group", "group_size": size} if size > 0 else {"strategy": "channel"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


def pack(source, folder, form, bits=4, size=32, symmetric=False, shuffled=False):
    """Writes a quantised copy with one layer left unquantised, and returns its tensors dequantised."""
    torch.manual_seed(0)
    plain = {}

    def change(tensors):
        stored = {}
        for name, values in sorted(tensors.items()):
            if not name.endswith("_proj.weight") or "layers.1.self_attn.o_proj" in name:
                stored[name] = plain[name] = values
                continue
            codes, scales, zeros, groups = parts = to_codes(values.float(), bits, size, symmetric, shuffled)
            plain[name] = (codes - zeros[:, groups]) * scales[:, groups]
            module = name.removesuffix("weight")
            stored |= {module + key: part for key, part in stored_as(form, bits, symmetric, *parts).items()}
        return stored

    edit_tensors(shutil.copytree(source, folder), change)
    edit_json(folder / "config.json", quantization_config=config_of(form, bits, size, symmetric))
    return plain
