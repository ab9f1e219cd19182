//! Seeded properties of packing, masks and the parsers. Those of layering, attention and pickles are beside them.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use proptest::prelude::*;
use serde_json::{Value, json};

use crate::data::Shard;
use crate::data::tokenizer::{self, Conversation};
use crate::data::{Batch, DataFile, Rows, Sample, read_rows};
use crate::error::Result;
use crate::io::{Source, Store, weights};
use crate::ops::Backend;
use crate::ops::tests::{assert_close, seeded};
use crate::testing::{base_model, fixture};

fn with_file<T>(name: &str, bytes: &[u8], read: impl FnOnce(&Store, &Path) -> Result<T>) -> Result<T> {
    let (store, folder) = Store::temporary();
    fs::write(folder.path().join(name), bytes).unwrap();
    read(&store, &folder.path().join(name))
        .inspect_err(|error| assert!(error.to_string().contains(name), "{error}"))
}

fn rows(name: &str, bytes: &[u8]) -> Result<Vec<Value>> {
    with_file(name, bytes, |store, path| {
        let mut rows = Vec::new();
        read_rows(store, &[DataFile::local(path, String::new())], &["q", "a"], &mut |row| {
            rows.push(row.fields.into());
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(rows)
    })
}

/// Some of the first `within` bytes changed, and perhaps its end cut off.
fn damaged(whole: Vec<u8>, within: usize) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![any::<u8>(), b'0'..=b'9'];
    (
        prop::collection::vec((0..within.min(whole.len()), byte), 1..4),
        prop::option::weighted(0.2, 0..whole.len()),
    )
        .prop_map(move |(changes, end)| {
            let mut bytes = whole.clone();
            changes.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            bytes.truncate(end.unwrap_or(usize::MAX));
            bytes
        })
}

fn samples() -> impl Strategy<Value = Vec<Sample>> {
    let sample = prop::collection::vec((0..300u32, any::<bool>()), 2..20).prop_map(|pairs| {
        let (tokens, labelled) = pairs.into_iter().unzip();
        Sample::new(tokens, labelled)
    });
    prop::collection::vec(sample, 1..5)
}

const AWKWARD: &str = "[a-zé😀][a-zé😀,;\t\"'\\\\ \n{}]{0,12}";

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn a_packed_sample_has_the_states_that_it_has_alone(samples in samples()) {
        let decoder = base_model("mistral").load(&Backend::CPU).unwrap();
        let states = |samples: &[Sample]| {
            let mut batch: Batch = samples.iter().cloned().collect();
            batch.tokens.iter_mut().for_each(|token| *token %= decoder.spec.vocab_size as u32);
            decoder.forward(&crate::ops::Tape::new(&decoder.backend, false), &batch, &Vec::from_iter(0..batch.tokens.len() as u32), None).unwrap().detach()
        };
        let alone = Vec::from_iter(samples.chunks(1).map(states));
        assert_close(&states(&samples), &candle_core::Tensor::cat(&alone, 0).unwrap(), 0.0, "the states");
    }

    #[test]
    fn only_the_answers_of_a_conversation_are_labelled(turns in prop::collection::vec((AWKWARD, AWKWARD), 1..4)) {
        let source = Source::folder(&Store::temporary().0, &fixture("models/llama")).unwrap();
        let tokenizer = tokenizer::open(&source).unwrap().unwrap();
        let messages = turns.iter().flat_map(|(question, answer)| {
            [json!({ "role": "user", "content": question }), json!({ "role": "assistant", "content": answer })]
        });
        let Sample { tokens, labelled, .. } = tokenizer.conversation(&Conversation::new(messages.collect()), usize::MAX).unwrap().remove(0);
        let labels = Vec::from_iter(tokens.into_iter().zip(labelled).filter_map(|(token, labelled)| labelled.then_some(token)));
        assert_eq!(tokenizer.decode(&labels).unwrap(), String::from_iter(turns.into_iter().map(|(_, answer)| answer)));
    }

    #[test]
    fn tekken_reads_back_what_it_wrote(text in "\\PC{0,40}[ \n]{0,3}\\PC{0,9}") {
        let source = Source::folder(&Store::temporary().0, &fixture("../../recipes/data/voxtral_smoke/model")).unwrap();
        let tokenizer = tokenizer::open(&source).unwrap().unwrap();
        assert_eq!(tokenizer.decode(&tokenizer.encode(&text).unwrap()).unwrap(), text);
    }

    #[test]
    fn long_text_is_read_whole_in_its_pieces(unit in AWKWARD, crlf in any::<bool>()) {
        let (text, mut read) = (unit.repeat(200_000 / unit.len()), String::new());
        let config: crate::data::text::Text = toml::from_str("").unwrap();
        with_file("a.txt", if crlf { text.replace('\n', "\r\n") } else { text.clone() }.as_bytes(), |store, path| {
            config.read(store, &[DataFile::local(path, String::new())], &Default::default(), &mut |piece| {
                read += &piece.text;
                Ok(())
            })
        })
        .unwrap();
        assert!(read == text);
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn chains_predict_each_label_in_reach_and_nothing_of_another_sample(samples in samples(), slots in 1..5usize) {
        let batch: Batch = samples.into_iter().collect();
        let rows = Rows::chains(&batch, 0..batch.tokens.len() as u32, &vec![1.0; slots]);
        for (&at, (chain, slot)) in rows.predicted.iter().zip(rows.chains_and_slots()) {
            assert!(batch.labelled[at as usize] && batch.positions[at as usize] as usize > slot);
            assert_eq!(rows.anchors[chain] as usize + slot + 1, at as usize);
        }
        let reach = batch.positions.iter().zip(&batch.labelled).map(|(&position, &labelled)| slots.min(position as usize) * usize::from(labelled));
        assert_eq!(rows.predicted.len(), reach.sum::<usize>());
    }

    #[test]
    fn a_table_reads_the_same_however_it_was_saved(
        cells in prop::collection::vec([AWKWARD, AWKWARD], 1..5),
        delimiter in prop::sample::select(b",;\t".to_vec()),
        (crlf, mark) in any::<(bool, bool)>(),
    ) {
        let expected = Vec::from_iter(cells.iter().map(|[q, a]| json!({ "question": q, "answer": a })));
        let (start, end) = (if mark { "\u{feff}" } else { "" }, if crlf { "\r\n" } else { "\n" });
        let terminator = if crlf { csv::Terminator::CRLF } else { csv::Terminator::Any(b'\n') };
        let mut writer = csv::WriterBuilder::new().delimiter(delimiter).terminator(terminator).from_writer(Vec::from(start));
        [["question", "answer"].map(String::from)].iter().chain(&cells).for_each(|row| writer.write_record(row).unwrap());
        assert_eq!(rows("a.CSV", &writer.into_inner().unwrap()).unwrap(), expected);
        let lines = String::from_iter(expected.iter().map(|row| format!("{end}{row}{end}")));
        assert_eq!(rows("a.jsonl", format!("{start}{lines}").as_bytes()).unwrap(), expected);
        assert_eq!(rows("a.json", format!("{start}{:#}", json!(expected)).replace('\n', end).as_bytes()).unwrap(), expected);
    }

    #[test]
    fn a_damaged_table_is_read_or_refused_by_name(bytes in damaged(b"[{\"q\": \"1,2\"},\n{\"q\": [3]}]\n".into(), 99)) {
        for name in ["a.json", "a.csv"] {
            // `rows` holds an error to naming the file. What is read has no more in it than the file has.
            let read = rows(name, &bytes).unwrap_or_default();
            let cells = read.iter().filter_map(|row| row["q"].as_str());
            let text = String::from_utf8_lossy(&bytes).replace('"', "");
            for cell in cells.filter(|_| !bytes.contains(&b'\\')) {
                assert!(text.replace("\r\n", "\n").contains(&cell.replace('"', "")), "{cell:?} is not in {text:?}");
            }
        }
    }

    #[test]
    fn a_damaged_token_file_is_read_whole_or_refused_by_name(
        bytes in prop_oneof![
            damaged(fs::read(fixture("pretraining/train_i32.npy")).unwrap(), 80),
            damaged(fs::read(fixture("pretraining/train_llmc.bin")).unwrap(), 12),
        ],
    ) {
        if let Ok(shard) = with_file("a.bin", &bytes, |_, path| Shard::open(path, None, 1 << 16).inspect(|shard| _ = shard.read(0..shard.count).unwrap())) {
            assert!(shard.count * shard.width <= bytes.len());
        }
    }

    #[test]
    fn damaged_weights_are_read_or_refused_by_name(bytes in damaged(fs::read(fixture("voxtral/clip.safetensors")).unwrap(), 200)) {
        let read = with_file("a.safetensors", &bytes, |_, path| {
            weights::list(path)?.values().map(|stored| Ok(stored.read()?.elem_count())).sum::<Result<usize>>()
        });
        assert!(read.unwrap_or(0) <= bytes.len());
    }
}
