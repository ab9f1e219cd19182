//! Content hashes, which identify a sample whatever file or row it came from.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::batch::Sample;

/// The first 64 bits of a SHA-256. Stored runs depend on these exact numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct ContentKey(pub u64);

impl ContentKey {
    pub fn of_bytes(bytes: impl AsRef<[u8]>) -> Self {
        Self(u64::from_be_bytes(Sha256::digest(bytes).as_chunks().0[0]))
    }

    fn of_tokens(tokens: &[u32]) -> Self {
        Self::of_bytes(Vec::from_iter(tokens.iter().flat_map(|token| token.to_le_bytes())))
    }
}

impl From<ContentKey> for String {
    fn from(key: ContentKey) -> Self {
        format!("{:016x}", key.0)
    }
}

impl TryFrom<String> for ContentKey {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(&text, 16).map(Self)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Contents {
    /// The hash of the tokens before the first label. If that is a single token, such as BOS, this equals `whole`.
    pub prompt: ContentKey,
    pub whole: ContentKey,
}

impl Contents {
    pub fn of(sample: &Sample) -> Self {
        let whole = ContentKey::of_tokens(&sample.tokens);
        let prompt = &sample.tokens[..sample.prompt_len()];
        Self { prompt: if prompt.len() > 1 { ContentKey::of_tokens(prompt) } else { whole }, whole }
    }

    /// For a clip, whose prompt is its audio: both keys come from the file's hash.
    pub fn of_file(hash: &str) -> Self {
        let whole = ContentKey::of_bytes(hash);
        Self { prompt: whole, whole }
    }
}
