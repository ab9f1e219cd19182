//! `limit` and `sample`: which of the rows, clips or label files are read.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use serde::Serialize;
use serde_json::Value;

use super::DataFile;
use super::table::{Visit, read_rows};
use crate::error::Result;
use crate::io::{Store, hash};

/// The selected items stay in the order of the files.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Selection {
    All,
    First(usize),
    /// The items whose contents have the smallest hashes, so a larger sample contains a smaller one.
    Sample(usize),
}

impl Selection {
    /// What a `limit` key asks for.
    pub fn first(limit: Option<usize>) -> Self {
        limit.map_or(Self::All, Self::First)
    }

    /// The maximum number of items that it selects.
    pub fn count(self) -> Option<usize> {
        match self {
            Self::All => None,
            Self::First(count) | Self::Sample(count) => Some(count),
        }
    }

    /// How many items, from the first, it has to look at.
    pub(super) fn rows_to_scan(self) -> usize {
        match self {
            Self::First(count) => count,
            Self::All | Self::Sample(_) => usize::MAX,
        }
    }
}

/// Applies a selection to items that come one at a time, and holds no more of them than it will return.
pub struct Selector<H, T> {
    selection: Selection,
    /// By rank and then by position, so that the last entry is the first to be dropped.
    kept: BTreeMap<(Rank<H>, usize), T>,
    offered: usize,
    missing_left_out: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank<H> {
    /// Only its position counts.
    Unranked,
    Hash(H),
    /// An item without contents, which is selected only when nothing else is left.
    Missing,
}

impl<H: Ord, T> Selector<H, T> {
    pub fn new(selection: Selection) -> Self {
        Self { selection, kept: BTreeMap::new(), offered: 0, missing_left_out: 0 }
    }

    /// `hash` is that of the item's contents, if it has any.
    pub fn offer(&mut self, hash: Option<H>, item: T) {
        let rank = match self.selection {
            Selection::Sample(_) => hash.map_or(Rank::Missing, Rank::Hash),
            Selection::All | Selection::First(_) => Rank::Unranked,
        };
        self.kept.insert((rank, self.offered), item);
        self.offered += 1;
        if self.selection.count().is_some_and(|count| self.kept.len() > count)
            && let Some(((Rank::Missing, _), _)) = self.kept.pop_last()
        {
            self.missing_left_out += 1;
        }
    }

    /// Whether no later item can be selected.
    pub fn is_done(&self) -> bool {
        self.offered >= self.selection.rows_to_scan()
    }

    /// How many items without contents a sample has skipped.
    pub fn missing_left_out(&self) -> usize {
        self.missing_left_out
    }

    /// The selected items, in the order in which they came.
    pub fn finish(self) -> Vec<T> {
        let mut kept = Vec::from_iter(self.kept);
        kept.sort_by_key(|((_, position), _)| *position);
        kept.into_iter().map(|(_, item)| item).collect()
    }
}

/// Calls `visit` with each selected row, until it breaks. `Selection::Sample` reads the files twice.
pub fn read_selected_rows(
    store: &Store,
    files: &[DataFile],
    columns: &[&str],
    selection: Selection,
    visit: &mut Visit,
) -> Result<()> {
    match selection {
        Selection::All => read_rows(store, files, columns, visit),
        Selection::First(count) => read_rows_at(store, files, columns, 0..count, visit),
        Selection::Sample(_) => {
            let mut sample = Selector::new(selection);
            let mut position = 0;
            read_rows(store, files, columns, &mut |row| {
                store.monitor.check_stop()?;
                let contents = columns.iter().filter_map(|&column| Some((column, row.find(column)?.clone())));
                sample.offer(Some(hash::of_json(&Value::from_iter(contents))), position);
                position += 1;
                Ok(ControlFlow::Continue(()))
            })?;
            read_rows_at(store, files, columns, sample.finish().into_iter(), visit)
        }
    }
}

/// Visits the rows at these ascending positions, and reads nothing after the last of them.
fn read_rows_at(
    store: &Store,
    files: &[DataFile],
    columns: &[&str],
    positions: impl Iterator<Item = usize>,
    visit: &mut Visit,
) -> Result<()> {
    let mut positions = positions.peekable();
    let mut position = 0;
    read_rows(store, files, columns, &mut |row| {
        store.monitor.check_stop()?;
        let is_selected = positions.next_if_eq(&position).is_some();
        position += 1;
        let flow = if is_selected { visit(row)? } else { ControlFlow::Continue(()) };
        Ok(if positions.peek().is_some() { flow } else { ControlFlow::Break(()) })
    })
}

#[cfg(test)]
mod tests {
    use sha2::{Digest, Sha256};

    use super::*;

    /// The column `n` of the selected rows of these JSONL files.
    fn selected(texts: &[String], selection: Selection) -> Result<Vec<u64>> {
        let (store, folder) = Store::temporary();
        let files = Vec::from_iter(texts.iter().enumerate().map(|(index, text)| {
            let path = folder.path().join(format!("{index}.jsonl"));
            std::fs::write(&path, text).unwrap();
            DataFile::local(&path, String::new())
        }));
        let mut numbers = Vec::new();
        read_selected_rows(&store, &files, &["n", "a"], selection, &mut |row| {
            numbers.push(row.fields["n"].as_u64().unwrap());
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(numbers)
    }

    fn rows(numbers: impl Iterator<Item = u64>) -> String {
        numbers.map(|n| format!("{{\"n\": {n}, \"a\": \"x\"}}\n")).collect()
    }

    #[test]
    fn a_sample_is_the_rows_with_the_smallest_hashes_in_file_order() {
        let mut expected = Vec::from_iter(0..100);
        expected.sort_by_key(|n| hex::encode(Sha256::digest(format!(r#"{{"a":"x","n":{n}}}"#))));
        expected.truncate(10);
        expected.sort();
        assert_eq!(selected(&[rows(0..50), rows(50..100)], Selection::Sample(10)).unwrap(), expected);
        expected.reverse();
        let reversed = [rows((70..100).rev()), rows((0..70).rev())];
        assert_eq!(selected(&reversed, Selection::Sample(10)).unwrap(), expected);
    }

    #[test]
    fn a_sample_has_its_size_whatever_the_duplicates_or_else_every_row() {
        assert_eq!(selected(&[rows([7; 5].into_iter())], Selection::Sample(3)).unwrap(), [7; 3]);
        assert_eq!(selected(&[rows(0..3)], Selection::Sample(usize::MAX)).unwrap(), [0, 1, 2]);
    }

    #[test]
    fn a_limit_reads_nothing_past_its_last_row() {
        let files = [rows(0..2), rows(2..3) + "not JSON"];
        assert_eq!(selected(&files, Selection::First(3)).unwrap(), [0, 1, 2]);
        for selection in [Selection::All, Selection::First(4), Selection::Sample(1)] {
            assert!(selected(&files, selection).unwrap_err().to_string().contains("1.jsonl:2"));
        }
    }
}
