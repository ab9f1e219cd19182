//! Loss terms, and the driver that scores them through the head.

mod dpace;
mod driver;
mod plain;
mod scores;
mod tally;
mod term;
#[cfg(test)]
mod tests;

pub use driver::{Losses, Normalisers};
pub use scores::Scores;
pub use tally::Tally;
pub use term::{Form, LossTerm, NamedTerm};

crate::parts::register_tables! {
    /// Any mix of loss terms. Each is a weighted mean over the predictions of the whole step. Without
    /// this table, the loss is cross-entropy.
    pub struct LossConfig: dyn LossTerm {
        cross_entropy::CrossEntropy,
        kl::Kl,
        total_variation::TotalVariation,
        lk::Lk,
        confidence::Confidence,
        feature::Feature,
        load_balance::LoadBalance,
    }
}

impl Default for LossConfig {
    fn default() -> Self {
        toml::from_str("cross_entropy = {}").expect("every key of cross-entropy has a default")
    }
}
