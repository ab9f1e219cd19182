//! The log's metrics as a TensorBoard event file: `Event` messages in TFRecord frames.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crc::{CRC_32_ISCSI, Crc};
use prost::encoding::{bytes, double, float, string, uint64};

use crate::error::{FileContext, Result};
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

impl Events {
    /// Starts anew, so that a resume leaves no step twice.
    pub fn create(run: &Path) -> Result<Self> {
        let path = run.join(FOLDER).join(FILE);
        let file = fs::create_dir_all(run.join(FOLDER)).and_then(|()| File::create(&path)).writing(&path)?;
        let mut events = Self { file, path };
        events.write(|event| string::encode(3, &"brain.Event:2".to_owned(), event))?;
        Ok(events)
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
        self.write(|event| {
            uint64::encode(2, &step, event);
            bytes::encode(5, &summary, event);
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
