"""A model that real vLLM can serve, and that says what a test tells it to.

It is a GPT-2 with one layer of zeros, so the next token depends on its position alone, and each
position's embedding names a token of a script. The chat template pads or trims the conversation
to the length at which the chosen script starts. So it needs no download, costs almost nothing a
token, and has no near ties: any temperature gives the same answer.

One that `sees` is a BLIP-2: the same as an OPT, behind a vision tower of zeros.
"""

import json
import re
import struct

import numpy as np

from tools.cpu_vllm.server import VllmServer

MODEL = "scripted"
PARSERS = ("--enable-auto-tool-choice", "--reasoning-parser=qwen3")
_END = "<|im_end|>"
_MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_PIECE = re.compile("|".join(_MARKERS) + r"| ?[A-Za-z0-9]+|.", re.DOTALL)
_IMAGE = "<image>"
_IMAGE_TOKENS = 4
_ADDED = (*_MARKERS, _IMAGE, _END)
_PROCESSOR = {
    "processor_class": "Blip2Processor",
    "num_query_tokens": _IMAGE_TOKENS,
    "image_processor": {
        "image_processor_type": "BlipImageProcessor",
        "size": {"height": 16, "width": 16},
    },
}
_WIDTH = 128
_CONTEXT_TOKENS = 2**16
_FIRST_PROMPT_TOKENS = 64


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(name, **arguments):
    """As Qwen3-Coder writes one. Join several with a newline."""
    values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def scripted_server(folder, scripts, *arguments, tool_parser="qwen3_coder", sees=False, **options):
    """`scripts` maps a cue to an answer. The last cue that the conversation's JSON holds wins.

    The first script is also the answer where no cue is found.
    """
    write_model(folder / "model", scripts, sees=sees)
    return VllmServer(
        folder,
        *PARSERS,
        f"--tool-call-parser={tool_parser}",
        "--enable-scale-out",
        f"--max-model-len={_CONTEXT_TOKENS}",
        *(["--chat-template-content-format=openai"] if sees else []),
        *arguments,
        model_name=MODEL,
        source=str(folder / "model"),
        **options,
    )


def write_model(folder, scripts, *, sees=False):
    folder.mkdir(exist_ok=True)
    answers = {cue: [*_tokens(text), _END] for cue, text in scripts.items()}
    used = {token for answer in answers.values() for token in answer}
    words = sorted(used - {*_ALPHABET, *_ADDED})
    ids = {token: i for i, token in enumerate([*_ALPHABET, *words, *_ADDED])}
    following = np.full(_CONTEXT_TOKENS, ids[_END])
    starts, start = {}, _FIRST_PROMPT_TOKENS
    for cue, answer in answers.items():
        starts[cue] = start
        following[start - 1 : start - 1 + len(answer)] = [ids[token] for token in answer]
        start += len(answer)
    config = {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "vocab_size": len(ids),
        "n_positions": _CONTEXT_TOKENS,
        "n_embd": _WIDTH,
        "n_head": 2,
        "n_layer": 1,
        "bos_token_id": ids[_END],
        "eos_token_id": ids[_END],
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _END,
        "chat_template": _template(starts),
    }
    weights = _weights(len(ids), following)
    if sees:
        config, weights = _as_blip(config, weights, ids[_IMAGE])
        (folder / "processor_config.json").write_text(json.dumps(_PROCESSOR))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer(ids)))
    _save(folder / "model.safetensors", weights)


