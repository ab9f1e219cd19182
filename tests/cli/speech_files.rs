//! Clips, a Parquet file of them, and a Voxtral with the published one's depth and file names.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use parquet::data_type::{ByteArray, ByteArrayType, Int64Type};
use parquet::file::writer::SerializedFileWriter;
use serde_json::json;

use crate::support::*;

pub const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
pub const WIDTH: usize = 8;
/// `[TRANSCRIBE]`, which ends the prompt, and then what the narrow Voxtral answers to every clip.
pub const CHAIN: [usize; 5] = [34, 140, 141, 142, 2];

/// A WAV file of 16 bits at 16 kHz.
pub fn tone(hertz: usize, seconds: f64) -> Vec<u8> {
    let header = std::fs::read(repository("recipes/data/voxtral_smoke/clips/0_chirp_16k.wav")).unwrap();
    let sample = |index| 9000.0 * (std::f64::consts::TAU * (hertz * index) as f64 / 16e3).sin();
    let data =
        Vec::from_iter((0..(seconds * 16e3) as usize).flat_map(|index| (sample(index) as i16).to_le_bytes()));
    let size = |extra: u32| (data.len() as u32 + extra).to_le_bytes();
    [&header[..4], &size(36), &header[8..40], &size(0), &data].concat()
}

/// The clips in LibriSpeech's columns, in row groups of 100. As there, the paths lead nowhere.
pub fn librispeech(clips: &[Vec<u8>]) -> Vec<u8> {
    let schema = "message schema {
        optional binary file (STRING);
        optional group audio { optional binary bytes; optional binary path (STRING); }
        optional binary text (STRING);
        optional int64 speaker_id;
        optional int64 chapter_id;
        optional binary id (STRING);
    }";
    let schema = Arc::new(parquet::schema::parser::parse_message_type(schema).unwrap());
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, Arc::default()).unwrap();
    for (speaker, clips) in clips.chunks(100).enumerate() {
        let text = |before: &str, after: &str| {
            let row = |row| format!("{before}{speaker}-7-{row:04}{after}").into_bytes().into();
            Some(Vec::<ByteArray>::from_iter((0..clips.len()).map(row)))
        };
        let bytes = Some(clips.iter().map(|clip| clip.clone().into()).collect());
        let mut group = writer.next_row_group().unwrap();
        for (level, values) in [
            (1, text("/nowhere/", ".flac")),
            (2, bytes),
            (2, text("", ".flac")),
            (1, text("CLIP ", "")),
            (1, None),
            (1, None),
            (1, text("", "")),
        ] {
            let levels = vec![level; clips.len()];
            let numbers = vec![speaker as i64; clips.len()];
            let mut column = group.next_column().unwrap().unwrap();
            match values {
                Some(values) => column.typed::<ByteArrayType>().write_batch(&values, Some(&levels), None),
                None => column.typed::<Int64Type>().write_batch(&numbers, Some(&levels), None),
            }
            .unwrap();
            column.close().unwrap();
        }
        group.close().unwrap();
    }
    writer.into_inner().unwrap()
}

/// The smoke model's tensors, at the smallest sizes and with 30 layers.
fn shapes(project: &Project, folder: &str) -> BTreeMap<String, Vec<usize>> {
    let mut shapes = BTreeMap::new();
    for (name, tensor) in project.tensors(&format!("{folder}/model.safetensors")) {
        let is_decoder = name.starts_with("language_model");
        let narrow = |&size: &usize| match size {
            16 | 64 if !is_decoder => size / 4,
            24 | 32 | 48 | 64 => WIDTH,
            _ => size,
        };
        let shape = Vec::from_iter(tensor.dims().iter().map(narrow));
        if is_decoder && name.contains(".layers.") {
            let rest = name.splitn(5, '.').last().unwrap();
            shapes.extend(
                (0..30).map(|layer| (format!("language_model.model.layers.{layer}.{rest}"), shape.clone())),
            );
        } else {
            shapes.insert(name, shape);
        }
    }
    shapes
}

/// Small noise, but for an embedding and a head that lead along `CHAIN`, so that transcripts end early.
fn weights(name: &str, shape: &[usize], state: &mut u64) -> Tensor {
    let mean = if name.ends_with("norm.weight") { 1.0 } else { 0.0 };
    let mut values = Vec::from_iter((0..shape.iter().product()).map(|_: usize| {
        *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        mean + 0.2 * ((*state >> 40) as f32 / (1 << 24) as f32 - 0.5)
    }));
    for (axis, pair) in CHAIN.windows(2).enumerate() {
        if name.ends_with("embed_tokens.weight") {
            values[pair[0] * WIDTH + axis] = 2.0;
        } else if name.ends_with("lm_head.weight") {
            values[pair[1] * WIDTH + axis] = 2.0;
        }
    }
    Tensor::from_vec(values, shape, &Device::Cpu).unwrap().to_dtype(DType::BF16).unwrap()
}

pub fn write_narrow_voxtral(project: &Project, folder: &str) {
    let file = |name: &str| format!("{folder}/{name}");
    copy(&repository("recipes/data/voxtral_smoke/model"), &project.path(folder));
    let shapes = shapes(project, folder);
    // The same weights under Mistral's own names, which would double the download.
    std::fs::rename(
        project.path(&file("model.safetensors")),
        project.path(&file("consolidated.safetensors")),
    )
    .unwrap();
    project.write(&file("params.json"), "{}");
    project.edit_json(&file("config.json"), |config| {
        config["hidden_size"] = WIDTH.into();
        for (table, width, mlp, layers) in [("audio_config", 4, 16, 1), ("text_config", WIDTH, WIDTH, 30)] {
            for (key, value) in [
                ("hidden_size", width),
                ("head_dim", width),
                ("intermediate_size", mlp),
                ("num_hidden_layers", layers),
                ("num_attention_heads", 1),
                ("num_key_value_heads", 1),
            ] {
                config[table][key] = value.into();
            }
        }
    });
    let mut shards = [HashMap::new(), HashMap::new()];
    let mut index = json!({ "metadata": {}, "weight_map": {} });
    let mut state = 1;
    for (position, (name, shape)) in shapes.iter().enumerate() {
        let shard = 2 * position / shapes.len();
        shards[shard].insert(name.clone(), weights(name, shape, &mut state));
        index["weight_map"][name] = SHARDS[shard].into();
    }
    let parameters: usize = shapes.values().map(|shape| shape.iter().product::<usize>()).sum();
    index["metadata"] = json!({ "total_parameters": parameters, "total_size": 2 * parameters });
    project.write(&file("model.safetensors.index.json"), index.to_string());
    for (name, tensors) in SHARDS.into_iter().zip(shards) {
        candle_core::safetensors::save(&tensors, project.path(&file(name))).unwrap();
    }
}
