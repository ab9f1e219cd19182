//! How a matmul is shared out among the threads. No split changes a bit of its result.

use std::ops::Range;

use rayon::prelude::*;

use super::kernel::STRIP;
use super::matrix::Out;
use super::simd::LANES;

/// Rows of A that are packed at a time: whole strips and whole tiles.
pub const HEIGHT: usize = 48;
/// The fewest rows for a task, since each task packs B again.
const TASK_ROWS: usize = 192;
/// The fewest multiply-adds for which a second thread pays off.
const WORTH_SPLITTING: usize = 1 << 16;
/// A B with more columns than this is cut up even where no task packs it, so that each part comes from memory once.
const MANY_COLUMNS: usize = 2048;

/// At most `parts` nearly equal pieces of `range`, each starting at a multiple of `unit` from its start.
pub fn split(range: Range<usize>, parts: usize, unit: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let units = range.len().div_ceil(unit);
    let Range { start, end } = range;
    let parts = parts.min(units);
    let edge = move |part: usize| end.min(start + units * part / parts * unit);
    (0..parts).map(move |part| edge(part)..edge(part + 1))
}

/// Into how many pieces C's rows and its columns are cut, and at multiples of what.
pub struct Tasks {
    rows: (usize, usize),
    cols: (usize, usize),
}

impl Tasks {
    /// Each task packs its own columns of B, `width` at a time, so columns are split first. With `splits_rows` there
    /// are several tasks for each thread, since shared cores do not run equally fast.
    pub fn by_columns((m, n, k): (usize, usize, usize), width: usize, splits_rows: bool) -> Self {
        let threads = rayon::current_num_threads();
        if threads == 1 || m * n * k < WORTH_SPLITTING {
            return Self { rows: (1, HEIGHT), cols: (1, LANES) };
        }
        let column_tasks = n.div_ceil(width);
        let wanted = if splits_rows { 8 * threads } else { threads };
        let row_tasks = wanted.div_ceil(column_tasks).min(m / TASK_ROWS).max(1);
        let column_tasks = (column_tasks * row_tasks).next_multiple_of(threads).div_ceil(row_tasks);
        Self { rows: (row_tasks, HEIGHT), cols: (column_tasks, LANES) }
    }

    /// For a B that is read in place. Each task has its own rows of A, at most `most` of them.
    pub fn by_rows((m, n, _): (usize, usize, usize), most: usize) -> Self {
        let threads = rayon::current_num_threads();
        let needed = m.div_ceil(most);
        let (row_tasks, column_tasks) = if n > MANY_COLUMNS {
            (needed, (4 * threads).max(n / (2 * MANY_COLUMNS)))
        } else {
            let row_tasks = needed.next_multiple_of(threads).min(m / HEIGHT).max(needed);
            (row_tasks, threads.div_ceil(row_tasks))
        };
        Self { rows: (row_tasks, STRIP), cols: (column_tasks, 4 * LANES) }
    }

    /// `work` gets a part of C, and that part's first row and column.
    pub fn run(self, c: Out, work: impl Fn(Out, (usize, usize)) + Sync) {
        if (self.rows.0, self.cols.0) == (1, 1) {
            return work(c, (0, 0));
        }
        let (m, n) = c.dims();
        let rows = split(0..m, self.rows.0, self.rows.1);
        let cols = split(0..n, self.cols.0, self.cols.1);
        let tasks = Vec::from_iter(cols.flat_map(|cols| rows.clone().map(move |rows| (rows, cols.clone()))));
        tasks.into_par_iter().with_max_len(1).for_each(|(rows, cols)| {
            let corner = (rows.start, cols.start);
            // SAFETY: the tasks tile C without overlap.
            work(unsafe { c.part(rows, cols) }, corner);
        });
    }
}
