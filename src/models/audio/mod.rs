//! From a clip to a prompt: the log-mel spectrogram, Whisper's encoder, and the tokens around its output.

mod encoder;
mod mel;
mod processor;
mod spec;
#[cfg(test)]
mod tests;

pub use processor::AudioProcessor;
pub use spec::{
    AudioEmbedding, AudioPrompt, AudioSpec, EncoderSpec, PromptRequest, whisper_layer, whisper_projections,
};
