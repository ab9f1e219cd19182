//! Cutting long texts into pieces that are tokenized separately, since a tokenizer needs over a hundred times a text's
//! size in memory.

const MAX_PIECE_BYTES: usize = 1 << 18;

/// The last offset at which tokenizers would split the text anyway: before a space between two words. Text without one
/// is cut before its last character that is not a newline.
pub fn cut(bytes: &[u8]) -> usize {
    let between_words =
        |three: &[u8]| three[0].is_ascii_graphic() && three[1] == b' ' && three[2].is_ascii_alphabetic();
    let any = || bytes.iter().rposition(|&byte| byte & 0xC0 != 0x80 && byte != b'\n').unwrap_or(bytes.len());
    bytes.windows(3).rposition(between_words).map_or_else(any, |at| at + 1)
}

/// Each piece with the byte at which it starts. There is at least one.
pub fn pieces(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let piece_at = |start: usize| {
        let rest = &text[start..];
        if rest.len() <= MAX_PIECE_BYTES {
            return (start, rest);
        }
        let most = &rest[..rest.floor_char_boundary(MAX_PIECE_BYTES)];
        (start, Some(&most[..cut(most.as_bytes())]).filter(|piece| !piece.is_empty()).unwrap_or(most))
    };
    std::iter::successors(Some(piece_at(0)), move |(start, piece)| {
        Some(start + piece.len()).filter(|&next| next < text.len()).map(piece_at)
    })
}

#[cfg(test)]
#[test]
fn pieces_are_bounded_and_make_up_the_text() {
    for text in
        ["word ".repeat(200_000), "語".repeat(200_000), format!("a{}", "\n".repeat(600_000)), String::new()]
    {
        assert!(
            pieces(&text)
                .all(|(start, piece)| piece.len() <= MAX_PIECE_BYTES && text[start..].starts_with(piece))
        );
        assert!(String::from_iter(pieces(&text).map(|(_, piece)| piece)) == text);
    }
}
