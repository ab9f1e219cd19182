//! A small Hugging Face hub on loopback, which serves folders as repositories.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::support::Project;

/// The commit at `main`, in every repository.
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

pub struct Hub {
    /// `http://127.0.0.1:PORT`
    pub address: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    /// The files that were downloaded, by their paths in their repositories.
    pub downloads: Vec<String>,
    /// The folders that were listed, where the root is empty.
    pub listings: Vec<String>,
    /// What goes wrong with the requests whose first line matches this pattern, and how many more times.
    pub fault: Option<(&'static str, Fault, usize)>,
    /// Whether files come with a Xet hash, though no Xet token is given out.
    pub offers_xet: bool,
    /// The heads of all requests.
    pub heard: String,
    repositories: Vec<Repository>,
    gated: HashSet<String>,
    plain_files: Option<PathBuf>,
    /// Connections that are kept open and never answered.
    stalled: Vec<TcpStream>,
}

#[derive(Clone)]
pub enum Fault {
    Status(u16),
    /// A refusal with a body.
    ErrorPage,
    Stall,
    Cut,
    /// One bit of the file differs, and its size and etag agree with that.
    Corrupt,
    Redirect(String),
}

#[derive(Clone)]
struct Repository {
    is_dataset: bool,
    id: String,
    revision: String,
    commit: String,
    folder: PathBuf,
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

impl Hub {
    /// Starts a hub without repositories, and points the project at it.
    pub fn serve(project: &mut Project) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        project.variables.retain(|(name, _)| !name.starts_with("HF_"));
        project.variables.push(("HF_ENDPOINT", address.clone()));
        let state = Arc::new(Mutex::new(State::default()));
        let shared = state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
                if !head.is_empty() {
                    shared.lock().unwrap().respond(&head, stream);
                }
            }
        });
        Self { address, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn model(&self, id: &str, folder: &Path) {
        self.model_at(id, "main", folder);
    }

    pub fn dataset(&self, id: &str, folder: &Path) {
        self.dataset_at(id, "main", folder);
    }

    /// `revision` is a branch, or a commit that a recipe pins.
    pub fn model_at(&self, id: &str, revision: &str, folder: &Path) {
        self.add(false, id, revision, folder);
    }

    /// `revision` is a branch, or a commit that a recipe pins.
    pub fn dataset_at(&self, id: &str, revision: &str, folder: &Path) {
        self.add(true, id, revision, folder);
    }

    /// Lists the repository, and refuses to send its files.
    pub fn gate(&self, id: &str) {
        self.state().gated.insert(id.into());
    }

    /// Serves the folder's files at `/NAME`, as any web server would.
    pub fn plain_files(&self, folder: &Path) {
        self.state().plain_files = Some(folder.into());
    }

    fn add(&self, is_dataset: bool, id: &str, revision: &str, folder: &Path) {
        let commit = match revision {
            "main" => COMMIT.into(),
            commit if commit.len() == COMMIT.len() => commit.into(),
            branch => hex::encode(Sha1::digest(branch)),
        };
        let repository = Repository {
            is_dataset,
            id: id.into(),
            revision: revision.into(),
            commit,
            folder: folder.into(),
        };
        self.state().repositories.push(repository);
    }
}

