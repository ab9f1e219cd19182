//! Downloads, from a small hub on loopback.

use crate::hub_server::{COMMIT, Fault, Hub, sha256};

use crate::support::*;

/// Serves the tiny model as `owner/tiny`, and the samples as `owner/rows` and at `/samples.jsonl`.
fn serve(project: &mut Project) -> Hub {
    let hub = Hub::serve(project);
    hub.model("owner/tiny", &fixture("models/llama"));
    hub.dataset("owner/rows", &fixture("training"));
    hub.model("owner/gated", &fixture("models/llama"));
    hub.dataset("owner/gated", &fixture("training"));
    hub.gate("owner/gated");
    hub.plain_files(&fixture("training"));
    hub
}

/// Serves `owner/shards`, whose converted revision has the samples in three shards under `en/train`.
fn serve_shards(project: &mut Project) -> Hub {
    let samples = project.text("samples.jsonl");
    let lines = Vec::from_iter(samples.lines());
    for (name, rows) in [("2", &lines[..4]), ("9", &lines[4..8]), ("10", &lines[8..])] {
        project.write(&format!("shards/en/train/{name}.jsonl"), rows.join("\n"));
    }
    for other in ["en/train/README.md", "en/train/.hidden.jsonl", "en/test/0.jsonl", "fr/train/0.jsonl"] {
        project.write(&format!("shards/{other}"), "no row");
    }
    let hub = serve(project);
    hub.dataset_at("owner/shards", "refs/convert/parquet", &project.path("shards"));
    hub
}

const SHARDS: &str = "hf://datasets/owner/shards@refs/convert/parquet";

#[test]
fn folders_and_globs_on_the_hub_are_read_in_natural_order_online_and_offline() {
    let mut project = Project::new();
    let hub = serve_shards(&mut project);
    project.run("local", "");
    project.run("online", &format!("data.path={SHARDS}/en/train"));
    assert_eq!(project.log("online"), project.log("local"));
    assert_eq!(hub.state().downloads, ["en/train/2.jsonl", "en/train/9.jsonl", "en/train/10.jsonl"]);
    assert_eq!(hub.state().listings, ["en/train"]);
    let spellings = [
        format!("{SHARDS}/en/train/"),
        format!("{SHARDS}/en/train/*.jsonl"),
        format!("{SHARDS}/e?/tr*/*.jsonl"),
        format!("{SHARDS}/en/**/*[1-9]*.jsonl"),
        "hf://datasets/owner/shards@refs%2Fconvert%2Fparquet/en/train".into(),
    ];
    for offline in ["0", "1"] {
        project.variables.push(("HF_HUB_OFFLINE", offline.into()));
        for path in &spellings {
            project.attempt("online", &format!("data.path={path}")).expect(0, &["already finished"]);
        }
    }
    // As if another program had filled the Hugging Face cache.
    std::fs::remove_dir_all(project.path("cache/listings-v1")).unwrap();
    project.attempt("online", &format!("data.path={SHARDS}/en/train")).expect(2, &["may hold only a part"]);
    project.attempt("other", &format!("data.path={SHARDS}/fr")).expect(2, &["the hub is offline"]);
}

#[test]
fn a_folder_that_was_downloaded_in_part_is_the_same_data_offline() {
    let mut project = Project::new();
    let hub = serve_shards(&mut project);
    let settings = format!("data.path={SHARDS}/en/train data.limit=4");
    project.run("run", &settings);
    assert_eq!(hub.state().downloads, ["en/train/2.jsonl"]);
    project.variables.push(("HF_HUB_OFFLINE", "1".into()));
    project.attempt("run", &settings).expect(0, &["already finished"]);
    project
        .attempt("more", &format!("{settings} data.limit=5"))
        .expect(2, &["en/train/9.jsonl of owner/shards is not in the Hugging Face cache"]);
}

#[test]
fn a_dataset_is_listed_once_and_only_where_it_is_needed() {
    let mut project = Project::new();
    let hub = serve_shards(&mut project);
    let paths = ["2", "9", "10"].map(|name| format!("{SHARDS}/en/train/{name}.jsonl"));
    project.write("list.toml", format!("extends = \"recipe.toml\"\n[data]\npath = {paths:?}"));
    project.command("plan list.toml").expect(0, &[]);
    assert_eq!(hub.state().listings, ["en/train"]);
    assert_eq!(hub.state().heard.matches("/revision/").count(), 1);
    project
        .attempt("run", &format!("data.path={SHARDS}/en/train/11.jsonl"))
        .expect(2, &["11.jsonl matches no data file on the hub", "did you mean `en/train/10.jsonl`?"]);
    project.attempt("run", &format!("data.path={SHARDS}/de")).expect(2, &["matches no data file"]);
    project
        .attempt("run", "data.path=hf://datasets/owner/shards@refs/pr/3/en")
        .expect(2, &["does not have the dataset owner/shards at the revision refs/pr/3"]);
}

