//! Prompt lookup (n-gram) decoding: proposes what followed the most recent earlier occurrence of the last few
//! tokens. It needs no model, so it is the baseline for a draft.

/// The lengths of the endings that are looked for, the longest first.
const NGRAMS: [usize; 3] = [4, 3, 2];

/// Up to `count` tokens.
pub fn look_up(tokens: &[u32], count: usize) -> &[u32] {
    let follows = NGRAMS.into_iter().filter(|&length| length < tokens.len()).find_map(|length| {
        let ending = &tokens[tokens.len() - length..];
        Some(tokens[..tokens.len() - 1].windows(length).rposition(|earlier| earlier == ending)? + length)
    });
    follows.map_or(&[], |start| &tokens[start..tokens.len().min(start + count)])
}

#[cfg(test)]
#[test]
fn the_longest_and_then_the_latest_match_is_continued() {
    assert_eq!(look_up(&[1, 2, 3, 7, 8, 2, 3, 9, 1, 2, 3], 2), [7, 8]);
    assert_eq!(look_up(&[2, 3, 7, 2, 3, 9, 2, 3], 5), [9, 2, 3]);
    assert!(look_up(&[3, 7, 2, 3], 2).is_empty() && look_up(&[3], 2).is_empty());
}
