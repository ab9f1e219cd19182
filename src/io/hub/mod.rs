//! Repositories on the Hugging Face hub, through its standard cache.

mod file;
mod remote;
mod repo;
mod url;

pub use file::HubFile;
pub use remote::RepoKind;
pub use repo::Repo;
pub use url::DatasetUrl;
