//! Whisper's log-mel spectrogram.

use std::f64::consts::TAU;

use rayon::prelude::*;
use realfft::RealFftPlanner;

use crate::data::audio::SAMPLE_RATE;

const WINDOW: usize = 400;
pub const HOP: usize = 160;

/// Slaney's mel scale is linear up to 1 kHz, which is mel 15, and then rises by 6.4 in 27 steps.
fn hertz(mel: f64) -> f64 {
    if mel < 15.0 { mel * 1000.0 / 15.0 } else { 1000.0 * 6.4f64.powf((mel - 15.0) / 27.0) }
}

/// Triangles of equal area from 0 to half the sample rate, each as its (frequency bin, weight) pairs.
fn filters(count: usize) -> Vec<Vec<(usize, f64)>> {
    let top = 15.0 + 27.0 * (SAMPLE_RATE as f64 / 2000.0).log(6.4);
    let edges: Vec<f64> =
        (0..count + 2).map(|index| hertz(top * index as f64 / (count + 1) as f64)).collect();
    let triangle = |edges: &[f64]| {
        let weights = (0..=WINDOW / 2).map(|bin| {
            let frequency = (bin * SAMPLE_RATE) as f64 / WINDOW as f64;
            let rise = (frequency - edges[0]) / (edges[1] - edges[0]);
            let fall = (edges[2] - frequency) / (edges[2] - edges[1]);
            (bin, rise.min(fall) * 2.0 / (edges[2] - edges[0]))
        });
        weights.filter(|(_, weight)| *weight > 0.0).collect()
    };
    edges.windows(3).map(triangle).collect()
}

/// The `[frames, bins]` spectrogram of the samples, padded with silence to `frames` hops.
pub fn log_mel(samples: &[f32], frames: usize, bins: usize) -> Vec<f32> {
    let filters = filters(bins);
    let fft = RealFftPlanner::<f64>::new().plan_fft_forward(WINDOW);
    let hann: Vec<f64> =
        (0..WINDOW).map(|index| 0.5 - 0.5 * (TAU * index as f64 / WINDOW as f64).cos()).collect();
    let last = frames * HOP - 1;
    let mut mel = vec![0.0; frames * bins];
    let buffers = || (fft.make_input_vec(), fft.make_output_vec());
    mel.par_chunks_mut(bins).enumerate().for_each_init(buffers, |(signal, spectrum), (frame, out)| {
        for (index, (value, weight)) in signal.iter_mut().zip(&hann).enumerate() {
            // A frame is centred on its hop, and the signal is mirrored at both ends.
            let place = last.abs_diff(last.abs_diff((frame * HOP + index).abs_diff(WINDOW / 2)));
            *value = weight * samples.get(place).copied().map_or(0.0, f64::from);
        }
        fft.process(signal, spectrum).expect("the buffers are the plan's own");
        for (out, filter) in out.iter_mut().zip(&filters) {
            let power: f64 = filter.iter().map(|&(bin, weight)| weight * spectrum[bin].norm_sqr()).sum();
            *out = power.max(1e-10).log10() as f32;
        }
    });
    let floor = mel.iter().copied().fold(f32::MIN, f32::max) - 8.0;
    mel.into_iter().map(|value| (value.max(floor) + 4.0) / 4.0).collect()
}