#[test]
fn a_dataset_without_a_sha256_is_checked_against_the_hubs_listing() {
    let mut project = Project::new();
    let hub = serve(&mut project);
    let settings = "data.path=hf://datasets/owner/rows/samples.jsonl";
    hub.state().fault = Some(("resolve.*samples", Fault::Corrupt, usize::MAX));
    project
        .attempt("run", settings)
        .expect(1, &["samples.jsonl of owner/rows was damaged in two downloads in a row"]);
    hub.state().fault = None;
    project.run("run", settings);
    project.run("local", "");
    assert_eq!(project.log("run"), project.log("local"));
}

#[test]
fn planning_downloads_no_parquet_file_of_clips_even_to_check_its_sha256() {
    let mut project = Project::new();
    let hub = Hub::serve(&mut project);
    hub.dataset("owner/speech", &fixture("audio/parquet"));
    copy(&repository("recipes/data/voxtral_smoke/model"), &project.path("voxtral"));
    let plan = "plan recipe.toml --set target.source=voxtral --set data.kind=audio --set data.seq_len=512 \
        --set data.path=hf://datasets/owner/speech/struct.parquet --set data.sha256=";
    let hash = sha256(&std::fs::read(fixture("audio/parquet/struct.parquet")).unwrap());
    project.command(&format!("{plan}{hash}")).expect(0, &[]);
    assert!(hub.state().downloads.is_empty());
    project.command(&format!("{plan}{}", "a".repeat(64))).expect(2, &["has the SHA-256", &hash]);
}

#[test]
fn a_hub_model_is_checked_cached_and_then_works_offline() {
    let mut project = Project::new();
    let hub = serve(&mut project);
    project.command("plan recipe.toml --set target.source=owner/tiny").expect(0, &[]);
    assert!(!hub.state().downloads.iter().any(|name| name == "model.safetensors"));
    hub.state().fault = Some(("GET .*resolve.*model.safetensors", Fault::ErrorPage, 1));
    let settings = "target.source=owner/tiny data.path=hf://datasets/owner/rows/samples.jsonl";
    project.attempt("online", settings).expect(0, &["model.safetensors of owner/tiny is damaged"]);
    assert_eq!(project.json("online/lock.json")["models"]["target"]["revision"], COMMIT);
    project.variables.push(("HF_HUB_OFFLINE", "1".into()));
    let downloads = hub.state().downloads.len();
    project.attempt("online", settings).expect(0, &["already finished"]);
    project.run("offline", settings);
    project.command("export offline --out exported").expect(0, &[]);
    assert_eq!(hub.state().downloads.len(), downloads);
    project.run("local", "");
    project.assert_same_run("local", "offline");
}

#[test]
fn missing_and_gated_repositories_say_what_to_do() {
    let mut project = Project::new();
    serve(&mut project);
    project
        .attempt("run", "target.source=owner/missing")
        .expect(2, &["the hub does not have it", "check the name"]);
    project
        .attempt("run", "target.source=owner/gated")
        .expect(2, &["huggingface.co/owner/gated", "HF_TOKEN"]);
    project
        .attempt("run", "data.path=hf://datasets/owner/gated/samples.jsonl")
        .expect(2, &["huggingface.co/datasets/owner/gated", "HF_TOKEN"]);
}

#[test]
fn a_url_is_downloaded_once_and_checked() {
    let mut project = Project::new();
    let hub = serve(&mut project);
    let address = &hub.address;
    let (path, hash) = (
        format!("data.path={address}/samples.jsonl"),
        format!("data.sha256={}", sha256(&project.bytes("samples.jsonl"))),
    );
    project.attempt("run", &format!("{path} data.sha256={}", "a".repeat(64))).expect(2, &["has the SHA-256"]);
    project
        .attempt("run", &format!("data.path={address}/missing.jsonl {hash}"))
        .expect(2, &["cannot download", "404"]);
    project.run("run", &format!("{path} {hash}"));
    project.run("shorter", &format!("{path} {hash} data.seq_len=20"));
    assert_eq!(hub.state().downloads.len(), 2);
    project.attempt("run", &hash).expect(0, &["already finished"]);
}

