//! Reading an audio file as mono samples at 16 kHz.

use std::path::Path;

use bytes::Bytes;
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler, WindowFunction};

use super::decode::{Decoded, Problem, decode};
use crate::error::{Error, FileContext, Result};
use crate::io::InputFile;

pub const SAMPLE_RATE: usize = 16_000;
const MAX_BYTES: u64 = 2 << 30;
/// Full scale is 1. Float samples may exceed it a little, but far larger ones are integers that were never scaled.
const MAX_AMPLITUDE: f32 = 100.0;

/// The bytes of an audio file.
pub enum Encoded<'a> {
    File(&'a Path),
    Memory(Bytes),
}

/// The mean of the clip's channels, at [`SAMPLE_RATE`].
pub fn read_clip(path: &Path) -> Result<Vec<f32>> {
    Encoded::File(path).read(path)
}

impl Encoded<'_> {
    /// The mean of its channels, at [`SAMPLE_RATE`]. `name` is for error messages.
    pub fn read(self, name: &Path) -> Result<Vec<f32>> {
        with_context(resample(self.decode(name)?), name)
    }

    /// The number of samples that `read` gives. A header can be wrong, so the clip is decoded, but not resampled.
    pub fn length(self, name: &Path) -> Result<usize> {
        let Decoded { samples, rate } = self.decode(name)?;
        // The resampler rounds this way, which exact arithmetic would sometimes miss by one.
        Ok((SAMPLE_RATE as f64 / rate as f64 * samples.len() as f64).ceil() as usize)
    }

    fn decode(self, name: &Path) -> Result<Decoded> {
        let bytes = match self {
            Self::Memory(bytes) => bytes,
            Self::File(path) => {
                let file = InputFile::open(path)?;
                if file.stamp.size > MAX_BYTES {
                    return Err(Error::input(format!(
                        "{} is larger than the limit of 2 GiB",
                        name.display()
                    )));
                }
                let mut bytes = vec![0; file.stamp.size as usize];
                file.read_exact_at(&mut bytes, 0).map(|()| bytes.into())?
            }
        };
        let decoded = with_context(decode(bytes), name)?;
        if let Some(sample) = decoded.samples.iter().find(|sample| sample.abs() > MAX_AMPLITUDE) {
            return Err(Error::input(format!(
                "{} has a sample of {sample:.0}, but float samples must be from -1 to 1; divide 16-bit values by 32768",
                name.display()
            )));
        }
        Ok(decoded)
    }
}

/// A warning shows no hint, so the suggested fix is part of the message.
fn with_context<T>(result: Result<T, Problem>, name: &Path) -> Result<T> {
    result
        .map_err(|problem| format!("{problem}; `ffmpeg -i CLIP CLIP.flac` converts what can be read of it"))
        .reading(name)
}

fn resample(Decoded { samples, rate }: Decoded) -> Result<Vec<f32>, Problem> {
    if rate == SAMPLE_RATE {
        return Ok(samples);
    }
    // An even block size at both rates makes the filter's delay a whole number of samples.
    let unit = (1..=rate).find(|count| (count * SAMPLE_RATE).is_multiple_of(rate)).unwrap_or(rate);
    let block = (rate / 16).next_multiple_of(2 * unit);
    let mut resampler = Fft::<f32>::new_custom(
        rate,
        SAMPLE_RATE,
        block,
        1,
        1,
        WindowFunction::BlackmanHarris2,
        FixedSync::Both,
    )?;
    Ok(resampler
        .process_all(&InterleavedSlice::new(&samples, 1, samples.len())?, samples.len(), None)?
        .take_data())
}

#[cfg(test)]
mod tests {
    use std::f64::consts::TAU;

    use super::*;
    use crate::testing::fixture;

    #[test]
    fn float_samples_on_the_scale_of_integers_are_refused() {
        let read = |sample: f32| {
            let header = b"RIFF\x64\0\0\0WAVEfmt \x10\0\0\0\x03\0\x01\0\x80\x3e\0\0\0\xfa\0\0\x04\0\x20\0data\x40\0\0\0";
            Encoded::Memory([&header[..], &sample.to_le_bytes().repeat(16)].concat().into())
                .read("a.wav".as_ref())
        };
        assert_eq!(read(1.5).unwrap(), [1.5; 16]);
        assert!(read(9000.0).unwrap_err().to_string().contains("a sample of 9000"));
    }

    #[test]
    fn every_format_rate_and_channel_count_gives_the_signal() {
        let lossless =
            ["16k.wav", "44k_stereo.flac", "48k_with_11khz.wav", "8k.wav"].map(|name| (name, 5e-4));
        for (name, tolerance) in lossless.into_iter().chain([("22k.mp3", 0.02), ("32k.ogg", 0.02)]) {
            let samples = read_clip(&fixture("audio/same_signal").join(name)).unwrap();
            assert_eq!(samples.len(), 8000, "{name}");
            for (index, &sample) in samples.iter().enumerate().take(7600).skip(400) {
                let phase = TAU * index as f64 / 16_000.0;
                let expected = 0.4 * (440.0 * phase).sin() + 0.2 * (3000.0 * phase).sin();
                assert!(
                    (f64::from(sample) - expected).abs() < tolerance,
                    "{name}[{index}] is {sample}, not {expected}"
                );
            }
        }
    }
}
