//! From hidden states to a distribution over tokens, and drawing from it.

use std::ops::Range;

use candle_core::Tensor;

use crate::error::Result;
use crate::models::Head;
use crate::ops;
use crate::random::Key;

pub enum Distribution {
    Certain(u32),
    Spread(Vec<f32>),
}

impl Distribution {
    /// One for each hidden state, over the tokens below `limit`. `process` may first change each chunk of
    /// logits, whose rows it is told.
    pub fn read(
        head: &Head,
        states: &Tensor,
        limit: usize,
        temperature: f32,
        process: &dyn Fn(&Tensor, Range<usize>) -> Result<()>,
    ) -> Result<Vec<Self>> {
        let columns = head.below(limit);
        let mut all = Vec::new();
        for rows in head.chunks(states.dim(0)?) {
            let logits = head.logits(states, rows.clone())?;
            process(&logits, rows)?;
            if temperature < f32::MIN_POSITIVE {
                let best: Vec<u32> = ops::argmax(&head.backend, &logits, columns)?.to_vec1()?;
                all.extend(best.into_iter().map(|column| Self::Certain(head.token(column))));
                continue;
            }
            for row in ops::probabilities(&head.backend, &logits, columns, temperature)?.to_vec2()? {
                all.push(Self::Spread(match &head.vocabulary {
                    Some(vocabulary) => vocabulary.spread(&row),
                    None => row,
                }));
            }
        }
        Ok(all)
    }

    /// Each hidden state's likeliest token.
    pub fn argmax(head: &Head, states: &Tensor) -> Result<Vec<u32>> {
        let all = Self::read(head, states, usize::MAX, 0.0, &|_, _| Ok(()))?;
        Ok(all.iter().map(|certain| certain.draw(Key::new(0))).collect())
    }

    pub(super) fn probability(&self, token: usize) -> f64 {
        match self {
            Self::Certain(only) => f64::from(*only as usize == token),
            Self::Spread(probabilities) => probabilities.get(token).copied().map_or(0.0, f64::from),
        }
    }

    pub fn draw(&self, key: Key) -> u32 {
        self.draw_beyond(None, key).unwrap_or(0)
    }

    /// Draws in proportion to how far each token's probability exceeds its probability under `other`.
    pub(super) fn draw_beyond(&self, other: Option<&Self>, key: Key) -> Option<u32> {
        let probabilities = match self {
            Self::Certain(only) => return Some(*only),
            Self::Spread(probabilities) => probabilities,
        };
        let excess = |token: usize| {
            (self.probability(token) - other.map_or(0.0, |other| other.probability(token))).max(0.0)
        };
        let point = key.uniform() * (0..probabilities.len()).map(excess).sum::<f64>();
        let mut total = 0.0;
        (0..probabilities.len() as u32).find(|&token| {
            total += excess(token as usize);
            total > point
        })
    }
}
