//! The keys of `[model]` that change what a metric means, and so decide whether two runs are comparable.

use serde_json::{Value, json};

/// Reads a finished run's `[model]` keys by name: the recipe's value, or else the one that the run derived.
pub struct ModelSettings<F>(pub F);

impl<F: Fn(&str) -> Value> ModelSettings<F> {
    /// Which tokens a draft predicts, or `None` for a model that predicts only the next token.
    pub fn predictions(&self) -> Option<Value> {
        let slots = ["depth", "block_size", "chain"].map(&self.0);
        if slots.iter().all(Value::is_null) && self.0("anchors").is_null() {
            return None;
        }
        Some(json!([self.0("kind"), slots, self.0("sample_from_anchor")]))
    }

    /// The settings of the loss weights of a draft's positions.
    pub fn slot_weights(&self) -> Value {
        json!(["depth_decay", "slot_decay_gamma", "slot_weighting"].map(&self.0))
    }

    /// Whether the draft has several positions, with loss weights that decay from one to the next.
    pub fn has_decaying_slot_weights(&self) -> bool {
        let decays = self.0("depth_decay").as_f64().is_some_and(|decay| decay != 1.0)
            || self.0("slot_decay_gamma").is_number();
        let has_one_slot = self.0("depth") == 1 || self.0("block_size") == 2;
        decays && !has_one_slot
    }

    /// Whether no prediction depends on later tokens.
    pub fn is_causal(&self) -> bool {
        self.0("routing") != "last"
    }
}
