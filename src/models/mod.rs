//! Models: what trains, and the frozen target that a draft imitates.

mod audio;
mod build;
mod causal_lm;
mod checks;
mod comparable;
mod config;
mod decoder;
mod decoding;
mod drafts;
mod estimate;
mod experts;
mod families;
mod fractus;
mod head;
mod kinds;
mod loading;
mod lora;
mod plan;
mod prune;
mod spec;
mod state_dict;
mod traits;
pub mod vocabulary;

pub use audio::{AudioProcessor, AudioPrompt, AudioSpec};
pub use build::{BuildOptions, WeightPrecision};
pub use comparable::ModelSettings;
pub use config::{ModelConfig, StatesMode, TargetConfig};
pub use decoder::{Decoder, HiddenStates, StatesRequest};
pub use decoding::{CausalLm, Decoding, DraftRequest, Drafter, Feed, FiniteCheck, HiddenLayer, is_finite};
#[cfg(test)]
pub use decoding::{Choose, Features};
pub use drafts::is_draft_config;
pub use head::{Head, logits_bytes, training_logits_bytes};
pub use loading::{
    ADAPTER_PREFIX, ADAPTER_WEIGHTS, BaseModel, GenerationConfig, Lineage, LogitsSettings, ModelFiles,
    random_decoder, weight_files, weights_hash,
};
pub use lora::LoraConfig;
pub use plan::{ModelPlan, select};
pub use prune::{PruneConfig, Pruning, most_important};
pub use spec::{BuildContext, Dimensions, DraftMethod, ModelSpec};
pub use state_dict::{AdapterDict, StateDict};
pub use traits::{CONFIDENCE, Drafting, Model, Pass, Predictions, ROUTER_STATISTICS};
pub use vocabulary::Vocabulary;
