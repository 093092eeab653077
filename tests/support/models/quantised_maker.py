"""Quantises a model with one library, decodes the saved files with that library, and runs transformers on the result.

`support.models.quantised_folders` runs this as a script, one process for each library, because they patch transformers.
Activations stay in float32, as they stay unquantised in Tandem.
"""

import copy
import importlib.machinery
import json
import os
import re
import runpy
import shutil
import sys
import types
from collections import defaultdict
from pathlib import Path
from unittest import mock

LIBRARY = sys.argv[1]
sys.path.insert(0, sys.argv[2])
os.environ.update(HF_HUB_OFFLINE="1", GPTQMODEL_CPU_WORKERS="2", GPTQMODEL_DISABLE_PACK_EXT="1")

import torch  # noqa: E402
import transformers as hf  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

tiny = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("tiny_maker.py"))))

# Three KV heads, and five groups of 128 in the MLP, split unevenly. A split by heads cuts such a group.
SHAPE = tiny.Shape(hidden=256, inner=640, head=64, heads=6, kv_heads=3, theta=5e4, odd=False)
QUESTIONS = "What is the capital of France?", "Which planet do we live on?"
LEFT_ALONE = r".*(embed_tokens|lm_head|mlp\.gate|shared_expert_gate|router\.proj|in_proj_[ab]|conv1d)$"


def tiny_source(family: str, folder: Path) -> list[int]:
    """Save a model in bfloat16, and return its printable tokens."""
    torch.manual_seed(0)
    tokenizer = tiny.syllable_tokenizer(byte_level=not family.startswith("gemma"))
    printable = [i for i in range(len(tiny.SPECIAL), tiny.VOCABULARY) if re.fullmatch("[ -~]+", tokenizer.decode([i]))]
    config = tiny.FAMILIES[family][0](SHAPE)
    if not family.startswith("gemma"):
        config.num_hidden_layers = 2
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[-2:]
    if family.startswith("qwen3") and family.endswith("moe"):
        config.num_experts, config.moe_intermediate_size, config.shared_expert_intermediate_size = 5, 128, 384
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    tiny.randomise(model, printable)
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):  # Neighbouring groups, rows and tiles get scales that differ.
            weight *= torch.rand(len(weight), 1).add(0.5) * torch.rand(weight.shape[1]).add(0.5)
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return printable


def calibration(source: Path) -> torch.Tensor:
    return torch.randint(3, hf.AutoConfig.from_pretrained(source).vocab_size, (8, 128))


def modules_of(folder: Path) -> dict[str, dict[str, torch.Tensor]]:
    modules = defaultdict(dict)
    for path in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(path).items():
            module, _, suffix = name.rpartition(".")
            modules[module][suffix] = tensor
    return modules


def save(modules: dict[str, dict[str, torch.Tensor]], source: Path, folder: Path, **more: object) -> None:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*", "onnx"), dirs_exist_ok=True)
    tensors = {f"{name}.{suffix}": each.contiguous() for name, own in modules.items() for suffix, each in own.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | more))


def each_linear(source: Path, folder: Path, quantise, config: dict) -> None:
    """For a library whose own loop over a model cannot run here."""
    modules = modules_of(source)
    for name, own in modules.items():
        if "weight" in own and own["weight"].ndim == 2 and not re.match(LEFT_ALONE, name):
            own |= quantise(own.pop("weight"))
    save(modules, source, folder, quantization_config=config)


def stub(*names: str) -> None:
    """Stand in for packages that a library imports only for features that are not used."""
    for name in names:
        sys.modules[name] = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None), __path__=[])


# Each library's function writes `folder`, and returns a function that decodes one quantised module's saved tensors.


