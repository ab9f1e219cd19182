//! Mistral's `tekken.json`: byte pairs merged by rank, whose ids follow the special tokens.

use std::collections::HashMap;
use std::path::Path;

use base64::Engine;
use serde::Deserialize;
use tokenizers::utils::SysRegex;

use super::{Conversation, Tokenizer};
use crate::data::Sample;
use crate::error::{Error, FileContext, Result};
use crate::io::text::read_json;

// These special tokens have the same ids in every version.
const BEGIN: u32 = 1;
const END: u32 = 2;
const INSTRUCTION: [u32; 2] = [3, 4];
const SYSTEM: [u32; 2] = [17, 18];
const NAMES: [(u32, &str); 9] = [
    (BEGIN, "<s>"),
    (END, "</s>"),
    (INSTRUCTION[0], "[INST]"),
    (INSTRUCTION[1], "[/INST]"),
    (SYSTEM[0], "[SYSTEM_PROMPT]"),
    (SYSTEM[1], "[/SYSTEM_PROMPT]"),
    (24, "[AUDIO]"),
    (25, "[BEGIN_AUDIO]"),
    (34, "[TRANSCRIBE]"),
];
/// Merging takes time quadratic in a word's length.
const MAX_WORD_BYTES: usize = 1 << 14;

#[derive(Deserialize)]
struct TekkenFile {
    config: Config,
    vocab: Vec<Entry>,
}

#[derive(Deserialize)]
struct Config {
    pattern: String,
    default_vocab_size: usize,
    default_num_special_tokens: u32,
    version: String,
}

#[derive(Deserialize)]
struct Entry {
    token_bytes: String,
}

pub struct Tekken {
    words: SysRegex,
    specials: u32,
    /// By rank.
    pieces: Vec<Vec<u8>>,
    ranks: HashMap<Vec<u8>, u32>,
    /// Whether system messages have tokens of their own, as they do from version 7.
    marks_system: bool,
}

impl Tekken {
    pub fn read(path: &Path) -> Result<Self> {
        let TekkenFile { config, vocab } = read_json(path)?;
        let specials = config.default_num_special_tokens;
        let used = vocab.iter().take(config.default_vocab_size.saturating_sub(specials as usize));
        let pieces = used.map(|entry| base64::engine::general_purpose::STANDARD.decode(&entry.token_bytes));
        let pieces: Vec<Vec<u8>> = pieces.collect::<Result<_, _>>().reading(path)?;
        let ranks: HashMap<Vec<u8>, u32> = pieces.iter().cloned().zip(0..).collect();
        if specials <= SYSTEM[1] || (0..=u8::MAX).any(|byte| !ranks.contains_key([byte].as_slice())) {
            return Err(Error::input(format!(
                "{} lacks some special tokens or single bytes",
                path.display()
            )));
        }
        let marks_system =
            config.version.trim_start_matches('v').parse().is_ok_and(|version: u32| version >= 7);
        Ok(Self {
            words: SysRegex::new(&config.pattern).reading(path)?,
            specials,
            pieces,
            ranks,
            marks_system,
        })
    }

    /// BPE: repeatedly merges the adjacent pair with the lowest rank.
    fn merge(&self, word: &[u8], ids: &mut Vec<u32>) {
        let mut cuts: Vec<usize> =
            if self.ranks.contains_key(word) { vec![0, word.len()] } else { (0..=word.len()).collect() };
        let joined = |cuts: &[usize], at: usize| {
            self.ranks.get(&word[cuts[at]..cuts[at + 2]]).copied().unwrap_or(u32::MAX)
        };
        let mut ranks: Vec<u32> = (0..cuts.len() - 2).map(|at| joined(&cuts, at)).collect();
        while let Some((_, at)) = ranks.iter().copied().zip(0..).min().filter(|(rank, _)| *rank != u32::MAX) {
            cuts.remove(at + 1);
            ranks.remove(at);
            for near in at.saturating_sub(1)..ranks.len().min(at + 1) {
                ranks[near] = joined(&cuts, near);
            }
        }
        ids.extend(cuts.windows(2).map(|piece| self.specials + self.ranks[&word[piece[0]..piece[1]]]));
    }
}

