"""Small checkpoints in other projects' formats, made from the random weights of the golden test vectors."""

import io
import json
import string
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from sentencepiece import SentencePieceTrainer

VECTORS_DIRECTORY = Path(__file__).parent / "golden/vectors"
LAYERS = "PaliGemma/llm/layers"
PALIGEMMA, EXPERT = "paligemma_with_expert.paligemma", "paligemma_with_expert.gemma_expert"


def write_toy_pi05(directory, image_size=224):
    """Write a three-layer pi0.5 with its tokenizer, as openpi's PyTorch code saves it, for train.start."""
    tree = {path: array[:3] if path.startswith(LAYERS) else array for path, array in load_pi05_tree().items()}
    tree["PaliGemma/img/pos_embedding"] = tree["PaliGemma/img/pos_embedding"][:, : (image_size // 14) ** 2]
    write_pytorch(directory, convert_to_pytorch(tree))
    (directory / "tokenizer.model").write_bytes(train_toy_tokenizer())
    return directory


@cache
def train_toy_tokenizer():
    """Train a SentencePiece model with a token for each state bin and each printable ASCII character."""
    model = io.BytesIO()
    tokens = [f"▁{index}" for index in range(-1, 256)] + ["Task:", "▁State:", "Action:", "▁the", "\n"]
    SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(string.ascii_letters + string.digits + string.punctuation)]),
        model_writer=model,
        model_type="char",
        vocab_size=400,
        hard_vocab_limit=False,
        character_coverage=1,
        user_defined_symbols=tokens,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        minloglevel=2,
    )
    return model.getvalue()


def load_acot_tree():
    """ACoT-VLA's parameter tree, with the EAR and the IAR."""
    return load_file(VECTORS_DIRECTORY / "cases/full/weights.safetensors")


def load_pi05_tree():
    """The same backbone and head, under openpi's paths."""
    return {
        path.replace("_2", "_1"): array
        for path, array in load_acot_tree().items()
        if not ("reason" in path or path.startswith("coarse_") or ("/llm/" in path and "_1" in path))
    }


