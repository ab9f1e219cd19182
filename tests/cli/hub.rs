//! Downloads, from a small hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves the tiny model as `owner/tiny`, and the samples as `owner/rows` and at `/samples.jsonl`.
#[derive(Default)]
struct Hub {
    downloads: Vec<String>,
    /// How many times the weights are yet to arrive as an error page.
    bad_weights: usize,
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

impl Hub {
    fn serve(project: &mut Project) -> (Arc<Mutex<Self>>, String) {
        let (listener, hub) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Self::default())));
        let (address, shared) = (format!("http://{}", listener.local_addr().unwrap()), hub.clone());
        project.variables = vec![("HF_ENDPOINT", address.clone())];
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let head: Vec<String> = BufReader::new(&stream)
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|line| !line.is_empty())
                    .collect();
                let words: Vec<&str> = head[0].split([' ', '?']).collect();
                let (status, etag, body) = shared.lock().unwrap().answer(words[0], words[1]);
                let headers = format!(
                    "content-length: {}\r\netag: \"{etag}\"\r\nx-repo-commit: {COMMIT}\r\nconnection: close",
                    body.len()
                );
                let _ = write!(stream, "HTTP/1.1 {status} X\r\n{headers}\r\n\r\n");
                let _ = stream.write_all(if words[0] == "HEAD" { &[] } else { &body });
            }
        });
        (hub, address)
    }

    fn answer(&mut self, method: &str, path: &str) -> (u16, String, Vec<u8>) {
        let folder = fixture(if path.contains("owner/rows") || path.ends_with(".jsonl") {
            "training"
        } else {
            "models/llama"
        });
        let name = path.rsplit('/').next().unwrap();
        let body = if path.contains("missing") || path.contains("gated/resolve") {
            return (if path.contains("gated") { 403 } else { 404 }, String::new(), Vec::new());
        } else if path.contains("/tree/") {
            let entries = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).map(|path| {
                let bytes = std::fs::read(&path).unwrap();
                let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize {}\n", sha256(&bytes), bytes.len());
                let oid = hex::encode(sha1::Sha1::digest(format!("blob {}\0{pointer}", pointer.len())));
                json!({"type": "file", "oid": oid, "size": bytes.len(), "path": path.file_name().unwrap().to_str()})
            });
            entries.collect::<Value>().to_string().into_bytes()
        } else if path.starts_with("/api/") {
            json!({"id": "owner/tiny", "sha": COMMIT}).to_string().into_bytes()
        } else {
            self.downloads.extend((method == "GET").then(|| name.into()));
            if method == "GET" && name == "model.safetensors" && self.bad_weights > 0 {
                self.bad_weights -= 1;
                return (403, String::new(), b"<html>denied</html>".into());
            }
            std::fs::read(folder.join(name)).unwrap()
        };
        (200, sha256(&body), body)
    }
}

#[test]
fn a_hub_model_is_checked_cached_and_then_works_offline() {
    let mut project = Project::new();
    let (hub, _) = Hub::serve(&mut project);
    project.command("plan recipe.toml --set target.source=owner/tiny").expect(0, &[]);
    assert!(!hub.lock().unwrap().downloads.iter().any(|name| name == "model.safetensors"));
    hub.lock().unwrap().bad_weights = 1;
    let settings = "target.source=owner/tiny data.path=hf://datasets/owner/rows/samples.jsonl";
    project.attempt("online", settings).expect(0, &["model.safetensors of owner/tiny is damaged"]);
    assert_eq!(project.json("online/lock.json")["models"]["target"]["revision"], COMMIT);
    project.variables.push(("HF_HUB_OFFLINE", "1".into()));
    let downloads = hub.lock().unwrap().downloads.len();
    project.attempt("online", settings).expect(0, &["already finished"]);
    project.run("offline", settings);
    project.command("export offline --out exported").expect(0, &[]);
    assert_eq!(hub.lock().unwrap().downloads.len(), downloads);
    project.run("local", "");
    project.assert_same_run("local", "offline");
}

#[test]
fn missing_and_gated_models_say_what_to_do() {
    let mut project = Project::new();
    Hub::serve(&mut project);
    project
        .attempt("run", "target.source=owner/missing")
        .expect(2, &["the hub does not have it", "check the name"]);
    project.attempt("run", "target.source=owner/gated").expect(2, &["gated", "HF_TOKEN"]);
}

#[test]
fn a_url_is_downloaded_once_and_checked() {
    let mut project = Project::new();
    let (hub, address) = Hub::serve(&mut project);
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
    assert_eq!(hub.lock().unwrap().downloads.len(), 2);
    project.attempt("run", &hash).expect(0, &["already finished"]);
}
