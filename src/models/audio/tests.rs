//! The front end and the encoder against the method's original code.

use candle_core::{Device, Tensor};

use super::*;
use crate::data::audio::read_clip;
use crate::ops::Backend;
use crate::ops::tests::assert_close;
use crate::testing::{fixture, open};

#[test]
fn the_mel_and_the_embeddings_match() {
    let expected = candle_core::safetensors::load(fixture("voxtral/clip.safetensors"), &Device::Cpu).unwrap();
    let samples = read_clip(&fixture("voxtral/clip.wav")).unwrap();
    let mel = Tensor::from_vec(mel::log_mel(&samples, 3000, 128), (3000, 128), &Device::Cpu).unwrap();
    assert_close(
        &mel.narrow(0, 0, 200).unwrap().t().unwrap(),
        &expected["mel_first_200_frames"],
        1e-4,
        "mel",
    );
    let target = open("voxtral/target");
    let prompt = AudioProcessor::load(&target, &Backend::CPU)
        .unwrap()
        .prompt(&target.audio_prompt(None).unwrap(), &samples, &target.load(&Backend::CPU).unwrap())
        .unwrap();
    let overrides = prompt.overrides.unwrap();
    assert_close(&overrides.embeddings, &expected["audio_embeds"], 1e-4, "embeddings");
    assert!(overrides.at.into_iter().eq(3..378));
}