impl Tokenizer for Tekken {
    fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        for (start, end) in self.words.find_iter(text) {
            text.as_bytes()[start..end].chunks(MAX_WORD_BYTES).for_each(|word| self.merge(word, &mut ids));
        }
        Ok(ids)
    }

    fn raw(&self, text: &str) -> Result<Vec<u32>> {
        Ok([vec![BEGIN], self.encode(text)?].concat())
    }

    fn prompt(&self, conversation: &Conversation) -> Result<Vec<u32>> {
        Ok(self.conversation(conversation, usize::MAX)?.remove(0).tokens)
    }

    fn conversation(&self, conversation: &Conversation, _: usize) -> Result<Vec<Sample>> {
        let conversation = conversation.clone().with_standard_roles(|_| false);
        let refuse =
            |what: &str| Err(Error::input(format!("{what} are not supported by this Tekken tokenizer")));
        if conversation.tools.is_some()
            || conversation.messages.iter().any(|message| message.get("tool_calls").is_some())
        {
            return refuse("tools");
        }
        let mut sample = Sample::unlabelled(vec![BEGIN]);
        for turn in conversation.messages.chunk_by(|a, b| a["role"] == b["role"]) {
            let text = Vec::from_iter(turn.iter().map(Conversation::text_of)).join("\n\n");
            let between = |[open, close]: [u32; 2]| {
                Ok::<_, Error>([vec![open], self.encode(&text)?, vec![close]].concat())
            };
            let (ids, labelled) = match turn[0]["role"].as_str().unwrap_or_default() {
                "user" => (between(INSTRUCTION)?, false),
                "system" if self.marks_system => (between(SYSTEM)?, false),
                "assistant" => {
                    ([self.encode(text.trim_end_matches(' '))?, vec![END]].concat(), turn[0]["weight"] != 0.0)
                }
                role => return refuse(&format!("{role} messages")),
            };
            sample.tokens.extend(ids);
            sample.labelled.resize(sample.tokens.len(), labelled);
        }
        Ok(vec![sample])
    }

    fn is_special(&self, id: u32) -> bool {
        id < self.specials
    }

    fn decode_all(&self, ids: &[u32]) -> Result<String> {
        let name = |id: &u32| {
            NAMES
                .iter()
                .find(|(known, _)| known == id)
                .map_or(format!("<SPECIAL_{id}>"), |(_, name)| (*name).into())
        };
        let runs = ids.chunk_by(|&a, &b| self.is_special(a) == self.is_special(b));
        runs.map(
            |run| if self.is_special(run[0]) { Ok(run.iter().map(name).collect()) } else { self.decode(run) },
        )
        .collect()
    }

    fn decode(&self, ids: &[u32]) -> Result<String> {
        let piece = |id: &u32| self.pieces.get((id - self.specials) as usize);
        let runs = ids
            .split(|&id| id < self.specials)
            .map(|run| Vec::from_iter(run.iter().filter_map(piece).flatten().copied()));
        Ok(runs.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).collect())
    }

    fn token_bytes(&self, id: u32) -> usize {
        id.checked_sub(self.specials).and_then(|rank| self.pieces.get(rank as usize)).map_or(1, Vec::len)
    }

    fn size(&self) -> usize {
        self.specials as usize + self.pieces.len()
    }

    fn end_token(&self) -> Option<u32> {
        Some(END)
    }

    fn token(&self, id: u32) -> Option<String> {
        Some(self.pieces.get(id.checked_sub(self.specials)? as usize)?.escape_ascii().to_string())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::fixture;

    #[test]
    fn text_and_turns_match_mistral_common() {
        let tekken = Tekken::read(&fixture("../../recipes/data/voxtral_smoke/model/tekken.json")).unwrap();
        let expected: Value = read_json(&fixture("audio/expected.json")).unwrap();
        for case in expected["tekken"].as_array().unwrap() {
            let ids = tekken.encode(case["text"].as_str().unwrap()).unwrap();
            assert_eq!(json!([ids, tekken.decode(&ids).unwrap()]), json!([case["ids"], case["text"]]));
        }
        let messages = [("system", "s"), ("user", "u"), ("assistant", "a ")]
            .map(|(role, content)| json!({"role": role, "content": content}));
        let sample = tekken.conversation(&Conversation::new(messages.into()), 99).unwrap().remove(0);
        assert_eq!(sample.tokens, [1, 17, 40 + 115, 18, 3, 40 + 117, 4, 40 + 97, 2]);
        assert_eq!(sample.prompt_len(), 7);
    }
}
