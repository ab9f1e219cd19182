//! Decoding an audio file completely, or failing. The samples start and end where ffmpeg's do.

use std::io::{Cursor, ErrorKind};

use bytes::Bytes;
use symphonia::core::codecs::audio::well_known::{CODEC_ID_AAC, CODEC_ID_MP3, CODEC_ID_OPUS};
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder, AudioDecoderOptions};
use symphonia::core::errors::Error as AudioError;
use symphonia::core::formats::TrackType;
use symphonia::core::formats::probe::Hint;
use symphonia::core::io::MediaSourceStream;
use symphonia::core::packet::Packet;

const MAX_SECONDS: usize = 3600;
const RATES: std::ops::RangeInclusive<usize> = 1000..=768_000;
const OPUS_RATE: usize = 48_000;
/// An ID3v1 tag at the end of a FLAC would cost it its last frame.
const ID3V1_BYTES: usize = 128;

pub type Problem = Box<dyn std::error::Error>;

/// The mean of a clip's channels, at the clip's own rate.
pub struct Decoded {
    pub samples: Vec<f32>,
    pub rate: usize,
}

enum Decoder {
    /// symphonia's own adapter builds libopus with CMake, which not every machine has.
    Opus(Box<ropus::Decoder>),
    Other(Box<dyn AudioDecoder>),
}

impl Decoder {
    /// Also returns how many leading samples to skip, according to the codec's header.
    fn new(codec: &AudioCodecParameters) -> Result<(Self, usize), Problem> {
        if codec.codec != CODEC_ID_OPUS {
            // Gapless mode would trim an MP3 to an estimated length, or to the length of its first concatenated part.
            let mut options = AudioDecoderOptions::default();
            options.gapless = codec.codec != CODEC_ID_MP3;
            return Ok((
                Self::Other(symphonia::default::get_codecs().make_audio_decoder(codec, &options)?),
                0,
            ));
        }
        let head = codec.extra_data.as_deref().filter(|head| head.starts_with(b"OpusHead"));
        let Some(&[.., 1..=2, skip_low, skip_high, _, _, _, _, gain_low, gain_high]) =
            head.and_then(|head| head.get(..18))
        else {
            return Err("only mono or stereo Opus in Ogg or WebM is supported".into());
        };
        let mut decoder = ropus::Decoder::new(OPUS_RATE as u32, ropus::Channels::Mono)?;
        decoder.set_gain(i16::from_le_bytes([gain_low, gain_high]).into())?;
        Ok((Self::Opus(decoder.into()), u16::from_le_bytes([skip_low, skip_high]).into()))
    }

    /// Appends the packet's samples to `mono`, and returns their sample rate.
    fn decode(&mut self, packet: &Packet, mono: &mut Vec<f32>) -> Result<usize, Problem> {
        match self {
            Self::Opus(decoder) => {
                let mut block = [0.0; OPUS_RATE * 120 / 1000];
                let count = decoder.decode_float(&packet.data, &mut block, ropus::DecodeMode::Normal)?;
                mono.extend(&block[..count.saturating_sub(packet.trim_end.get() as usize)]);
                Ok(OPUS_RATE)
            }
            Self::Other(decoder) => {
                let block = decoder.decode(packet)?;
                let channels = block.spec().channels().count().max(1);
                let mut interleaved = Vec::<f32>::new();
                block.copy_to_vec_interleaved(&mut interleaved);
                mono.extend(
                    interleaved
                        .chunks_exact(channels)
                        .map(|frame| frame.iter().sum::<f32>() / channels as f32),
                );
                Ok(block.spec().rate() as usize)
            }
        }
    }
}

/// How many samples at this `rate` an M4A's edit list skips. symphonia does not read edit lists.
fn edited_start(bytes: &[u8], rate: usize) -> Option<usize> {
    let file = re_mp4::Mp4::read_bytes(bytes).ok()?;
    let track = file.moov.traks.iter().find(|track| track.mdia.minf.smhd.is_some())?;
    // An empty edit has the time -1.
    let start = track
        .edts
        .as_ref()?
        .elst
        .as_ref()?
        .entries
        .iter()
        .find_map(|edit| i32::try_from(edit.media_time).ok())?;
    (start as usize * rate).checked_div(track.mdia.mdhd.timescale as usize)
}