def _alphabet():
    """How a byte-level tokenizer spells each byte."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = iter(range(256, 512))
    return [chr(byte if byte in printable else next(others)) for byte in range(256)]


_ALPHABET = _alphabet()


def _tokens(text):
    """Words and markers are a token each. Any other character is one for each of its bytes."""
    for piece in _PIECE.findall(text):
        spelled = [_ALPHABET[byte] for byte in piece.encode()]
        yield from ["".join(spelled)] if piece.isascii() else spelled


def _tokenizer(ids):
    """It has no merges, so a prompt has a token for each byte."""
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": ids[token], "content": token, "special": token == _END, **plain} for token in _ADDED
    ]
    vocabulary = {token: i for token, i in ids.items() if token not in _ADDED}
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": as_bytes,
        "decoder": as_bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def _template(starts):
    cues = json.dumps(list(starts.items()))
    return (
        "{% set said = messages | tojson(ensure_ascii=true) | replace('<', '[') %}"
        f"{{% set chosen = namespace(start={_FIRST_PROMPT_TOKENS}) %}}"
        f"{{% for cue, start in {cues} if cue in said %}}"
        "{% set chosen.start = start %}{% endfor %}"
        """{% set images = said.count('{"type": "image"}') %}"""
        f"{{{{ ('.' * chosen.start + said)[{_IMAGE_TOKENS} * images - chosen.start:] }}}}"
    )


def _weights(vocabulary_size, following):
    codes = np.random.default_rng(0).standard_normal((vocabulary_size, _WIDTH))
    # The position outweighs the token at it, and the output layer shares the tokens' codes.
    weights = {"wte.weight": codes, "wpe.weight": 100 * codes[following]}
    for norm in "h.0.ln_1", "h.0.ln_2", "ln_f":
        weights |= {f"{norm}.weight": np.ones(_WIDTH), f"{norm}.bias": np.zeros(_WIDTH)}
    widths = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for name, (inputs, outputs) in widths.items():
        weights[f"h.0.{name}.weight"] = np.zeros((inputs * _WIDTH, outputs * _WIDTH))
        weights[f"h.0.{name}.bias"] = np.zeros(outputs * _WIDTH)
    return weights


def _as_blip(gpt2, gpt2_weights, image_id):
    sizes = {"hidden_size": _WIDTH, "num_attention_heads": 2, "num_hidden_layers": 0}
    text = {name: gpt2[name] for name in ("vocab_size", "bos_token_id", "eos_token_id")}
    text |= {"model_type": "opt", "architectures": ["OPTForCausalLM"], "ffn_dim": _WIDTH}
    text |= {"num_hidden_layers": 1, "max_position_embeddings": _CONTEXT_TOKENS}
    config = {
        "architectures": ["Blip2ForConditionalGeneration"],
        "model_type": "blip-2",
        "image_token_index": image_id,
        "num_query_tokens": _IMAGE_TOKENS,
        "text_config": sizes | text,
        "vision_config": sizes | {"image_size": 16, "patch_size": 16},
        "qformer_config": sizes,
    }
    decoder, patches = "language_model.model.decoder.", "vision_model.embeddings."
    layer = decoder + "layers.0."
    weights = {
        decoder + "embed_tokens.weight": gpt2_weights["wte.weight"],
        # OPT counts positions from two.
        decoder + "embed_positions.weight": np.pad(gpt2_weights["wpe.weight"], [(2, 0), (0, 0)]),
        patches + "class_embedding": np.zeros((1, 1, _WIDTH)),
        patches + "patch_embedding.weight": np.zeros((_WIDTH, 3, 16, 16)),
        patches + "patch_embedding.bias": np.zeros(_WIDTH),
        patches + "position_embedding": np.zeros((1, 2, _WIDTH)),
        "query_tokens": np.zeros((1, _IMAGE_TOKENS, _WIDTH)),
    }
    norms = [decoder + "final_layer_norm", "vision_model.post_layernorm", "qformer.layernorm"]
    norms += [layer + "self_attn_layer_norm", layer + "final_layer_norm"]
    linears = ["language_projection", layer + "fc1", layer + "fc2"]
    linears += [f"{layer}self_attn.{name}_proj" for name in ("q", "k", "v", "out")]
    for name in norms + linears:
        weight = np.ones(_WIDTH) if name in norms else np.zeros((_WIDTH, _WIDTH))
        weights |= {f"{name}.weight": weight, f"{name}.bias": np.zeros(_WIDTH)}
    return config, weights


def _save(path, tensors):
    header, data = {}, bytearray()
    for name, tensor in tensors.items():
        start = len(data)
        data += tensor.astype("<f4").tobytes()
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
