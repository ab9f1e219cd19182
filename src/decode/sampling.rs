//! Drawing tokens, and accepting proposals so that the target's distribution is kept exactly
//! (Leviathan, Kalman and Matias, 2023; Chen et al., 2023).

use candle_core::Tensor;

use crate::error::Result;
use crate::model::Head;
use crate::types::Key;

pub enum Distribution {
    Certain(u32),
    Spread(Vec<f32>),
}

/// A draft's token, and what it was drawn from.
pub struct Proposal {
    pub token: u32,
    pub distribution: Distribution,
}

impl Distribution {
    /// One for each hidden state, over the first `limit` tokens.
    pub fn read(head: &Head, states: &Tensor, limit: usize, temperature: f32) -> Result<Vec<Self>> {
        Ok(if temperature < f32::MIN_POSITIVE {
            head.argmax(states, limit)?.into_iter().map(Self::Certain).collect()
        } else {
            head.probabilities(states, limit, temperature)?.into_iter().map(Self::Spread).collect()
        })
    }

    fn chance(&self, token: usize) -> f64 {
        match self {
            Self::Certain(only) => f64::from(*only as usize == token),
            Self::Spread(chances) => chances.get(token).copied().map_or(0.0, f64::from),
        }
    }

    pub fn draw(&self, key: Key) -> u32 {
        self.draw_beyond(None, key).unwrap_or(0)
    }

    /// Draws in proportion to how far each token's chance exceeds its chance under `other`.
    fn draw_beyond(&self, other: Option<&Self>, key: Key) -> Option<u32> {
        let chances = match self {
            Self::Certain(only) => return Some(*only),
            Self::Spread(chances) => chances,
        };
        let excess =
            |token: usize| (self.chance(token) - other.map_or(0.0, |other| other.chance(token))).max(0.0);
        let point = key.uniform() * (0..chances.len()).map(excess).sum::<f64>();
        let mut total = 0.0;
        (0..chances.len() as u32).find(|&token| {
            total += excess(token as usize);
            total > point
        })
    }
}

/// The tokens to commit. `target` has a distribution for each proposal's place, and for the one after.
pub fn verify(proposals: &[Proposal], target: &[Distribution], key: Key) -> Vec<u32> {
    let mut committed = Vec::new();
    for (slot, (Proposal { token, distribution }, target)) in proposals.iter().zip(target).enumerate() {
        let (coin, redraw) = (key.purpose("accept").with(slot).uniform(), key.purpose("redraw"));
        if coin * distribution.chance(*token as usize) >= target.chance(*token as usize) {
            committed
                .push(target.draw_beyond(Some(distribution), redraw).unwrap_or_else(|| target.draw(redraw)));
            return committed;
        }
        committed.push(*token);
    }
    committed.push(target[proposals.len()].draw(key));
    committed
}
