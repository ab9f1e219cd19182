//! The log's metrics as a TensorBoard event file: `Event` messages in TFRecord frames.

use std::fs::{self, File};
use std::io::{BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crc::{CRC_32_ISCSI, Crc};
use prost::encoding::{bytes, double, float, string, uint64};

use crate::error::{FileContext, Result};
use crate::eval::texts::Texts;
use crate::metric::Metrics;

pub const FOLDER: &str = "tensorboard";
const FILE: &str = "events.out.tfevents.0.runner";

pub struct Events {
    file: File,
    path: PathBuf,
}

fn checksum(data: &[u8]) -> [u8; 4] {
    static CASTAGNOLI: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);
    CASTAGNOLI.checksum(data).rotate_right(15).wrapping_add(0xA282_EAD8).to_le_bytes()
}

/// Reads past one frame, if it is whole.
fn frame_size(reader: &mut impl Read) -> Option<u64> {
    let mut head = [0; 12];
    reader.read_exact(&mut head).ok()?;
    let length = u64::from_le_bytes(*head.first_chunk()?);
    let mut rest = Vec::new();
    reader.take(length.checked_add(4)?).read_to_end(&mut rest).ok()?;
    let (event, sum) = rest.split_last_chunk()?;
    (event.len() as u64 == length && checksum(event) == *sum).then_some(16 + length)
}

impl Events {
    /// Truncates the file to the events of the log's first `lines`, so that a resume repeats no step. Returns how
    /// many of those events the file had.
    pub fn open(run: &Path, lines: usize) -> Result<(Self, usize)> {
        Self::open_in(&run.join(FOLDER), lines)
    }

    pub fn open_in(folder: &Path, lines: usize) -> Result<(Self, usize)> {
        let path = folder.join(FILE);
        fs::create_dir_all(folder).writing(&path)?;
        let file = File::options().create(true).read(true).append(true).open(&path).writing(&path)?;
        let mut reader = BufReader::new(&file);
        // The first frame names the format.
        let sizes = std::iter::from_fn(|| frame_size(&mut reader)).take(lines.saturating_add(1));
        let (frames, bytes) = sizes.fold((0usize, 0), |(frames, bytes), size| (frames + 1, bytes + size));
        file.set_len(bytes).writing(&path)?;
        let mut events = Self { file, path };
        if frames == 0 {
            events.write(|event| string::encode(3, &"brain.Event:2".to_owned(), event))?;
        }
        Ok((events, frames.saturating_sub(1)))
    }

    /// TensorBoard groups the tags by what stands before their first slash.
    pub fn append(&mut self, step: u64, metrics: &Metrics) -> Result<()> {
        let mut summary = Vec::new();
        for (name, &metric) in metrics {
            let mut value = Vec::new();
            string::encode(1, &name.replacen('.', "/", 1), &mut value);
            float::encode(2, &(metric as f32), &mut value);
            bytes::encode(1, &value, &mut summary);
        }
        self.write_summary(step, &summary)
    }

    /// Each is a tensor of one string, for the `text` plugin. That shows Markdown, so the text is indented as code.
    pub fn append_texts(&mut self, texts: &Texts) -> Result<()> {
        const DT_STRING: u64 = 7;
        let mut plugin = Vec::new();
        let mut metadata = Vec::new();
        let mut summary = Vec::new();
        string::encode(1, &"text".to_owned(), &mut plugin);
        bytes::encode(1, &plugin, &mut metadata);
        for (number, sample) in texts.samples.iter().enumerate() {
            let mut tensor = Vec::new();
            let mut value = Vec::new();
            uint64::encode(1, &DT_STRING, &mut tensor);
            let shown = format!("    {}\n\n→ {}", sample.prompt, sample.text)
                .replace('\r', " ")
                .replace('\n', "\n    ");
            string::encode(8, &shown, &mut tensor);
            string::encode(1, &format!("samples/{number}"), &mut value);
            bytes::encode(8, &tensor, &mut value);
            bytes::encode(9, &metadata, &mut value);
            bytes::encode(1, &value, &mut summary);
        }
        self.write_summary(texts.step, &summary)
    }

    fn write_summary(&mut self, step: u64, summary: &Vec<u8>) -> Result<()> {
        self.write(|event| {
            uint64::encode(2, &step, event);
            bytes::encode(5, summary, event);
        })
    }

    fn write(&mut self, fill: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        let mut event = Vec::new();
        double::encode(1, &SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(), &mut event);
        fill(&mut event);
        let length = (event.len() as u64).to_le_bytes();
        self.file
            .write_all(&[&length[..], &checksum(&length), &event, &checksum(&event)].concat())
            .writing(&self.path)
    }
}
