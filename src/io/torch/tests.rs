use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use candle_core::Tensor;

use super::{Entry, list, state};
use crate::io::weights::Stored;
use crate::testing::fixture;

fn tensors(path: &Path) -> BTreeMap<String, Stored> {
    state(path, None).unwrap().into_iter().map(|stored| (stored.name.clone(), stored)).collect()
}

#[test]
fn every_way_of_rebuilding_a_tensor_reads_the_same() {
    let original = fixture("voxtral/labels/0000.pt");
    let expected: BTreeMap<String, Tensor> =
        candle_core::pickle::read_all(original).unwrap().into_iter().collect();
    let rows = |tensor: Tensor| tensor.to_vec2::<f32>().unwrap();
    for name in [
        "attributes",
        "uint32",
        "uint16_uint64",
        "no_crc",
        "xla",
        "xla_numpy",
        "xla_numpy_protocol4",
        "xla_numpy_protocol5",
        "xla_oldest",
    ] {
        let found = tensors(&fixture(&format!("pickles/{name}.pt")));
        assert_eq!(
            Vec::from_iter(found.keys()),
            ["audio_embeds", "input_ids", "teacher_token_ids"],
            "{name}"
        );
        for key in ["input_ids", "teacher_token_ids"] {
            assert_eq!(found[key].shape, expected[key].dims(), "{name}");
            let ids = expected[key].flatten_all().unwrap().to_vec1::<i64>().unwrap();
            assert_eq!(found[key].read_integers().unwrap(), ids, "{name}");
        }
        let found = &found["audio_embeds"];
        let expected = &expected["audio_embeds"];
        assert_eq!(rows(found.read().unwrap()), rows(expected.clone()), "{name}");
        // A part starts inside the storage.
        let halves = found.transposed().split(2);
        assert_eq!(
            rows(halves[1].read().unwrap()),
            rows(expected.t().unwrap().chunk(2, 0).unwrap().remove(1))
        );
    }
}

#[test]
fn a_type_that_cannot_be_computed_in_is_named() {
    let error = tensors(&fixture("pickles/float8.pt"))["audio_embeds"].read().unwrap_err();
    assert!(error.to_string().ends_with("float8.pt: audio_embeds has the type F8_E4M3"), "{error}");
}

#[test]
fn a_pickle_that_has_a_checksum_is_still_held_to_it() {
    let mut bytes = std::fs::read(fixture("pickles/uint32.pt")).unwrap();
    let key = bytes.windows(9).position(|window| window == b"input_ids").unwrap();
    bytes[key] = b'I';
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), bytes).unwrap();
    assert!(state(file.path(), None).unwrap_err().to_string().contains("checksum"));
}

#[test]
fn a_parameter_that_wraps_itself_is_no_tensor() {
    // {"w": p}, where p = _rebuild_parameter(*arguments), and p is then appended to the list of arguments.
    let pickle = b"\x80\x02}U\x01wctorch._utils\n_rebuild_parameter\n]q\x00Rq\x01h\x00h\x01a0s.";
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut zip = zip::ZipWriter::new(file.as_file());
    zip.start_file("archive/data.pkl", zip::write::SimpleFileOptions::default()).unwrap();
    zip.write_all(pickle).unwrap();
    zip.finish().unwrap();
    assert!(matches!(list(file.path(), &["w"]).unwrap()["w"], Entry::Other));
}
