//! Accepting proposals so that the target's distribution is kept exactly (Leviathan, Kalman and Matias, 2023;
//! Chen et al., 2023).

use super::sampling::Distribution;
use crate::random::Key;

/// A draft's token, and what it was drawn from.
pub struct Proposal {
    pub token: u32,
    pub distribution: Distribution,
}

/// The tokens to commit. `target` has a distribution for each proposal's place, and for the one after.
pub fn verify(proposals: &[Proposal], target: &[Distribution], key: Key) -> Vec<u32> {
    let mut committed = Vec::new();
    for (slot, (Proposal { token, distribution }, target)) in proposals.iter().zip(target).enumerate() {
        let (coin, redraw) = (key.purpose("accept").with(slot).uniform(), key.purpose("redraw"));
        if coin * distribution.probability(*token as usize) >= target.probability(*token as usize) {
            committed
                .push(target.draw_beyond(Some(distribution), redraw).unwrap_or_else(|| target.draw(redraw)));
            return committed;
        }
        committed.push(*token);
    }
    committed.push(target[proposals.len()].draw(key));
    committed
}