def transformers(setting: str, source: Path, folder: Path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = hf.FineGrainedFP8Config(
        **{"tiles": {}, "ue8m0": dict(scale_fmt="ue8m0"), "tensor": dict(weight_block_size=None)}[setting]
    )
    quantiser = types.SimpleNamespace(quantization_config=config)

    def quantise(weight):
        made = Fp8Quantize(quantiser).convert({"x.weight": weight})
        return {name.removeprefix("x."): tensor for name, tensor in made.items()}

    each_linear(source, folder, quantise, config.to_dict())
    return lambda name, own: Fp8Dequantize(quantiser)._dequantize_one(
        own["weight"], own["weight_scale_inv"], torch.float32
    )


def llmcompressor(setting: str, source: Path, folder: Path):
    stub("datasets", "datasets.formatting", "datasets.formatting.formatting")
    stub("auto_round", "auto_round.schemes", "auto_round.utils", "auto_round.wrapper")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.utils.match import match_name
    from llmcompressor import model_free_ptq

    def group(preset, targets=("Linear",), **changes):
        scheme = preset_name_to_scheme(preset, list(targets))
        scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
        return scheme

    attention, mlp = ["re:.*attn.*_proj.*$"], [r"re:.*\.(gate|up|down)_proj$"]
    groups = {
        "FP8_TENSOR": lambda: [group("FP8_DYNAMIC", strategy="tensor")],
        "W4A16_G32": lambda: [group("W4A16_ASYM", group_size=32)],
        "W4A16_G64": lambda: [group("W4A16", group_size=64)],
        "W4A16_CHANNEL": lambda: [group("W4A16", group_size=None, strategy="channel")],
        "FP8+NVFP4": lambda: [group("FP8_DYNAMIC", attention), group("NVFP4A16", mlp)],
        "W8+W4": lambda: [group("W8A16", attention, strategy="group", group_size=64), group("W4A16", mlp)],
    }.get(setting, lambda: [group(setting)])()
    ignore = [f"re:{LEFT_ALONE}"]
    config = QuantizationConfig(config_groups={f"group_{i}": each for i, each in enumerate(groups)}, ignore=ignore)
    model_free_ptq(source, folder, config=config, max_workers=1, device="cpu")
    saved = QuantizationConfig(**json.loads((folder / "config.json").read_text())["quantization_config"])

    def decode(name, own):
        schemes = list(saved.config_groups.values())
        scheme = next((each for each in schemes if any(match_name(name, to) for to in each.targets)), schemes[0])
        if own["weight_scale"].dtype != torch.uint8:
            own = own | {"weight_scale": own["weight_scale"].float()}
        if "weight_global_scale" in own:  # Its `decompress` takes these steps in bfloat16.
            codes = unpack_fp4_from_uint8(
                own["weight_packed"], len(packed := own["weight_packed"]), 2 * packed.shape[1]
            )
            return dequantize(
                codes.float(), own["weight_scale"], args=scheme.weights, global_scale=own["weight_global_scale"]
            )
        return BaseCompressor.get_value_from_registry(scheme.format or saved.format).decompress(own, scheme)["weight"]

    return decode


def ct012(setting: str, source: Path, folder: Path):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    args, compressor = QuantizationArgs(num_bits=4, group_size=128, actorder=setting), PackedQuantizationCompressor()

    def quantise(weight):
        # Matrices that read one input have one order, as they do in GPTQ.
        order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(weight.shape[1]))
        groups, index = weight[:, order].unflatten(1, (-1, 128)), (order.argsort() // 128).int()
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), args)
        packed = compressor.compress_weight(weight, scale, args, zero_point=zero, g_idx=index)
        return packed | {"weight_scale": scale, "weight_g_idx": index}

    groups = {"group_0": QuantizationScheme(targets=["Linear"], weights=args)}
    config = QuantizationConfig(config_groups=groups, format="pack-quantized", quantization_status="compressed")
    each_linear(source, folder, quantise, config.model_dump(mode="json"))
    return lambda name, own: compressor.decompress_weight(own | {"weight_scale": own["weight_scale"].float()}, args)


