//! Escaping text that users wrote, such as names and axis values, for Markdown, CSV and LaTeX.

use crate::redact;

/// One of this file's functions, or `str::to_owned` where the text needs no escaping.
pub type Escape = fn(&str) -> String;

/// A Markdown code span, in which nothing is markup.
pub fn code(text: &str) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let (fence, gap) = ("`".repeat(longest + 1), if longest > 0 { " " } else { "" });
    format!("{fence}{gap}{}{gap}{fence}", redact::printable(&text.replace(['\n', '\r'], " ")))
}

/// A code span for a cell of a Markdown table.
pub fn code_cell(text: &str) -> String {
    if text.is_empty() { String::new() } else { code(text).replace('|', "\\|") }
}

/// Puts `'` before text that a spreadsheet would run as a formula.
pub fn csv_text(text: &str) -> String {
    let formula =
        text.starts_with(['=', '+', '-', '@', '\t', '\r']) && !text.parse().is_ok_and(f64::is_finite);
    if formula { format!("'{text}") } else { text.into() }
}

/// Needs no LaTeX package. pdfLaTeX fails on most characters beyond Latin-1, so there they show as code points.
pub fn latex_text(text: &str) -> String {
    let each = text.chars().map(|letter| match letter {
        '&' | '%' | '$' | '#' | '_' | '{' | '}' => format!("\\{letter}"),
        '\\' => "\\textbackslash{}".into(),
        '~' => "\\textasciitilde{}".into(),
        '^' => "\\textasciicircum{}".into(),
        '<' => "\\textless{}".into(),
        '>' => "\\textgreater{}".into(),
        '|' => "\\textbar{}".into(),
        '`' => "\\textasciigrave{}".into(),
        '\'' => "\\textquotesingle{}".into(),
        '"' => "\\texttt{\\char34}".into(),
        '±' => "$\\pm$".into(),
        // At a row's start, these would be read as part of the `\\` before them.
        '[' | '*' => format!("{{{letter}}}"),
        ' '..='~' => letter.into(),
        'À'..='ÿ' if !"ÐÞðþ".contains(letter) => letter.into(),
        _ if letter.is_control() => " ".into(),
        _ => format!("\\ifdefined\\Umathcode {letter}\\else{{[}}U+{:04X}]\\fi{{}}", u32::from(letter)),
    });
    String::from_iter(each).replace("--", "-{}-{}")
}