pub fn decode(mut bytes: Bytes) -> Result<Decoded, Problem> {
    let tag = bytes
        .len()
        .checked_sub(ID3V1_BYTES)
        .filter(|&at| bytes[at..].starts_with(b"TAG") && !bytes.starts_with(b"RIFF"));
    bytes.truncate(tag.unwrap_or(bytes.len()));
    let stream = MediaSourceStream::new(Box::new(Cursor::new(bytes.clone())), Default::default());
    let mut format = symphonia::default::get_probe().probe(
        &Hint::new(),
        stream,
        Default::default(),
        Default::default(),
    )?;
    let track = format.default_track(TrackType::Audio).ok_or("it has no audio")?.clone();
    let codec =
        track.codec_params.as_ref().and_then(|codec| codec.audio()).ok_or("its codec is not known")?;
    let (mut decoder, mut start) = Decoder::new(codec)?;
    let mut samples = Vec::new();
    let mut rate = None;
    loop {
        let packet = match format.next_packet() {
            Ok(Some(packet)) if packet.track_id == track.id => packet,
            Ok(Some(_)) => continue,
            Ok(None) => break,
            Err(AudioError::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => break,
            Err(error) => return Err(error.into()),
        };
        let packet_rate = decoder.decode(&packet, &mut samples)?;
        if *rate.get_or_insert(packet_rate) != packet_rate || !RATES.contains(&packet_rate) {
            return Err(format!("its sample rate of {packet_rate} changes or is out of range").into());
        } else if samples.len() > MAX_SECONDS * packet_rate {
            return Err("it is longer than the limit of one hour".into());
        }
    }
    if !samples.iter().all(|sample| sample.is_finite()) {
        return Err("some of its samples are NaN or infinite".into());
    }
    let rate = rate.ok_or("it has no samples")?;
    let [delay, padding] = [track.delay, track.padding].map(|count| count.unwrap_or(0) as usize);
    let mut claimed = track.num_frames.unwrap_or(0) as usize;
    if codec.codec == CODEC_ID_MP3 {
        start = delay;
        // Without an encoder's tag, its length is only estimated.
        claimed = if delay > 0 { claimed + delay } else { 0 };
        if delay > 0 && samples.len() <= claimed + padding {
            samples.truncate(claimed);
        }
    } else if codec.codec == CODEC_ID_AAC {
        // The length of a raw ADTS stream is only estimated too.
        claimed = if bytes.get(4..8) == Some(b"ftyp") { claimed } else { 0 };
        start = edited_start(&bytes, rate).unwrap_or(0);
    }
    // Decoders skip damaged frames silently. A length above the limit is ignored, since a file that was written to a
    // pipe claims many hours.
    if (samples.len() + 1..=MAX_SECONDS * rate).contains(&claimed) {
        return Err(
            format!("it is damaged or truncated, with {} of its {claimed} samples", samples.len()).into()
        );
    }
    samples.drain(..start.min(samples.len()));
    if samples.is_empty() { Err("it has no samples".into()) } else { Ok(Decoded { samples, rate }) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fixture;

    fn bytes(name: &str) -> Bytes {
        std::fs::read(fixture("formats").join(name)).unwrap().into()
    }

    #[test]
    fn samples_are_ffmpegs() {
        for entry in fixture("formats/clips").read_dir().unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            let [ours, theirs] = [format!("clips/{name}"), format!("decoded/{name}.flac")]
                .map(|path| decode(bytes(&path)).unwrap());
            // A decoder may keep the silence with which the last frame, or that of a joined piece, is filled up.
            let slack =
                if name == "joined.mp3" || name.ends_with("webm") || name == "aac.m4a" { 1152 } else { 0 };
            assert!(
                ours.rate == theirs.rate && ours.samples.len().abs_diff(theirs.samples.len()) <= slack,
                "{name}: {} of {}",
                ours.samples.len(),
                theirs.samples.len()
            );
            let compared = if name == "joined.mp3" { 14_000 } else { usize::MAX };
            let errors = Vec::from_iter(
                ours.samples.iter().zip(&theirs.samples).take(compared).map(|(a, b)| (a - b).powi(2)),
            );
            let error = (errors.iter().sum::<f32>() / errors.len() as f32).sqrt();
            assert!(error < 1e-3, "{name}: {error}");
        }
    }

    #[test]
    fn a_clip_that_has_lost_its_end_is_unreadable() {
        for name in ["aac.m4a", "tagged.mp3", "tag_at_end.flac", "speech.opus"] {
            let whole = bytes(&format!("clips/{name}"));
            assert!(decode(whole.slice(..whole.len() * 19 / 20)).is_err(), "{name}");
        }
    }
}
