use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use serde_json::json;

use super::{Audio, Clips, read_clip};
use crate::data::{DataFile, DataKind, DataPath, Selection, Sha256s};
use crate::error::{Kind, Result};
use crate::io::{Store, hash};
use crate::monitor::{Event, Monitor};
use crate::testing::fixture;

const SELECTIONS: [Selection; 5] =
    [Selection::All, Selection::First(8), Selection::Sample(1), Selection::Sample(5), Selection::Sample(99)];

/// A store, and the warnings that it has given.
struct Scene {
    store: Store,
    folder: tempfile::TempDir,
    warnings: Arc<Mutex<Vec<String>>>,
    config: Audio,
}

impl Scene {
    fn new() -> Self {
        let (mut store, folder) = Store::temporary();
        let warnings = Arc::new(Mutex::new(Vec::new()));
        let heard = warnings.clone();
        let listen = move |event| {
            if let Event::Warning(text) = event {
                heard.lock().unwrap().push(text);
            }
        };
        store.monitor = Monitor::new(listen, Arc::default());
        Self { store, folder, warnings, config: Audio::default() }
    }

    /// `paths` start at the audio fixtures.
    fn files(&self, paths: &[&str], selection: Selection) -> Result<Vec<DataFile>> {
        let paths = paths.iter().map(|path| fixture("audio").join(path).to_string_lossy().into()).collect();
        DataKind::Audio(self.config.clone()).files(&self.store, Some(&DataPath::Many(paths)), None, selection)
    }

    fn clips(&self, paths: &[&str], selection: Selection) -> Result<Clips> {
        let files = self.files(paths, selection)?;
        let clips = Clips::open(&self.store, &files, &self.config, selection)?;
        assert_eq!(Clips::count_before_download(&files, selection), Some(clips.len()));
        Ok(clips)
    }

    fn warned(&self, phrase: &str) -> bool {
        self.warnings.lock().unwrap().iter().any(|text| text.contains(phrase))
    }
}

/// The loose clips that a selection must take, found without the code under test.
fn expected_paths(selection: Selection) -> Vec<PathBuf> {
    let path = |index: &usize| fixture(&format!("audio/loose/{index}.flac"));
    let mut indices = Vec::from_iter(0..12);
    if let Selection::Sample(_) = selection {
        indices.sort_by_key(|index| hash::of_file(&path(index)).unwrap());
    }
    indices.truncate(selection.count().unwrap_or(usize::MAX));
    indices.sort();
    indices.iter().map(path).collect()
}

#[test]
fn every_way_of_storing_clips_gives_the_same_selection_and_samples() {
    let mut scene = Scene::new();
    for (paths, column) in [
        (&["loose"][..], None),
        (&["parquet/struct.parquet"], None),
        (&["parquet/struct.parquet"], Some("audio.bytes")),
        (&["parquet/binary.parquet"], Some("speech")),
        (&["parquet/shards"], None),
        (&["parquet/shards/*.parquet"], None),
        (&["loose/[0-6].flac", "parquet/shards/train-10.parquet"], None),
        (&["parquet/shards/train-9.parquet", "loose/[7-9].flac", "loose/1?.flac"], None),
        (&["parquet/paths.parquet"], None),
        (&["parquet/paths_as_bytes.parquet"], None),
        (&["parquet/paths_in_struct.parquet"], None),
    ] {
        scene.config.audio_column = column.map(String::from);
        for selection in SELECTIONS {
            let clips = scene.clips(paths, selection).unwrap();
            let expected = expected_paths(selection);
            assert_eq!(clips.len(), expected.len(), "{paths:?} {selection:?}");
            let lengths = clips.lengths();
            let batches = [0..clips.len().min(8), clips.len().min(8)..clips.len()];
            for (index, samples) in batches.into_iter().flat_map(|batch| clips.read(batch)).enumerate() {
                let samples = samples.unwrap();
                assert_eq!(samples, read_clip(&expected[index]).unwrap());
                assert_eq!(lengths[index].clone().unwrap(), samples.len());
            }
        }
    }
    assert!(scene.warnings.lock().unwrap().is_empty());
}

#[test]
fn a_length_is_that_of_the_samples_in_every_format() {
    let clips = Scene::new().clips(&["same_signal"; 12], Selection::All).unwrap();
    assert_eq!(Vec::from_iter(clips.lengths().into_iter().map(Result::unwrap)), [8000; 72]);
}

#[test]
fn a_bad_row_is_only_that_clips_error() {
    let scene = Scene::new();
    let clips = scene.clips(&["parquet/bad_rows.parquet"], Selection::All).unwrap();
    let lengths = clips.lengths();
    for (index, samples) in clips.read(0..4).into_iter().enumerate() {
        let name = format!("{}, row {}", fixture("audio/parquet/bad_rows.parquet").display(), index + 1);
        assert_eq!(clips.name(index), name);
        assert_eq!(samples.is_ok(), index == 2);
        if let Err(error) = samples {
            assert_eq!(error.0.kind, Kind::Input);
            assert!(error.to_string().contains(&name), "{error}");
            assert_eq!(error.to_string().ends_with("is null"), index != 1);
            assert_eq!(lengths[index].clone().unwrap_err().to_string(), error.to_string());
        }
    }
    let sample = scene.clips(&["parquet/bad_rows.parquet"], Selection::Sample(2)).unwrap();
    assert_eq!([sample.name(0), sample.name(1)], [clips.name(1), clips.name(2)]);
    assert!(scene.warned("2 of the clips are null or missing"));
}

