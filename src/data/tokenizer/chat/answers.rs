//! Locating the assistant's answers in a rendered conversation. An answer is everything that the model would generate
//! after its prompt, so a template needs no `{% generation %}` markers.

use std::ops::Range;

use serde_json::{Value, json};

use super::conversation::Conversation;
use super::template::Template;
use crate::error::{Error, Result};

/// Stands in for an answer. No template changes it, and no real text contains it.
const PLACEHOLDER: &str = "\u{10FFFD}answer\u{10FFFD}";
/// Locating each answer renders the conversation up to it, which takes quadratic time.
const MAX_ANSWERS: usize = 512;
const THINK: [&str; 2] = ["<think>", "</think>"];

/// An answer's byte offsets in a rendered conversation.
#[derive(Clone)]
pub struct Answer {
    pub text: Range<usize>,
    /// The end of what the template writes to close the turn.
    pub closed: usize,
}

pub struct Rendered {
    pub text: String,
    pub answers: Vec<Answer>,
}

/// A rendered conversation that ends with an answer.
struct Turn {
    text: String,
    answer: Answer,
    /// Where the message's own text starts, after any prefix such as an empty think block.
    body: usize,
    /// The generation prompt: what the template adds to ask for an answer.
    header: String,
}

/// The length in bytes of the common prefix of two character sequences.
fn common_prefix_len(a: impl Iterator<Item = char>, b: impl Iterator<Item = char>) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum()
}

/// Where an answer starts: after the last `header` between `earliest` and `body`, or else at `body`.
fn start_of(text: &str, earliest: usize, body: usize, header: &str) -> usize {
    let before = text.get(earliest..body).filter(|_| !header.trim().is_empty());
    before.and_then(|before| before.rfind(header)).map_or(body, |at| earliest + at + header.len())
}

/// A message's reasoning, and the text in which the model would generate it after `prompt`, if that format is known.
fn reasoning(message: &Value, prompt: &str) -> Option<(String, String)> {
    let content = Conversation::text_of(message);
    let is_open = prompt.trim_end().ends_with(THINK[0]);
    if let Some((thought, rest)) = content.split_once(THINK[1]) {
        let inner = thought.trim_start().strip_prefix(THINK[0]).unwrap_or(thought);
        let start = if prompt.ends_with('\n') { inner.trim_start() } else { inner };
        let gap = &rest[..rest.len() - rest.trim_start().len()];
        return Some((
            inner.trim().into(),
            format!("{}{}{gap}", if is_open { start } else { thought }, THINK[1]),
        ));
    }
    let thought = message["reasoning_content"].as_str().filter(|_| is_open)?.trim();
    let (before, after) = if prompt.ends_with('\n') { ("\n", "\n\n") } else { ("", "") };
    Some((thought.into(), format!("{thought}{before}{}{after}", THINK[1])))
}

impl Template {
    /// What the template renders before and after the text of the message at `index`.
    fn around(&self, mut conversation: Conversation, index: usize) -> Result<(String, String)> {
        let is_listed = conversation.messages[0]["content"].is_array();
        let content =
            if is_listed { json!([{ "type": "text", "text": PLACEHOLDER }]) } else { json!(PLACEHOLDER) };
        // Some templates require `reasoning_content`.
        let has_reasoning = conversation.messages[index]["reasoning_content"].is_string();
        let mut text = String::new();
        for content in [json!(PLACEHOLDER), content] {
            conversation.messages[index] = json!({ "role": "assistant", "content": content });
            if has_reasoning {
                conversation.messages[index]["reasoning_content"] = json!("");
            }
            match self.render(&conversation, false) {
                Err(error) if !is_listed => return Err(error),
                rendered => text = rendered.unwrap_or_default(),
            }
            if text.contains(PLACEHOLDER) {
                break;
            }
        }
        let (before, after) = text.split_once(PLACEHOLDER).ok_or_else(|| {
            Error::input(format!("the chat template leaves out the text of message {index}"))
        })?;
        Ok((before.into(), after.into()))
    }