impl State {
    fn respond(&mut self, head: &[String], mut stream: TcpStream) {
        self.heard += &head.join("\n");
        let [method, target, ..] = Vec::from_iter(head[0].split(' '))[..] else { return };
        let (mut status, commit, mut body) = match self.answer(method, target) {
            Ok((commit, body)) => (200, commit, body),
            Err(status) => (status, COMMIT.into(), Vec::new()),
        };
        let fault = self.next_fault(&head[0]);
        let mut location = String::new();
        match &fault {
            Some(Fault::Status(code)) => (status, body) = (*code, Vec::new()),
            Some(Fault::ErrorPage) => (status, body) = (403, b"<html>denied</html>".into()),
            Some(Fault::Corrupt) => body[0] ^= 1,
            Some(Fault::Redirect(host)) => {
                (status, body) = (302, Vec::new());
                location = format!("location: {host}{target}\r\n");
            }
            Some(Fault::Stall) => return self.stalled.push(stream),
            Some(Fault::Cut) | None => {}
        }
        if self.offers_xet {
            location += &format!("x-xet-hash: {}\r\n", sha256(&body));
        }
        let length = body.len();
        let etag = sha256(&body);
        let _ = write!(
            stream,
            "HTTP/1.1 {status} X\r\ncontent-length: {length}\r\netag: \"{etag}\"\r\nx-repo-commit: {commit}\r\n\
             {location}connection: close\r\n\r\n"
        );
        if method != "HEAD" {
            let sent = if matches!(fault, Some(Fault::Cut)) { length / 2 } else { length };
            let _ = stream.write_all(&body[..sent]);
        }
    }

    fn next_fault(&mut self, request: &str) -> Option<Fault> {
        let (pattern, fault, left) = self.fault.as_mut()?;
        if *left == 0 || !regex::Regex::new(pattern).unwrap().is_match(request) {
            return None;
        }
        *left -= 1;
        Some(fault.clone())
    }

    /// The commit and the body, or else the status.
    fn answer(&mut self, method: &str, target: &str) -> Result<(String, Vec<u8>), u16> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let route = r"^(?:/api)?/(models/|datasets/)?([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)$";
        let Some(parts) = regex::Regex::new(route).unwrap().captures(path) else {
            let folder = self.plain_files.clone().ok_or(404u16)?;
            return Ok((COMMIT.into(), self.download(method, &folder, &path[1..])?));
        };
        let is_dataset = parts.get(1).is_some_and(|kind| kind.as_str() == "datasets/");
        let revision = parts[4].replace("%2F", "/");
        let is_named = |repo: &&Repository| {
            repo.is_dataset == is_dataset
                && repo.id == parts[2]
                && [&repo.revision, &repo.commit].contains(&&revision)
        };
        let repo = self.repositories.iter().find(is_named).ok_or(404u16)?.clone();
        let inside = &parts[5];
        let body = match &parts[3] {
            "revision" => json!({ "id": repo.id, "sha": repo.commit }).to_string().into_bytes(),
            "tree" if repo.folder.join(inside).is_dir() => {
                self.listings.push(inside.into());
                let entries = tree(&repo.folder, Path::new(inside), query.contains("recursive=true"));
                Value::from(entries).to_string().into_bytes()
            }
            "tree" => return Err(404),
            _ if self.gated.contains(&repo.id) => return Err(403),
            _ => self.download(method, &repo.folder, inside)?,
        };
        Ok((repo.commit, body))
    }

    fn download(&mut self, method: &str, folder: &Path, name: &str) -> Result<Vec<u8>, u16> {
        let body = std::fs::read(folder.join(name)).or(Err(404u16))?;
        if method == "GET" {
            self.downloads.push(name.into());
        }
        Ok(body)
    }
}

/// Every file is listed as if it were kept in Git LFS.
fn tree(root: &Path, folder: &Path, recursive: bool) -> Vec<Value> {
    let mut entries = Vec::new();
    for entry in std::fs::read_dir(root.join(folder)).unwrap().map(Result::unwrap) {
        let path = folder.join(entry.file_name());
        if entry.path().is_dir() {
            entries.push(json!({ "type": "directory", "oid": COMMIT, "path": path }));
            if recursive {
                entries.extend(tree(root, &path, true));
            }
            continue;
        }
        let bytes = std::fs::read(entry.path()).unwrap();
        let hash = sha256(&bytes);
        let size = bytes.len();
        let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{hash}\nsize {size}\n");
        let oid = hex::encode(Sha1::digest(format!("blob {}\0{pointer}", pointer.len())));
        let lfs = json!({ "oid": hash, "size": size, "pointerSize": pointer.len() });
        entries.push(json!({ "type": "file", "oid": oid, "size": size, "path": path, "lfs": lfs }));
    }
    entries
}
