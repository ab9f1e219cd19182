"""Write a Llama checkpoint as a GGUF file for llama-bench, which needs no tokenizer."""

import argparse
from pathlib import Path

import gguf
from safetensors.torch import load_file

from benches.harness.case import WEIGHTS, Sizes
from benches.harness.files import read_json


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("type", choices=["BF16", "F16"], help="of the matrices")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    sizes, partial = Sizes.of(args.model), args.out.with_suffix(".partial")

    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{args.type}"])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(sizes.vocab)
    writer.add_context_length(read_json(args.model / "config.json")["max_position_embeddings"])
    writer.add_embedding_length(sizes.width)
    writer.add_feed_forward_length(sizes.mlp)
    writer.add_block_count(sizes.layers)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.kv_heads)
    writer.add_layer_norm_rms_eps(sizes.eps)
    writer.add_rope_dimension_count(sizes.head)
    writer.add_rope_freq_base(sizes.rope_base)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, sizes.layers)
    for name, tensor in load_file(args.model / WEIGHTS).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring features, where transformers pairs a head's halves.
            tensor = tensor.unflatten(0, (-1, 2, sizes.head // 2)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType[args.type if tensor.dim() == 2 else "F32"]
        values = gguf.quantize(tensor.float().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(args.out)


if __name__ == "__main__":
    main()
