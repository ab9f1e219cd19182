//! The one place that makes text fit to record or show: no secret, no home folder, no control character.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::{Captures, Regex};

/// The user's home folder, unless it is the root.
pub fn home() -> Option<PathBuf> {
    std::env::home_dir().filter(|home| home.is_absolute() && home.parent().is_some())
}

/// One URL without its user, password, query and fragment. Anything else stays as it is.
pub fn url(text: &str) -> String {
    let Some((scheme, rest)) = text.split_once("://").filter(|(scheme, _)| *scheme != "hf") else {
        return text.into();
    };
    let rest = rest.split(['?', '#']).next().unwrap_or_default();
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    format!("{scheme}://{}{path}", authority.rsplit('@').next().unwrap_or_default())
}

/// A text in which each URL has lost its secrets.
pub fn without_secrets(text: &str) -> String {
    static URL: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?i)\b(?:https?|ftp|s3|gs)://[^\s"`\x1b]*[^\s"'`\x1b\\:,;.)\]}]"#)
            .expect("a valid pattern")
    });
    URL.replace_all(text, |found: &Captures| url(&found[0])).into()
}

/// Removes secrets, and shortens paths as the user would type them: from the working folder, or else from
/// `~`.
pub fn private(text: &str) -> String {
    let here = std::env::current_dir().ok().filter(|here| here.parent().is_some());
    let mut text = without_secrets(text);
    for (folder, short) in [(here, ""), (home(), "~/")] {
        if let Some(folder) = folder {
            text = shorten(&text, &folder, short);
        }
    }
    text
}

/// Replaces `folder` where a path begins with it.
fn shorten(text: &str, folder: &Path, short: &str) -> String {
    let prefix = format!("{}/", folder.to_string_lossy().trim_end_matches('/'));
    let mut shortened = String::new();
    let mut done = 0;
    for (at, _) in text.match_indices(&prefix) {
        let before = text[..at].chars().next_back();
        if before.is_none_or(|before| before.is_whitespace() || "\"'`=([".contains(before)) {
            shortened.extend([&text[done..at], short]);
            done = at + prefix.len();
        }
    }
    shortened + &text[done..]
}

/// With each control character escaped, except line breaks and tabs.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && !"\n\t".contains(character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Text for the terminal: [`private`] and then [`printable`].
pub fn shown(text: &str) -> String {
    printable(&private(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_leave_urls_wherever_those_stand() {
        for (text, expected) in [
            ("get https://me:p@ss@host:8/a.csv?sig=1&b=2: 403", "get https://host:8/a.csv: 403"),
            ("path = ['http://host/a#key', 'HTTP://token@host']", "path = ['http://host/a', 'HTTP://host']"),
            ("hf://datasets/o/n@v1/a?.csv", "hf://datasets/o/n@v1/a?.csv"),
        ] {
            assert_eq!(without_secrets(text), expected);
        }
    }

    #[test]
    fn only_the_start_of_a_path_is_shortened() {
        assert_eq!(shorten("/h/a, `/h/b` and /x/h/c", Path::new("/h"), "~/"), "~/a, `~/b` and /x/h/c");
    }

    #[test]
    fn control_characters_are_escaped() {
        assert_eq!(printable("a\x1b[2J\r\u{9b}é\n"), "a\\u{1b}[2J\\r\\u{9b}é\n");
    }
}