    /// Renders the conversation up to the answer at `index`, and locates that answer. Reasoning that the template drops
    /// is put back.
    fn turn(&self, conversation: &Conversation, index: usize) -> Result<Turn> {
        let message = &conversation.messages[index];
        let (history, with_answer) = (conversation.first(index), conversation.first(index + 1));
        let text = self.render(&with_answer, false)?;
        let (before, after) = self.around(with_answer, index)?;
        let body = common_prefix_len(text.chars(), before.chars());
        let end = text.len() - common_prefix_len(text[body..].chars().rev(), after.chars().rev());
        let closing = text[end..].trim_end().len();
        // The template may itself write what the answer begins with, such as `<think>`.
        let content = Conversation::text_of(message);
        let body = text[..end].strip_suffix(&content).map_or(body, |before| before.len().min(body));

        // A first message has no prompt, and many templates fail on an empty conversation.
        let prompt = self.render(&history, true).ok().filter(|_| index > 0).unwrap_or_default();
        let unasked = self.render(&history, false).unwrap_or_default();
        let header = prompt[common_prefix_len(prompt.chars(), unasked.chars())..].to_owned();
        let start = if !prompt.is_empty() && prompt.len() <= end && text.starts_with(&prompt) {
            prompt.len()
        } else {
            start_of(&text, 0, body, &header).max(common_prefix_len(text.chars(), prompt.chars()).min(body))
        };
        let can_think = !prompt.is_empty() && !prompt.trim_end().ends_with(THINK[1]);
        let is_dropped = |thought: &str| {
            let written = &text[start.min(body)..end];
            let answer = content.rsplit(THINK[1]).next().unwrap_or_default().trim();
            !thought.is_empty() && !written.strip_suffix(answer).unwrap_or(written).contains(thought)
        };
        Ok(match reasoning(message, &prompt).filter(|(thought, _)| can_think && is_dropped(thought)) {
            Some((_, written)) => {
                let answered = format!("{prompt}{written}{}", text[body..end].trim_start());
                let answer = Answer { text: prompt.len()..answered.len(), closed: answered.len() + closing };
                Turn { text: answered + &text[end..], answer, body: prompt.len(), header }
            }
            None => {
                let answer = Answer { text: start..end, closed: end + closing };
                Turn { text, answer, body: body.max(start), header }
            }
        })
    }

    /// Locates the answer of `turn` in the `whole` text, after `earliest`. `None` if the template rewrites it there.
    fn locate(
        &self,
        conversation: &Conversation,
        index: usize,
        turn: &Turn,
        whole: &str,
        earliest: usize,
    ) -> Option<Answer> {
        let Answer { text: span, closed } = &turn.answer;
        let close = |text: Range<usize>, closing: &str| Answer {
            closed: text.end + common_prefix_len(whole[text.end..].chars(), closing.chars()),
            text,
        };
        let closing = &turn.text[span.end..*closed];
        let same = whole.starts_with(&turn.text[..span.end]).then(|| close(span.clone(), closing));
        if same.as_ref().is_some_and(|same| same.closed == *closed) {
            return same;
        }
        // A later turn can move the system prompt, change an end marker, or drop an empty think block.
        let around = self.around(conversation.clone(), index).ok();
        let body = &turn.text[turn.body..span.end];
        let has_calls = conversation.messages[index]["tool_calls"].is_array();
        let starts = [
            around.map(|(before, _)| common_prefix_len(whole.chars(), before.chars())),
            Some(span.start),
            // A tool call's rendering is distinctive enough to search for.
            whole[earliest..]
                .find(&turn.text[turn.body..*closed])
                .filter(|_| has_calls)
                .map(|at| earliest + at),
        ];
        let fits =
            |at: &usize| *at >= earliest && whole.get(*at..).is_some_and(|rest| rest.starts_with(body));
        let moved = || {
            let at = starts.into_iter().flatten().find(fits)?;
            Some(close(start_of(whole, earliest, at, &turn.header)..at + body.len(), closing))
        };
        same.or_else(moved)
    }

    /// Renders the whole conversation, and locates its answers up to the first that starts after byte `horizon`. If the
    /// template shortens an answer once others follow, that answer gets its own text, which ends with it. Such texts
    /// come first.
    pub fn answers(
        &self,
        conversation: &Conversation,
        horizon: impl FnOnce(&str) -> Result<usize>,
    ) -> Result<Vec<Rendered>> {
        let is_trained = |index: &usize| {
            let message = &conversation.messages[*index];
            message["role"] == "assistant" && message["weight"] != 0.0
        };
        let count = conversation.messages.len();
        let mut last =
            Some(count - 1).filter(is_trained).map(|index| self.turn(conversation, index)).transpose()?;
        let text =
            last.as_ref().map_or_else(|| self.render(conversation, false), |last| Ok(last.text.clone()))?;
        let horizon = horizon(&text)?;
        let mut whole = Rendered { text, answers: Vec::new() };
        let mut texts = Vec::new();
        for (done, index) in (0..count).filter(is_trained).enumerate() {
            if done == MAX_ANSWERS {
                return Err(Error::input(format!(
                    "the conversation has more than the limit of {MAX_ANSWERS} answers within `seq_len`"
                ))
                .hint("split the conversation, or lower `seq_len`"));
            }
            let turn =
                last.take_if(|_| index + 1 == count).map_or_else(|| self.turn(conversation, index), Ok)?;
            let is_far = turn.answer.text.start > horizon;
            let earliest = whole.answers.last().map_or(0, |last| last.text.end);
            match self.locate(conversation, index, &turn, &whole.text, earliest) {
                Some(answer) => whole.answers.push(answer),
                None => texts.push(Rendered { text: turn.text, answers: vec![turn.answer] }),
            }
            if is_far {
                break;
            }
        }
        if texts.is_empty() || !whole.answers.is_empty() {
            texts.push(whole);
        }
        Ok(texts)
    }
}