#[test]
fn a_file_without_clips_is_refused_by_name() {
    let mut scene = Scene::new();
    let cut = scene.folder.path().join("cut.parquet");
    std::fs::write(&cut, &std::fs::read(fixture("audio/parquet/struct.parquet")).unwrap()[..999]).unwrap();
    for (path, column, said) in [
        ("parquet/binary.parquet", None, "binary.parquet, row 1: cannot tell which column"),
        ("parquet/struct.parquet", Some("adio"), "struct.parquet, row 1: the row has no `adio`"),
        ("parquet/empty.parquet", None, "empty.parquet holds no rows"),
        (cut.to_str().unwrap(), None, "cut.parquet"),
    ] {
        scene.config.audio_column = column.map(String::from);
        let error = scene.clips(&[path], Selection::All).err().unwrap();
        assert!(error.0.kind == Kind::Input && error.to_string().contains(said), "{error}");
    }
}

#[test]
fn a_parquet_file_at_a_url_is_not_downloaded_until_it_is_opened() {
    let Scene { store, config, folder: _folder, .. } = Scene::new();
    // Nothing is ever asked of it: the file is put into the cache before it is opened.
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = DataPath::One(format!("http://{}/0000.parquet", server.local_addr().unwrap()));
    for (name, opened) in [("struct", Ok(12)), ("paths", Err("has no column `path` with the bytes"))] {
        let path = fixture(&format!("audio/parquet/{name}.parquet"));
        let sha256 = hash::of_file(&path).unwrap();
        let pin = Sha256s::One(sha256.clone());
        let files =
            DataKind::Audio(config.clone()).files(&store, Some(&url), Some(&pin), Selection::All).unwrap();
        assert_eq!(Clips::count_before_download(&files, Selection::All), None);
        assert_eq!(Clips::count_before_download(&files, Selection::Sample(440)), Some(440));
        store.keep(&std::fs::read(path).unwrap(), &sha256).unwrap();
        assert_eq!(Clips::count_before_download(&files, Selection::Sample(440)), Some(12));
        match (Clips::open(&store, &files, &config, Selection::All), opened) {
            (Ok(clips), Ok(count)) => assert_eq!(clips.len(), count),
            (Err(error), Err(said)) => assert!(error.to_string().contains(said), "{error}"),
            _ => panic!("{name} must give {opened:?}"),
        }
    }
}

#[test]
fn the_column_and_the_selection_identify_only_clips_in_parquet() {
    let scene = Scene::new();
    let other = Audio { audio_column: Some("other".into()), ..Audio::default() };
    let loose = scene.files(&["parquet/paths.parquet"], Selection::First(2)).unwrap();
    let listed = |path: &PathBuf| json!([hash::of_file(path).unwrap(), ["flac", false]]);
    let expected = json!(Vec::from_iter(expected_paths(Selection::First(2)).iter().map(listed)));
    assert_eq!(Clips::identity(&loose, &other, Selection::First(2)), expected);
    let shard = scene.files(&["parquet/struct.parquet"], Selection::First(2)).unwrap();
    assert_eq!(shard.len(), 1);
    let identity = Clips::identity(&shard, &scene.config, Selection::First(2));
    assert_ne!(Clips::identity(&shard, &other, Selection::First(2)), identity);
    assert_ne!(Clips::identity(&shard, &scene.config, Selection::Sample(2)), identity);
}

#[test]
fn a_folder_of_loose_clips_leaves_out_its_parquet_files_and_says_so() {
    let scene = Scene::new();
    let folder = scene.folder.path();
    std::fs::copy(fixture("audio/loose/0.flac"), folder.join("0.flac")).unwrap();
    for (name, warned) in [("metadata.parquet", false), ("train.parquet", true)] {
        std::fs::copy(fixture("audio/parquet/struct.parquet"), folder.join(name)).unwrap();
        assert_eq!(scene.clips(&[folder.to_str().unwrap()], Selection::All).unwrap().len(), 1);
        assert_eq!(scene.warned("are left out"), warned);
    }
}

#[test]
fn a_sample_of_a_manifest_passes_over_missing_clips_and_says_so() {
    let scene = Scene::new();
    let clip = fixture("audio/loose/3.flac");
    let manifest = scene.folder.path().join("clips.csv");
    std::fs::write(&manifest, format!("path\nmissing.flac\n{}\n", clip.display())).unwrap();
    let sample = scene.clips(&[manifest.to_str().unwrap()], Selection::Sample(1)).unwrap();
    assert_eq!(sample.name(0), clip.to_string_lossy());
    assert!(scene.warned("1 of the listed clips are missing"));
}

#[test]
fn label_files_are_sampled_by_their_hashes() {
    let store = Scene::new().store;
    let folder = DataPath::One(fixture("voxtral/labels").to_string_lossy().into());
    let hashes = |selection| {
        let files = DataKind::PseudoLabels.files(&store, Some(&folder), None, selection).unwrap();
        Vec::from_iter(files.into_iter().map(|file| file.hash))
    };
    let mut all = hashes(Selection::All);
    assert_eq!(hashes(Selection::First(3)), all[..3]);
    let mut sorted = all.clone();
    sorted.sort();
    all.retain(|hash| *hash < sorted[3]);
    assert_eq!(hashes(Selection::Sample(3)), all);
}

#[test]
fn a_signal_stops_opening_and_reading_on_any_thread() {
    let scene = Scene::new();
    let files = scene.files(&["parquet/struct.parquet", "loose"], Selection::All).unwrap();
    let open = || Clips::open(&scene.store, &files, &scene.config, Selection::All);
    let clips = Arc::new(open().unwrap());
    scene.store.monitor.stop(2);
    assert!(open().err().unwrap().is_stop());
    let lengths = std::thread::spawn(move || clips.lengths()).join().unwrap();
    assert_eq!(
        lengths.iter().filter(|length| length.as_ref().is_err_and(|error| error.is_stop())).count(),
        24
    );
}
