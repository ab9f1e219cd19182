//! Validates the quotes in a CSV file as it is read. The `csv` crate would silently drop a stray quote, or join rows at
//! it.

use std::io::{Error, Read, Result};

#[derive(Clone, Copy, PartialEq)]
enum State {
    CellStart,
    Plain,
    Quoted,
    AfterQuote,
}

pub struct QuoteChecker<R> {
    text: R,
    delimiter: u8,
    state: State,
    line: usize,
    /// The line on which the current cell began.
    opened: usize,
}

impl<R> QuoteChecker<R> {
    pub fn new(text: R, delimiter: u8) -> Self {
        Self { text, delimiter, state: State::CellStart, line: 1, opened: 1 }
    }

    fn refuse(&self, what: &str) -> Error {
        Error::other(format!(
            "line {}: {what}; a cell that contains quotes must be quoted, as in \"a \"\"b\"\"\"",
            self.opened
        ))
    }
}

impl<R: Read> Read for QuoteChecker<R> {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let count = self.text.read(buffer)?;
        if count == 0 && self.state == State::Quoted {
            return Err(self.refuse("a quote is never closed"));
        }
        for &byte in &buffer[..count] {
            if self.state == State::CellStart {
                self.opened = self.line;
            }
            self.state = match (self.state, byte) {
                (State::Quoted, b'"') => State::AfterQuote,
                (State::Quoted, _) | (State::CellStart | State::AfterQuote, b'"') => State::Quoted,
                _ if [self.delimiter, b'\r', b'\n'].contains(&byte) => State::CellStart,
                (State::AfterQuote, _) => return Err(self.refuse("a cell continues after its closing quote")),
                _ => State::Plain,
            };
            self.line += usize::from(byte == b'\n');
        }
        Ok(count)
    }
}
