//! `hf://datasets/OWNER/NAME[@REVISION][/PATH]`, in the spellings that `huggingface_hub` takes.

use regex::bytes::{Captures, Regex};

use crate::error::{Error, Result};

#[derive(Debug)]
pub struct DatasetUrl {
    /// The URL as it was written, up to the path.
    pub repository: String,
    /// `OWNER/NAME`
    pub id: String,
    pub revision: Option<String>,
    /// A file, a folder or a glob. It is empty for the whole repository.
    pub path: String,
}

impl DatasetUrl {
    pub fn parse(url: &str) -> Result<Self> {
        // Only the hub's own refs may contain a plain slash. Any other revision writes it as %2F.
        let form =
            r"^(hf://datasets/([^/@]+/[^/@]+)(?:@(refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?)(?:/(.*))?$";
        let invalid = || {
            Error::input(format!("{url} does not name a file of a dataset")).hint(
                "write hf://datasets/OWNER/NAME/PATH with a file, a folder or a glob, or NAME@REVISION to pin it",
            )
        };
        let parts = regex::Regex::new(form).expect("a valid pattern").captures(url).ok_or_else(invalid)?;
        let parsed = Self {
            repository: parts[1].into(),
            id: parts[2].into(),
            revision: parts.get(3).map(|revision| percent_decoded(revision.as_str())),
            path: parts.get(4).map_or("", |path| path.as_str()).trim_matches('/').into(),
        };
        // Both become paths in the cache.
        let escapes = |path: &str| path.starts_with('/') || path.split('/').any(|part| part == "..");
        if escapes(&parsed.path) || parsed.revision.as_deref().is_some_and(escapes) {
            return Err(invalid());
        }
        Ok(parsed)
    }

    /// The URL of another path in the same repository.
    pub fn of(&self, path: &str) -> String {
        format!("{}/{path}", self.repository)
    }
}

fn percent_decoded(text: &str) -> String {
    let escape = Regex::new("%([0-9A-Fa-f]{2})").expect("a valid pattern");
    let byte = |found: &Captures| hex::decode(&found[1]).expect("two hex digits");
    String::from_utf8_lossy(&escape.replace_all(text.as_bytes(), byte)).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revision_is_told_from_the_path() {
        for (rest, revision, path) in [
            ("", None, ""),
            ("/a@b/c.csv", None, "a@b/c.csv"),
            ("@v1.0/train/", Some("v1.0"), "train"),
            ("@refs/convert/parquet", Some("refs/convert/parquet"), ""),
            ("@refs/convert/parquet/en/*.parquet", Some("refs/convert/parquet"), "en/*.parquet"),
            ("@refs%2Fconvert%2fparquet/en/0.parquet", Some("refs/convert/parquet"), "en/0.parquet"),
            ("@refs/pr/12/3.csv", Some("refs/pr/12"), "3.csv"),
            ("@my%2Fbranch/a%20b.csv", Some("my/branch"), "a%20b.csv"),
        ] {
            let url = DatasetUrl::parse(&format!("hf://datasets/owner/name{rest}")).unwrap();
            assert_eq!((&*url.id, url.revision.as_deref(), &*url.path), ("owner/name", revision, path));
        }
        for bad in
            ["owner/name/a.csv", "datasets/name", "datasets/o/n@/a", "datasets/o/n/../a", "datasets/o/n@%2Fa"]
        {
            let error = DatasetUrl::parse(&format!("hf://{bad}")).unwrap_err();
            assert_eq!(error.to_string(), format!("hf://{bad} does not name a file of a dataset"));
        }
    }
}
