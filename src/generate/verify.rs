//! Rejection sampling that keeps the target's distribution exactly (Leviathan, Kalman and Matias, 2023; Chen et al.,
//! 2023). The target chooses a token for every position at once, and a proposal is accepted if it is that token.

use crate::ops::{Draw, Proposal};
use crate::random::Key;

/// The random numbers for each proposal, and for the bonus token. Only the first rejection counts, so all proposals
/// share one number for resampling.
pub fn draws(proposals: &[Proposal], key: Key) -> impl Iterator<Item = Draw> {
    let point = key.purpose("redraw").uniform();
    let thresholds = (0..).map(move |slot| key.purpose("accept").with(slot).uniform());
    let checks =
        proposals.iter().copied().zip(thresholds).map(move |against| Draw { point, against: Some(against) });
    checks.chain([Draw { point: key.uniform(), against: None }])
}

/// The accepted proposals and one token more, if the target's `chosen` tokens reach that far.
pub fn committed(proposals: &[Proposal], chosen: &[u32]) -> Option<Vec<u32>> {
    let accepted =
        proposals.iter().zip(chosen).take_while(|(proposal, token)| proposal.token == **token).count();
    chosen.get(..=accepted).map(<[u32]>::to_vec)
}
