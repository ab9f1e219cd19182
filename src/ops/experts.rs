//! Dispatching each token to its top k experts, and combining their outputs. In between, rows are sorted by expert, so that each
//! expert's weights are read once.

use std::sync::Arc;

use candle_core::{Result, Tensor, bail};

use super::cpu::math::{dot, exp, max};
use super::cpu::{map_rows, read, row};
use super::cuda::Tiles;
use super::{Backend, Linear, Tape, Value, reference};

pub struct Dispatch {
    /// Each token's experts, as `[tokens, k]`, with the highest gate first.
    pub choices: Tensor,
    /// The number of tokens that each expert gets.
    pub counts: Tensor,
    order: Order,
}

enum Order {
    Sorted {
        counts: Arc<[usize]>,
        /// For each row, its token and its expert.
        sources: Vec<u32>,
        owners: Vec<u32>,
        /// For each choice, its row.
        places: Arc<[u32]>,
    },
    Tiled(Tiles),
}

impl Dispatch {
    /// Token t goes to the `k` largest of the f32 `gates` in row `gate_rows[t]`.
    pub fn new(backend: &Backend, gates: &Tensor, gate_rows: &[u32], k: usize) -> Result<Self> {
        let (rows, experts) = gates.dims2()?;
        if k > experts || gate_rows.iter().any(|&row| row as usize >= rows) {
            bail!("dispatch: {k} choices and their rows of gates do not fit {gates:?}");
        } else if let Some(gpu) = &backend.gpu {
            let (choices, counts, tiles) = gpu.dispatch(&gates.contiguous()?, gate_rows, k)?;
            return Ok(Self { choices, counts, order: Order::Tiled(tiles) });
        }
        let best = gates.to_vec2::<f32>()?.into_iter().map(|mut gates| {
            let next = |_| {
                let best =
                    (1..experts).fold(0, |best, other| if gates[other] > gates[best] { other } else { best });
                gates[best] = f32::NEG_INFINITY;
                best as u32
            };
            (0..k).map(next).collect()
        });
        let best: Vec<Vec<u32>> = best.collect();
        let choices = Vec::from_iter(gate_rows.iter().flat_map(|&row| &best[row as usize]).copied());
        let mut order = Vec::from_iter(0..choices.len());
        order.sort_by_key(|&choice| choices[choice]);
        let mut counts = vec![0; experts];
        let mut places = vec![0; order.len()];
        for (place, &choice) in (0..).zip(&order) {
            counts[choices[choice] as usize] += 1;
            places[choice] = place;
        }
        let (sources, owners) = order.iter().map(|&choice| ((choice / k) as u32, choices[choice])).unzip();
        Ok(Self {
            choices: Tensor::from_vec(choices, (gate_rows.len(), k), gates.device())?,
            counts: Tensor::from_iter(counts.iter().map(|&count| count as u32), gates.device())?,
            order: Order::Sorted { counts: counts.into(), sources, owners, places: places.into() },
        })
    }

    /// The routing weights: each token's softmax of `logits`, at its chosen experts. With `renormalise`, the softmax
    /// is over the chosen experts only.
    pub fn weights(&self, tape: &Tape, logits: &Value, renormalise: bool) -> Result<Value> {
        let (tokens, k) = self.choices.dims2()?;
        let (rows, experts) = logits.tensor.dims2()?;
        if rows != tokens || experts != self.counts.elem_count() {
            bail!("routing weights: {:?} do not fit {logits:?}", self.choices);
        } else if let Some(gpu) = &tape.backend.gpu {
            return gpu.routing_weights(tape, logits, &self.choices, renormalise);
        } else if !tape.backend.fast() {
            return tape.plain(&[logits], &[], |t| {
                reference::layers::routing_weights(&t[0], &self.choices, renormalise)
            });
        }
        let choices: Vec<u32> = self.choices.flatten_all()?.to_vec1()?;
        let all = &*read::<f32>(&logits.tensor)?;
        let probabilities = map_rows(tokens, experts, |token, probabilities| {
            let logits = row(all, token, experts);
            let top = max(logits);
            let is_included =
                |expert: &usize| !renormalise || row(&choices, token, k).contains(&(*expert as u32));
            (0..experts)
                .filter(is_included)
                .for_each(|expert| probabilities[expert] = exp(logits[expert] - top));
            let total: f32 = probabilities.iter().sum();
            probabilities.iter_mut().for_each(|probability| *probability /= total);
        })?;
        let weights = probabilities.gather(&self.choices, 1)?;
        tape.record(&[logits], &[], weights.clone(), move |grad| {
            let (probabilities, weights, grad) =
                (&*read::<f32>(&probabilities)?, &*read::<f32>(&weights)?, &*read::<f32>(&grad)?);
            let d_logits = map_rows(tokens, experts, |token, out| {
                let (probabilities, grad) = (row(probabilities, token, experts), row(grad, token, k));
                row(&choices, token, k)
                    .iter()
                    .zip(grad)
                    .for_each(|(&expert, &grad)| out[expert as usize] = grad);
                let mean = dot(grad, row(weights, token, k));
                out.iter_mut()
                    .zip(probabilities)
                    .for_each(|(out, probability)| *out = probability * (*out - mean));
            });
            Ok(vec![Some(d_logits?)])
        })
    }

    /// Copies each token's row once for each of its experts, sorted by expert.
    pub fn spread(&self, tape: &Tape, x: &Value) -> Result<Value> {
        match &self.order {
            Order::Sorted { sources, .. } => tape.select_rows(x, sources),
            Order::Tiled(tiles) => tiles.spread(tape, x),
        }
    }

    /// Applies to each sorted row its expert's linear layer in the stack.
    pub fn project(&self, tape: &Tape, x: &Value, stack: &Linear) -> Result<Value> {
        match &self.order {
            Order::Sorted { counts, .. } => tape.grouped(x, stack, counts),
            Order::Tiled(tiles) => tiles.project(tape, x, stack),
        }
    }

    /// Multiplies each sorted row by its expert's element of the column `scales`.
    pub fn scale(&self, tape: &Tape, x: &Value, scales: &Value) -> Result<Value> {
        let factors = match &self.order {
            Order::Sorted { owners, .. } => tape.select_rows(scales, owners)?,
            Order::Tiled(tiles) => tiles.rows_of(tape, scales)?,
        };
        tape.scale_rows(x, &factors)
    }

    /// For each token, the weighted sum of its experts' rows. `weights` is `[tokens, k]`.
    pub fn combine(&self, tape: &Tape, x: &Value, weights: &Value) -> Result<Value> {
        match &self.order {
            Order::Sorted { places, .. } => tape.mix_rows(x, places, weights),
            Order::Tiled(tiles) => tiles.combine(tape, x, weights),
        }
    }
}
