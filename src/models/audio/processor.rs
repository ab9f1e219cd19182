//! Turning clips into prompts that ask for their transcripts.

use candle_core::Tensor;

use super::encoder::Encoder;
use super::spec::{AudioPrompt, PromptRequest};
use crate::data::Sample;
use crate::data::audio::SAMPLE_RATE;
use crate::error::{Error, Result};
use crate::models::decoding::{CausalLm, Feed};
use crate::models::loading::BaseModel;
use crate::ops::Backend;

impl BaseModel {
    /// The prompt tokens around a clip. Reads no weights. Without a `language`, the model detects it.
    pub fn audio_prompt(&self, language: Option<&str>) -> Result<AudioPrompt> {
        let tokenizer = self.files.tokenizer()?;
        let source = &self.files.source;
        let request = PromptRequest {
            language,
            source,
            tokenizer: tokenizer.as_deref(),
            generation: &self.generation.json,
        };
        let prompt = (self.require_audio()?.prompt)(&request)?;
        let tokens = [&prompt.before, &prompt.detected, &prompt.after].into_iter().flatten();
        let outside = tokens.copied().find(|&id| id as usize >= self.decoder.vocab_size);
        match outside {
            Some(id) => Err(Error::input(format!(
                "{}: the prompt needs the token id {id}, which is outside the vocabulary",
                source.name
            ))),
            None => Ok(prompt),
        }
    }

    /// Refuses a clip of this many samples if it is too long for the model.
    pub fn check_clip(&self, prompt: &AudioPrompt, samples: usize) -> Result<()> {
        let audio = self.require_audio()?;
        let length = audio.prompt_length(prompt, samples);
        let seconds = |samples: usize| samples as f64 / SAMPLE_RATE as f64;
        let problem = match audio.max_samples() {
            Some(most) if samples > most => {
                format!(
                    "it lasts {:.1} s, but the model accepts {:.0} s at most",
                    seconds(samples),
                    seconds(most)
                )
            }
            _ if length >= self.decoder.max_positions => {
                format!("its {length} tokens fill the model's whole context")
            }
            _ => return Ok(()),
        };
        Err(Error::input(problem).hint("split the clip"))
    }
}

pub struct AudioProcessor(Encoder);

impl AudioProcessor {
    pub fn load(model: &BaseModel, backend: &Backend) -> Result<Self> {
        Encoder::load(model, backend).map(Self)
    }

    /// `samples` are mono, at [`SAMPLE_RATE`].
    pub fn encode(&self, samples: &[f32]) -> Result<Tensor> {
        self.0.encode(samples)
    }

    /// Builds the prompt for a clip. The decoder runs only if the language must be detected.
    pub fn prompt(&self, prompt: &AudioPrompt, samples: &[f32], decoder: &dyn CausalLm) -> Result<Sample> {
        let spec = &self.0.spec;
        let mut tokens = prompt.before.clone();
        tokens.extend(
            spec.token().map(|token| vec![token; spec.audio_tokens(samples.len())]).unwrap_or_default(),
        );
        let mut sample = Sample::unlabelled(tokens).with_audio(spec.token(), self.encode(samples)?);
        let detected = likeliest(decoder, &sample, &prompt.detected)?;
        sample.tokens.extend(detected.iter().chain(&prompt.after));
        sample.labelled.resize(sample.tokens.len(), false);
        Ok(sample)
    }
}

/// The candidate that the model finds likeliest after the prompt.
fn likeliest(model: &dyn CausalLm, prompt: &Sample, candidates: &[u32]) -> Result<Option<u32>> {
    if candidates.is_empty() {
        return Ok(None);
    }
    let feed = Feed { sequence: 0, tokens: &prompt.tokens, committed: prompt.tokens.len(), outputs: 1 };
    let state =
        model.start_decoding(std::slice::from_ref(prompt), &[prompt.tokens.len()], &[])?.advance(&[feed])?;
    let logits: Vec<f32> = model.head().backend.read(&model.head().logits(&state, 0..1)?)?;
    Ok(candidates
        .iter()
        .copied()
        .max_by(|&a, &b| logits[a as usize].total_cmp(&logits[b as usize]).then(b.cmp(&a))))
}
