//! The requests to the hub about one repository, and its folder in the Hugging Face cache.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClient, HFClientSync, HFError};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::io::atomic::FolderLock;
use crate::io::download::{cause, download_timeout, env_flag};
use crate::io::{Store, atomic};
use crate::monitor::{Task, Unit};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RepoKind {
    Model,
    Dataset,
}

/// A file in the listing of a repository.
#[derive(Clone, Serialize, Deserialize)]
pub struct ListedFile {
    pub path: String,
    /// The git hash of the file or, for a large one, of its Git LFS pointer.
    pub oid: String,
    pub size: u64,
    /// The size of that pointer, if the hub gives it.
    pub pointer_size: Option<u64>,
}

/// A repository at one commit.
pub struct Remote {
    pub kind: RepoKind,
    pub id: String,
    pub revision: String,
    pub commit: String,
    /// `None` when only the cache is used.
    client: Option<HFClientSync>,
}

/// hf-hub gives each kind of repository a type of its own.
macro_rules! with_api {
    ($repo:expr, $client:expr, |$api:ident| $body:expr) => {{
        let (owner, name) = hf_hub::split_id(&$repo.id);
        match $repo.kind {
            RepoKind::Model => {
                let $api = $client.model(owner, name);
                $body
            }
            RepoKind::Dataset => {
                let $api = $client.dataset(owner, name);
                $body
            }
        }
    }};
}

impl Remote {
    /// The commit that the cache last saw at `revision`.
    pub fn cached(kind: RepoKind, id: &str, revision: &str) -> Self {
        let mut remote =
            Self { kind, id: id.into(), revision: revision.into(), commit: revision.into(), client: None };
        if let Ok(commit) = fs::read_to_string(remote.reference()) {
            remote.commit = commit.trim().into();
        }
        remote
    }

    /// Asks the hub which commit the revision names now.
    pub fn connect(&self) -> Result<Self> {
        let ask = || {
            let http = reqwest::Client::builder()
                .connect_timeout(Duration::from_secs(10))
                .read_timeout(download_timeout());
            let http = http.user_agent(concat!("runner/", env!("CARGO_PKG_VERSION"))).build()?;
            let client = HFClient::builder().client(http).retry_max_attempts(2).build_sync()?;
            let commit = with_api!(self, client, |api| api.info().revision(&self.revision).send()?.sha);
            Ok(Self {
                kind: self.kind,
                id: self.id.clone(),
                revision: self.revision.clone(),
                commit: commit.unwrap_or_else(|| self.revision.clone()),
                client: Some(client),
            })
        };
        ask().map_err(|error| self.explain(error))
    }

    pub fn is_connected(&self) -> bool {
        self.client.is_some()
    }

    fn folder(&self) -> PathBuf {
        let kind = if self.kind == RepoKind::Model { "models" } else { "datasets" };
        hf_hub::resolve_cache_dir().join(format!("{kind}--{}", self.id.replace('/', "--")))
    }

    pub fn snapshot(&self) -> PathBuf {
        self.folder().join("snapshots").join(&self.commit)
    }

    fn reference(&self) -> PathBuf {
        self.folder().join("refs").join(&self.revision)
    }

    /// Records the revision's commit for offline use. Write errors are ignored, since the cache may be read-only.
    pub fn remember_commit(&self) {
        let known = fs::read_to_string(self.reference()).is_ok_and(|commit| commit == self.commit);
        if self.revision != self.commit && !known {
            let _ = atomic::write(&self.reference(), &self.commit);
        }
    }

    /// The files in `folder`, which is empty for the root. A folder that does not exist has none.
    pub fn list(&self, folder: &str, recursive: bool) -> Result<Vec<ListedFile>> {
        let client = self.client.as_ref().ok_or_else(|| self.not_cached(folder))?;
        let inside = (!folder.is_empty()).then_some(folder);
        let tree = with_api!(self, client, |api| {
            api.list_tree().revision(&self.commit).maybe_path_in_repo(inside).recursive(recursive).send()
        });
        let tree = match tree {
            Err(HFError::Http { context }) if inside.is_some() && context.status == 404 => Vec::new(),
            tree => tree.map_err(|error| self.explain(error))?,
        };
        let file = |entry| match entry {
            RepoTreeEntry::File { oid, size, path, lfs, .. } => {
                Some(ListedFile { path, oid, size, pointer_size: lfs.and_then(|lfs| lfs.pointer_size) })
            }
            RepoTreeEntry::Directory { .. } => None,
        };
        Ok(tree.into_iter().filter_map(file).collect())
    }

    /// Downloads the file into the snapshot, without verifying it.
    pub fn download(&self, store: &Store, name: &str, size: u64) -> Result<()> {
        let client = self.client.as_ref().ok_or_else(|| self.not_cached(name))?;
        let path = self.snapshot().join(name);
        let _lock = FolderLock::wait(&self.folder(), &store.monitor)?;
        while !path.exists() {
            if env_flag("HF_HUB_DISABLE_XET") {
                return self.download_over_http(store, name, size);
            }
            match self.download_with_hf_hub(client.clone(), store, name, size)? {
                // Another program is fetching it, and hf-hub waits for only ten seconds.
                Err(HFError::CacheLockTimeout { .. }) => store.monitor.check_stop()?,
                outcome => return outcome.map_err(|error| self.explain(error)),
            }
        }
        Ok(())
    }

