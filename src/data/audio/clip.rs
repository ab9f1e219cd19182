//! Decoding an audio file to mono samples at one rate.

use std::error::Error as StdError;
use std::io::{Cursor, ErrorKind};
use std::path::Path;

use bytes::Bytes;
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler, WindowFunction};
use symphonia::core::codecs::audio::well_known::CODEC_ID_MP3;
use symphonia::core::errors::Error as AudioError;
use symphonia::core::formats::TrackType;
use symphonia::core::formats::probe::Hint;
use symphonia::core::io::{MediaSource, MediaSourceStream};

use crate::error::{FileContext, Result};
use crate::io::InputFile;

pub const SAMPLE_RATE: usize = 16_000;
const MAX_SECONDS: usize = 3600;
const RATES: std::ops::RangeInclusive<usize> = 1000..=768_000;

type Problem = Box<dyn StdError>;

/// The bytes of an audio file.
pub enum Encoded<'a> {
    File(&'a Path),
    Memory(Bytes),
}

/// The mean of a clip's channels, at the clip's own rate.
struct Decoded {
    samples: Vec<f32>,
    rate: usize,
}

/// The mean of the clip's channels, at [`SAMPLE_RATE`].
pub fn read_clip(path: &Path) -> Result<Vec<f32>> {
    Encoded::File(path).read(path)
}

impl Encoded<'_> {
    /// The mean of its channels, at [`SAMPLE_RATE`]. Messages call it `name`.
    pub fn read(self, name: &Path) -> Result<Vec<f32>> {
        named(resample(self.decode(name)?), name)
    }

    /// The number of samples that `read` gives. A header can be wrong, so the clip is decoded, but not resampled.
    pub fn length(self, name: &Path) -> Result<usize> {
        let Decoded { samples, rate } = self.decode(name)?;
        // The resampler rounds this way, which exact arithmetic would sometimes miss by one.
        Ok((SAMPLE_RATE as f64 / rate as f64 * samples.len() as f64).ceil() as usize)
    }

    fn decode(self, name: &Path) -> Result<Decoded> {
        match self {
            Self::Memory(bytes) => named(decode(Box::new(Cursor::new(bytes))), name),
            Self::File(path) => {
                let file = InputFile::open(path)?;
                let decoded = named(decode(Box::new(file.raw()?)), name);
                file.check().and(decoded)
            }
        }
    }
}

fn named<T>(result: Result<T, Problem>, name: &Path) -> Result<T> {
    result
        .reading(name)
        .map_err(|error| error.hint("a clip must be a whole WAV, FLAC, MP3 or Ogg Vorbis file"))
}

fn decode(source: Box<dyn MediaSource>) -> Result<Decoded, Problem> {
    let stream = MediaSourceStream::new(source, Default::default());
    let mut format = symphonia::default::get_probe().probe(
        &Hint::new(),
        stream,
        Default::default(),
        Default::default(),
    )?;
    let track = format.default_track(TrackType::Audio).ok_or("it has no audio")?;
    let id = track.id;
    let codec =
        track.codec_params.as_ref().and_then(|codec| codec.audio()).ok_or("its codec is not known")?;
    // An MP3's length is only estimated.
    let claimed = track.num_frames.filter(|_| codec.codec != CODEC_ID_MP3).unwrap_or(0) as usize;
    let mut decoder = symphonia::default::get_codecs().make_audio_decoder(codec, &Default::default())?;
    let mut mono = Vec::new();
    let mut interleaved = Vec::<f32>::new();
    let mut rate = None;
    loop {
        let packet = match format.next_packet() {
            Ok(Some(packet)) if packet.track_id == id => packet,
            Ok(Some(_)) => continue,
            Ok(None) => break,
            Err(AudioError::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => break,
            Err(error) => return Err(error.into()),
        };
        let block = decoder.decode(&packet)?;
        let here = block.spec().rate() as usize;
        let channels = block.spec().channels().count().max(1);
        if *rate.get_or_insert(here) != here || !RATES.contains(&here) {
            return Err(format!("its sample rate of {here} changes or is out of range").into());
        }
        block.copy_to_vec_interleaved(&mut interleaved);
        mono.extend(
            interleaved.chunks_exact(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32),
        );
        if mono.len() > MAX_SECONDS * here {
            return Err("it is longer than the limit of one hour".into());
        }
    }
    if !mono.iter().all(|sample| sample.is_finite()) {
        return Err("some of its samples are not numbers".into());
    }
    let rate = rate.filter(|_| !mono.is_empty()).ok_or("it has no samples")?;
    // Decoders pass over damage in silence. A file that was written to a pipe claims many hours.
    if (mono.len() + rate / 10..=MAX_SECONDS * rate).contains(&claimed) {
        return Err(
            format!("it is damaged or cut short, with {} of its {claimed} samples", mono.len()).into()
        );
    }
    Ok(Decoded { samples: mono, rate })
}

fn resample(Decoded { samples, rate }: Decoded) -> Result<Vec<f32>, Problem> {
    if rate == SAMPLE_RATE {
        return Ok(samples);
    }
    // Blocks of an even number of samples on both sides make the filter's delay a whole number of them.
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