def write_orbax(directory, tree, *, leaf=(), zarr3=False, ocdbt=True, chunk_count=1):
    """`leaf` is appended to every key. Arrays are split into `chunk_count` on their first and last axes."""
    import tensorstore

    params_directory, entries = directory / "params", {}
    params_directory.mkdir(parents=True)
    context = tensorstore.Context()
    transaction = tensorstore.Transaction()
    for path, array in tree.items():
        keys = ("params", *path.split("/"), *leaf)
        entries[str(keys)] = {
            "key_metadata": [{"key": key, "key_type": 2} for key in keys],
            "value_metadata": {"value_type": "jax.Array", "skip_deserialize": False},
        }
        file_store = {"driver": "file", "path": f"{params_directory}/", "file_io_sync": False}
        name = f"{'.'.join(keys)}/"
        kvstore = (
            {"driver": "ocdbt", "base": file_store, "path": name}
            if ocdbt
            else file_store | {"path": f"{params_directory}/{name}"}
        )
        chunk = [
            -(-size // chunk_count) if axis in (0, array.ndim - 1) else size
            for axis, size in enumerate(array.shape)
        ]
        store = tensorstore.open(
            {"driver": "zarr3" if zarr3 else "zarr", "kvstore": kvstore},
            create=True,
            dtype=str(array.dtype).removeprefix("torch."),
            shape=array.shape,
            chunk_layout=tensorstore.ChunkLayout(chunk_shape=chunk),
            context=context,
            transaction=transaction,
        ).result()
        store.write(array.float().numpy().astype(store.dtype.numpy_dtype)).result()
    transaction.commit_sync()
    (params_directory / "_METADATA").write_text(json.dumps({"tree_metadata": entries, "use_zarr3": zarr3}))
    return directory


def write_pytorch(directory, tensors):
    directory.mkdir(parents=True, exist_ok=True)
    save_file(
        {key: tensor.contiguous().clone() for key, tensor in tensors.items()}, directory / "model.safetensors"
    )
    return directory


def convert_to_pytorch(tree):
    """Convert a pi0.5 tree to openpi's PyTorch keys, independently of the importer's code."""
    tensors = {}

    def convert_dense(key, path, layer=..., inputs=1):
        kernel = tree[f"{path}/kernel"][layer]
        tensors[f"{key}.weight"] = kernel.flatten(0, inputs - 1).flatten(1).T
        tensors[f"{key}.bias"] = tree[f"{path}/bias"][layer].flatten()

    def convert_layer_norm(key, path, layer=...):
        tensors[f"{key}.weight"], tensors[f"{key}.bias"] = (
            tree[f"{path}/{part}"][layer] for part in ("scale", "bias")
        )

    def convert_gemma_norm(key, path, layer=...):
        if f"{path}/scale" in tree:
            tensors[f"{key}.weight"] = tree[f"{path}/scale"][layer]
        else:
            convert_dense(f"{key}.dense", f"{path}/Dense_0", layer)

    tower, image = f"{PALIGEMMA}.model.vision_tower.vision_model", "PaliGemma/img"
    block = f"{image}/Transformer/encoderblock"
    tensors[f"{tower}.embeddings.patch_embedding.weight"] = torch.einsum(
        "yxcd->dcyx", tree[f"{image}/embedding/kernel"]
    )
    tensors[f"{tower}.embeddings.patch_embedding.bias"] = tree[f"{image}/embedding/bias"]
    tensors[f"{tower}.embeddings.position_embedding.weight"] = tree[f"{image}/pos_embedding"][0]
    for layer in range(len(tree[f"{block}/LayerNorm_0/bias"])):
        key, attention = f"{tower}.encoder.layers.{layer}", f"{block}/MultiHeadDotProductAttention_0"
        for index in range(2):
            convert_layer_norm(f"{key}.layer_norm{index + 1}", f"{block}/LayerNorm_{index}", layer)
            convert_dense(f"{key}.mlp.fc{index + 1}", f"{block}/MlpBlock_0/Dense_{index}", layer)
        for part in ("query", "key", "value"):
            convert_dense(f"{key}.self_attn.{part[0]}_proj", f"{attention}/{part}", layer)
        convert_dense(f"{key}.self_attn.out_proj", f"{attention}/out", layer, inputs=2)
    convert_layer_norm(f"{tower}.post_layernorm", f"{image}/Transformer/encoder_norm")
    convert_dense(f"{PALIGEMMA}.model.multi_modal_projector.linear", f"{image}/head")

    for model, suffix in ((f"{PALIGEMMA}.model.language_model", ""), (f"{EXPERT}.model", "_1")):
        for layer, (keys, values) in enumerate(tree[f"{LAYERS}/attn/kv_einsum{suffix}/w"]):
            key, (gate, up) = f"{model}.layers.{layer}", tree[f"{LAYERS}/mlp{suffix}/gating_einsum"][layer]
            kernels = {
                "self_attn.q": torch.cat(list(tree[f"{LAYERS}/attn/q_einsum{suffix}/w"][layer]), 1),
                "self_attn.k": keys[0],
                "self_attn.v": values[0],
                "self_attn.o": torch.cat(list(tree[f"{LAYERS}/attn/attn_vec_einsum{suffix}/w"][layer])),
                "mlp.gate": gate,
                "mlp.up": up,
                "mlp.down": tree[f"{LAYERS}/mlp{suffix}/linear"][layer],
            }
            tensors |= {f"{key}.{part}_proj.weight": kernel.T for part, kernel in kernels.items()}
            convert_gemma_norm(f"{key}.input_layernorm", f"{LAYERS}/pre_attention_norm{suffix}", layer)
            convert_gemma_norm(f"{key}.post_attention_layernorm", f"{LAYERS}/pre_ffw_norm{suffix}", layer)
        convert_gemma_norm(f"{model}.norm", f"PaliGemma/llm/final_norm{suffix}")
    tensors[f"{PALIGEMMA}.lm_head.weight"] = tree["PaliGemma/llm/embedder/input_embedding"]
    tensors[f"{EXPERT}.lm_head.weight"] = torch.ones(512, 32)
    for name in ("action_in_proj", "action_out_proj", "time_mlp_in", "time_mlp_out"):
        convert_dense(name, name)
    return tensors