const WEIGHTS: &str = "GET .*resolve.*model.safetensors";

/// Each case has the requests that fail, how and how often, and then the exit code and a phrase.
fn assert_faults_spoil_nothing(cases: &[(&'static str, Fault, usize, i32, &str)]) {
    let local = Project::new();
    local.run("run", "");
    for (requests, fault, times, code, said) in cases.iter().cloned() {
        let mut project = Project::new();
        let hub = serve(&mut project);
        project
            .variables
            .push(("HF_HUB_DOWNLOAD_TIMEOUT", if matches!(fault, Fault::Stall) { "2" } else { "60" }.into()));
        hub.state().fault = Some((requests, fault, times));
        project.attempt("run", "target.source=owner/tiny").expect(code, &[said]);
        hub.state().fault = None;
        project.variables.pop();
        project.run("run", "target.source=owner/tiny");
        assert_eq!(project.log("run"), local.log("run"));
    }
}

#[test]
fn a_hub_that_fails_gives_a_retry_or_a_message() {
    assert_faults_spoil_nothing(&[
        ("/api/", Fault::Status(429), 1, 0, ""),
        (WEIGHTS, Fault::Status(503), 1, 0, ""),
        ("/api/", Fault::Status(401), 99, 2, "HF_TOKEN"),
    ]);
}

#[test]
#[ignore = "slow"]
fn slow_a_hub_that_stalls_or_keeps_failing_gives_a_message() {
    assert_faults_spoil_nothing(&[
        ("/api/", Fault::Status(429), 99, 1, "again later"),
        ("/api/", Fault::Status(500), 99, 1, "again later"),
        ("/api/", Fault::Stall, 99, 2, "timed out"),
        ("HEAD .*model.safetensors", Fault::Stall, 99, 1, "timed out"),
        (WEIGHTS, Fault::Stall, 99, 2, "timed out"),
        (WEIGHTS, Fault::Status(429), 99, 1, "rate-limiting"),
        (WEIGHTS, Fault::Cut, 99, 2, "check the network"),
    ]);
}

#[test]
fn a_cut_or_damaged_download_is_never_used() {
    let mut project = Project::new();
    let hub = serve(&mut project);
    let address = &hub.address;
    let hash = sha256(&project.bytes("samples.jsonl"));
    let settings = format!("data.path={address}/samples.jsonl data.sha256={hash}");
    hub.state().fault = Some(("samples", Fault::Cut, 1));
    project.attempt("run", &settings).expect(2, &["cannot download"]);
    project.run("run", &settings);
    project.halve(&format!("cache/downloads-v1/{hash}"));
    project.run("longer", &format!("{settings} data.seq_len=65"));
    assert_eq!(project.log("longer"), project.log("run"));
}

#[test]
fn the_token_reaches_the_hub_and_nothing_else() {
    const TOKEN: &str = "hf_madeUpForThisTest";
    let mut project = Project::new();
    let other = serve(&mut project);
    let elsewhere = &other.address;
    let hub = serve(&mut project);
    project.variables.push(("HF_TOKEN", TOKEN.into()));
    hub.state().fault = Some(("GET .*model.safetensors", Fault::Redirect(elsewhere.clone()), 99));
    let data = format!(
        "data.path={elsewhere}/samples.jsonl data.sha256={}",
        sha256(&project.bytes("samples.jsonl"))
    );
    let done = project.run("run", &format!("target.source=owner/tiny {data} sweep.grid.seed=[1]"));
    let refused = project.attempt("gated", "target.source=owner/gated").expect(2, &[]);
    assert!(hub.state().heard.contains(TOKEN));
    assert_eq!(other.state().downloads, ["samples.jsonl", "model.safetensors"]);
    let files = glob::glob(project.path("**/*").to_str().unwrap())
        .unwrap()
        .filter_map(|path| std::fs::read(path.unwrap()).ok());
    let mut texts = files.map(|bytes| String::from_utf8_lossy(&bytes).into()).chain([
        done.stdout,
        done.stderr,
        refused.stderr,
        other.state().heard.clone(),
    ]);
    assert!(texts.all(|text: String| !text.contains(TOKEN)));
}
