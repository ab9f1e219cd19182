//! A model's tensors under llama.cpp's names, in its layouts and types.

use candle_core::{DType, Device, Tensor};

use super::architecture::Architecture;
use crate::error::Result;
use crate::export::huggingface::ExportType;
use crate::io::gguf::{Q8_BLOCK, TensorType};
use crate::io::weights::Pending;
use crate::models::ModelPlan;

/// runner's module names, and llama.cpp's.
const TOP_LEVEL_MODULES: [(&str, &str); 10] = [
    ("embed_tokens", "token_embd"),
    ("embed_positions", "position_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("fc", "fc"),
    ("input_norm", "enc.output_norm"),
    ("hidden_norm", "enc.output_norm"),
    ("markov_head.markov_w1", "markov_w1"),
    ("markov_head.markov_w2", "markov_w2"),
    ("confidence_head.proj", "conf_proj"),
];
const LAYER_MODULES: [(&str, &str); 12] = [
    ("input_layernorm", "attn_norm"),
    ("hidden_norm", "attn_norm_2"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

pub fn rename(name: &str) -> Option<String> {
    let name = name.replacen("midlayer.", "layers.0.", 1);
    let (module, kind) = name.rsplit_once('.')?;
    let find = |table: &[(&str, &'static str)], module: &str| {
        Some(table.iter().find(|(ours, _)| *ours == module)?.1)
    };
    match module.strip_prefix("layers.").and_then(|rest| rest.split_once('.')) {
        Some((layer, module)) => Some(format!("blk.{layer}.{}.{kind}", find(&LAYER_MODULES, module)?)),
        None => Some(format!("{}.{kind}", find(&TOP_LEVEL_MODULES, module)?)),
    }
}

/// Interleaves the rows of each head's two halves, for llama.cpp's RoPE.
fn interleaved(tensor: Pending, head_dim: usize) -> Pending {
    let Pending { name, shape, dtype, produce } = tensor;
    let heads = shape[0] / head_dim;
    let produce = Box::new(move || Ok(produce()?.reshape((heads, 2, head_dim / 2, ()))?.transpose(1, 2)?));
    Pending { name, shape, dtype, produce }
}

/// llama.cpp's GPT-2 has one fused QKV matrix, and always has biases.
fn as_gpt2(tensors: Vec<Pending>) -> Result<Vec<Pending>> {
    let has_biases = tensors.iter().any(|tensor| tensor.name.ends_with(".bias"));
    let mut rest = tensors;
    let mut all = Vec::new();
    while !rest.is_empty() {
        let mut tensor = rest.remove(0);
        if tensor.name.contains(".attn_q.") {
            let names = ["attn_k", "attn_v"].map(|part| tensor.name.replace("attn_q", part));
            let Pending { name, mut shape, dtype, produce } = tensor;
            let others = rest.extract_if(.., |other| names.contains(&other.name)).map(|other| other.produce);
            let parts = Vec::from_iter([produce].into_iter().chain(others));
            shape[0] *= parts.len();
            let produce = Box::new(move || {
                Ok(Tensor::cat(&parts.iter().map(|part| part()).collect::<Result<Vec<_>>>()?, 0)?)
            });
            tensor = Pending { name: name.replace("attn_q", "attn_qkv"), shape, dtype, produce };
        }
        if !has_biases && (tensor.name.starts_with("blk.") || tensor.shape.len() == 1) {
            let zeros = Tensor::zeros(tensor.shape[0], DType::F32, &Device::Cpu)?;
            all.push(Pending::ready(tensor.name.replace(".weight", ".bias"), zeros));
        }
        all.push(tensor);
    }
    Ok(all)
}

/// llama.cpp needs vectors and position embeddings in f32, and quantizes only rows that are whole blocks.
fn type_of(tensor: &Pending, dtype: ExportType) -> TensorType {
    match dtype {
        _ if tensor.dtype == DType::I64 => TensorType::I64,
        _ if tensor.shape.len() == 1 || tensor.name.starts_with("position_embd") => TensorType::F32,
        ExportType::F32 => TensorType::F32,
        ExportType::Bf16 => TensorType::Bf16,
        ExportType::Q8_0 if tensor.shape[1].is_multiple_of(Q8_BLOCK) => TensorType::Q8_0,
        ExportType::F16 | ExportType::Q8_0 => TensorType::F16,
    }
}

pub fn of<'a>(
    model: &'a ModelPlan,
    architecture: &Architecture,
    dtype: ExportType,
) -> Result<Vec<(Pending<'a>, TensorType)>> {
    let each = model.stored_tensors()?.into_iter().map(|tensor| {
        let tensor = Pending { name: rename(&tensor.name).expect("the names have been checked"), ..tensor };
        let is_rotated = [".attn_q.", ".attn_k."].iter().any(|part| tensor.name.contains(part));
        if is_rotated && architecture.interleaves() {
            interleaved(tensor, architecture.heads.dim)
        } else {
            tensor
        }
    });
    let mut tensors = Vec::from_iter(each);
    if architecture.name == "gpt2" {
        tensors = as_gpt2(tensors)?;
    }
    if let Some(factors) = &architecture.rope_factors {
        tensors.push(Pending::ready("rope_freqs.weight", Tensor::new(&factors[..], &Device::Cpu)?));
    }
    if let Some(vocabulary) = model.inherited_vocabulary()? {
        let ids = vocabulary.ids().iter().copied().map(i64::from);
        tensors.push(Pending::ready("d2t", Tensor::from_iter(ids, &Device::Cpu)?));
    }
    let typed = tensors.into_iter().map(|tensor| {
        let kind = type_of(&tensor, dtype);
        (tensor, kind)
    });
    Ok(typed.collect())
}