def modelopt(setting: str, source: Path, folder: Path):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    def for_weights(config, pattern):
        rules = [each for each in config["quant_cfg"] if each.get("quantizer_name") == "*weight_quantizer"]
        return [each | {"quantizer_name": pattern} for each in rules]

    config = copy.deepcopy(getattr(mtq, "NVFP4_DEFAULT_CFG" if setting == "MIXED" else f"{setting}_CFG"))
    if setting == "MIXED":
        config["quant_cfg"] += for_weights(mtq.FP8_DEFAULT_CFG, "*self_attn*weight_quantizer")
        config["quant_cfg"] += for_weights(mtq.FP8_DEFAULT_CFG, "*self_attn*input_quantizer")
    if setting == "FP8_DEFAULT":
        config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    model = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    mtq.quantize(model, config, lambda model: model(calibration(source)))
    export_hf_checkpoint(model, export_dir=folder)
    hf.AutoTokenizer.from_pretrained(source).save_pretrained(folder)

    def decode(name, own):
        codes, scale = own["weight"], own["weight_scale"]
        if "weight_scale_2" in own:
            tensor = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
            return tensor.dequantize(scale=scale, double_scale=own["weight_scale_2"], block_sizes={-1: 16})
        tensor = FP8QTensor(codes.shape, torch.float32, codes)
        if scale.ndim > 1:
            grid = scale.reshape(-(-len(codes) // 128), -1)
            return tensor.dequantize(scale=grid, block_sizes={-1: 128, -2: 128})
        return tensor.dequantize(scale=scale.reshape(-1, 1))

    return decode


def gptqmodel(setting: str, source: Path, folder: Path):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from gptqmodel.nn_modules.qlinear import BaseQuantLinear

    by_rows = dict(bits=8, group_size=-1)
    options = {
        "g128": dict(),
        "desc_act": dict(desc_act=True, sym=False, group_size=64),
        "8bit": dict(bits=8, desc_act=True, sym=False),
        "v2": dict(format="gptq_v2", sym=False, group_size=32, act_group_aware=False, dynamic={".*o_proj": by_rows}),
    }[setting]
    config = QuantizeConfig(**dict(bits=4, group_size=128, device="cpu", offload_to_disk=False) | options)
    model = GPTQModel.load(str(source), config)
    model.quantize([dict(input_ids=ids, attention_mask=torch.ones_like(ids)) for ids in calibration(source)])
    model.save(str(folder))
    loaded = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH).model
    linears = {name: each for name, each in loaded.named_modules() if isinstance(each, BaseQuantLinear)}

    def decode(name, own):
        linears[name].scales = own["scales"].float()
        return linears[name].dequantize_weight().T

    return decode


def autoawq(setting: str, source: Path, folder: Path):
    stub("datasets", "awq.models.auto", "awq.quantize.scale")  # These need an older transformers.
    from awq.modules.linear import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    group = int(setting[1:])
    quantiser = types.SimpleNamespace(group_size=group, w_bit=4, zero_point=True)

    def quantise(weight):
        linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
        linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(quantiser, weight.half())
        return WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T).state_dict()

    each_linear(source, folder, quantise, dict(quant_method="awq", bits=4, group_size=group, version="gemm"))
    return lambda name, own: dequantize_gemm(own["qweight"], own["qzeros"], own["scales"].float(), 4, group).T


def place_of(name: str, modules: dict[str, dict[str, torch.Tensor]]) -> torch.Tensor:
    """A quantiser stores experts one by one, where transformers may have saved them fused."""
    if name in modules:
        return modules[name]["weight"]
    experts, index, matrix = name.rsplit(".", 2)
    if matrix == "down_proj":
        return modules[experts][matrix][int(index)]
    return modules[experts]["gate_up_proj"][int(index)].chunk(2)[matrix == "up_proj"]


def answer(model: hf.PreTrainedModel, tokenizer: hf.PreTrainedTokenizerBase, question: str) -> dict:
    prompt = tokenizer.apply_chat_template([dict(role="user", content=question)], add_generation_prompt=True)
    prompt, options = prompt["input_ids"], dict(do_sample=False, output_logits=True, return_dict_in_generate=True)
    run = model.generate(torch.tensor([prompt]), max_new_tokens=tiny.STEPS, **options)
    top, tokens = (each.tolist() for each in torch.cat(run.logits).log_softmax(-1).topk(5))
    best = dict(tokens=[each[0] for each in tokens], logprobs=[each[0] for each in top])
    return dict(prompt=prompt, **best, top_tokens=tokens, top_logprobs=top)


@torch.no_grad()
def make(setting: str, family: str, folder: Path) -> None:
    os.chdir(folder)  # Some libraries write logs where they run.
    source = folder / "source" if family in tiny.FAMILIES else Path(family)
    printable = tiny_source(family, source) if family in tiny.FAMILIES else None
    decode = globals()[LIBRARY](setting, source, folder / "hf")
    saved = modules_of(folder / "hf")
    modules = {name: {key: each.float() for key, each in own.items()} for name, own in modules_of(source).items()}
    for name, own in saved.items():
        if own.keys() & {"weight_scale", "weight_scale_inv", "qweight"}:
            weight, original = decode(name, own).float(), place_of(name, modules)
            assert (weight - original).norm() < 0.5 * original.norm(), f"{name} is not near the original"
            original.copy_(weight)
    save(modules, source, folder / "decoded")
    model = hf.AutoModelForCausalLM.from_pretrained(
        folder / "decoded", dtype=torch.float32, attn_implementation="eager"
    )
    if printable:
        cases = [tiny.greedy_case(model, printable, length) for length in (3, 120)]
    else:
        cases = [answer(model, hf.AutoTokenizer.from_pretrained(source), question) for question in QUESTIONS]
    (folder / "cases.json").write_text(json.dumps(cases))
    shutil.rmtree(folder / ("source" if printable else "decoded"))


if __name__ == "__main__":
    # The libraries print from threads and from C, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    torch.set_num_threads(1)
    for order in sys.stdin:
        setting, family, folder = json.loads(order)
        make(setting, family, Path(folder))
        print("done", file=replies, flush=True)