    /// hf-hub ignores `HF_HUB_DISABLE_XET`, and uses Xet whenever the hub offers it.
    fn download_over_http(&self, store: &Store, name: &str, size: u64) -> Result<()> {
        let failed = |why: String| {
            Error::input(format!("cannot download {name} of {} from the hub: {why}", self.id))
                .hint("check the network, and HF_TOKEN if it is gated or private; or name a local copy")
        };
        let endpoint = std::env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let mut url = reqwest::Url::parse(&endpoint).map_err(|error| failed(error.to_string()))?;
        let kind = (self.kind == RepoKind::Dataset).then_some("datasets");
        let parts = kind.into_iter().chain(self.id.split('/')).chain(["resolve", &self.commit]);
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(parts.chain(name.split('/')));
        }
        let response =
            reqwest::blocking::Client::builder().timeout(download_timeout()).build().and_then(|client| {
                let mut request = client.get(url);
                if let Some(token) = token() {
                    request = request.bearer_auth(token);
                }
                request.send()?.error_for_status()
            });
        let response = response.map_err(|error| failed(cause(&error.without_url())))?;
        let task = store.monitor.task(format!("downloading {name}"), Unit::Bytes, 0, size);
        let path = self.snapshot().join(name);
        atomic::write_with(&path, |file| store.receive(response, file, &path, &task, &failed).map(drop))
    }

    fn download_with_hf_hub(
        &self,
        client: HFClientSync,
        store: &Store,
        name: &str,
        size: u64,
    ) -> Result<Result<(), HFError>> {
        let answered = Arc::new(AtomicBool::new(false));
        let task = store.monitor.task(format!("downloading {name}"), Unit::Bytes, 0, size);
        let progress = Progress(task, answered.clone());
        let start = Instant::now();
        let (sender, receiver) = std::sync::mpsc::channel();
        let name = name.to_owned();
        let commit = self.commit.clone();
        // hf-hub cannot be interrupted, so it runs on a thread that is abandoned on a signal.
        with_api!(self, client, |api| {
            std::thread::spawn(move || {
                sender
                    .send(api.download_file().filename(name).revision(commit).progress(progress).send())
                    .is_ok()
            })
        });
        loop {
            match receiver.recv_timeout(Duration::from_millis(100)) {
                Ok(result) => return Ok(result.map(drop)),
                // hf-hub first asks about the file through a client that has no timeout.
                Err(_) if !answered.load(Ordering::Relaxed) && start.elapsed() > download_timeout() => {
                    return Err(Error::failed(format!("the hub does not answer for {}: timed out", self.id))
                        .hint("run the same command again later"));
                }
                Err(std::sync::mpsc::RecvTimeoutError::Timeout) => store.monitor.check_stop()?,
                Err(error) => {
                    return Err(Error::failed(format!(
                        "the download from {} stopped unexpectedly: {error}",
                        self.id
                    )));
                }
            }
        }
    }

    pub fn not_cached(&self, name: &str) -> Error {
        Error::input(format!(
            "{name} of {} is not in the Hugging Face cache, and the hub is offline",
            self.id
        ))
        .hint("run once with the network and without HF_HUB_OFFLINE, or name a local copy")
    }

    fn explain(&self, error: HFError) -> Error {
        let id = &self.id;
        let page = if self.kind == RepoKind::Dataset { format!("datasets/{id}") } else { id.clone() };
        match error {
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
                Error::input(format!("the hub refused {id}: it is gated or private, or does not exist")).hint(format!(
                    "check the name, accept any terms at https://huggingface.co/{page}, and set HF_TOKEN to a token \
                     that may read it; or name a local copy"
                ))
            }
            HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. } => {
                let message = match self.kind {
                    RepoKind::Model => format!("{id} is not a local folder, and the hub does not have it at that revision"),
                    RepoKind::Dataset => format!("the hub does not have the dataset {id} at the revision {}", self.revision),
                };
                Error::input(message)
                    .hint("check the name and the revision; a private repository also needs HF_TOKEN")
            }
            HFError::EntryNotFound { path, .. } => {
                Error::input(format!("{id} has no file {path}")).hint("check the name and the revision")
            }
            HFError::Request { source, .. } => Error::input(format!("cannot reach the hub for {id}: {}", cause(&source)))
                .hint("check the network, HTTPS_PROXY and HF_ENDPOINT; or name a local copy"),
            other => Error::failed(format!("cannot fetch {id} from the hub: {other}")).hint("run the same command again later"),
        }
    }
}

/// The user's token, from where Hugging Face's tools look for it.
fn token() -> Option<String> {
    let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    let stored = || {
        fs::read_to_string(variable("HF_TOKEN_PATH").map_or(hf_hub::hf_home().join("token"), PathBuf::from))
            .ok()
    };
    let token =
        variable("HF_TOKEN").or_else(stored).filter(|_| !env_flag("HF_HUB_DISABLE_IMPLICIT_TOKEN"))?;
    Some(token.trim().into())
}

/// A progress task, and a flag that is set once the hub has responded.
struct Progress(Task, Arc<AtomicBool>);

impl ProgressHandler for Progress {
    fn on_progress(&self, event: &ProgressEvent) {
        self.1.store(true, Ordering::Relaxed);
        match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().for_each(|file| self.0.advance(file.bytes_completed));
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }) => {
                self.0.advance(*bytes_completed);
            }
            _ => {}
        }
    }
}
