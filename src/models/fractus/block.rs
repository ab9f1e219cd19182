//! One block: linear attention, the router, and the experts.

use candle_core::{Result, Tensor};

use super::config::{Routing, Shape};
use super::router::SHARPNESS;
use crate::ops::{Activation, Gelu, Levels, Linear, Norm, Oscillators, Param, Routes, Tape, Value};

const EPS: f32 = 1e-5;

#[derive(Clone)]
pub struct Block {
    pub shape: Shape,
    pub params: Vec<Param>,
    /// Reduces a row to the number that sets its phases.
    pub probe: Linear,
    pub directions: Tensor,
}

/// A block's side outputs, without gradients.
pub struct Trace {
    /// The attention's recurrent state, for each level.
    pub state: Tensor,
    /// The number of tokens routed to each expert.
    pub counts: Tensor,
}

impl Block {
    fn param(&self, name: &str) -> Param {
        let own = |param: &&Param| param.name().splitn(3, '.').nth(2) == Some(name);
        self.params.iter().find(own).expect("the config lists every weight").clone()
    }

    fn stack(&self, weight: &str, bias: Option<&str>) -> Linear {
        Linear::new(self.param(weight), bias.map(|bias| self.param(bias)))
    }

    fn norm(&self, tape: &Tape, h: &Value, name: &str) -> Result<Value> {
        let [weight, bias] = ["weight", "bias"].map(|kind| self.param(&format!("{name}.{kind}")));
        tape.norm(h, &Norm::new(weight, Some(bias), EPS, true))
    }

    /// The residual stream and the load-balance term.
    pub fn forward(&self, tape: &Tape, h: &Value, levels: &Levels) -> Result<([Value; 2], Trace)> {
        let rows = levels.spans.iter().map(|span| span.len()).sum();
        let x = self.norm(tape, h, "norm_attn")?;
        let qkv = self.stack("attn.w_qkv", Some("attn.b_qkv"));
        let part = |only: usize| {
            tape.grouped(&x, &qkv, &(0..3).map(|part| if part == only { rows } else { 0 }).collect())
        };
        let level_logits = tape.weight(&self.param("attn.level_logits"), self.shape.n_levels)?;
        let (mixed, state) =
            tape.linear_attention([&part(0)?, &part(1)?, &part(2)?], &level_logits, levels)?;
        let h = tape
            .add(h, &tape.grouped(&mixed, &self.stack("attn.w_out", Some("attn.b_out")), &[rows].into())?)?;

        let (deciding, deciders) = match self.shape.routing {
            Routing::Token => (h.clone(), (0..rows as u32).collect()),
            Routing::Last => {
                let last = Vec::from_iter(levels.spans.iter().map(|span| span.end as u32 - 1));
                (
                    tape.select_rows(&h, &last)?,
                    (0..).zip(&*levels.spans).flat_map(|(row, span)| vec![row; span.len()]).collect(),
                )
            }
        };
        let params =
            ["omega", "coupling_u", "coupling_lambda"].map(|name| self.param(&format!("kuramoto.{name}")));
        let oscillators = Oscillators {
            params,
            directions: self.directions.clone(),
            sharpness: SHARPNESS / self.shape.gate_temperature,
            top_k: self.shape.top_k,
        };
        let signal = tape.linear(&self.norm(tape, &deciding, "norm_kur")?, &self.probe)?;
        let routes = tape.route_by_phase(&signal, &oscillators, &deciders)?;
        let added = self.experts(tape, &self.norm(tape, &h, "norm_moe")?, &routes)?;
        Ok(([tape.add(&h, &added)?, routes.balance], Trace { state, counts: routes.dispatch.counts }))
    }

    fn experts(&self, tape: &Tape, u: &Value, Routes { dispatch, weights, .. }: &Routes) -> Result<Value> {
        let half = |x: &Value, half: usize| {
            let name = |matrix: &str| format!("moe.{matrix}{half}");
            let bias = format!("moe.b{half}");
            if self.shape.siren_rank == 0 {
                return dispatch.project(tape, x, &self.stack(&name("w"), Some(&bias)));
            }
            let scales = tape.weight(&self.param(&name("scale")), 1)?;
            let narrow = dispatch.project(tape, x, &self.stack(&name("V"), None))?;
            dispatch.project(
                tape,
                &dispatch.scale(tape, &narrow, &scales)?,
                &self.stack(&name("U"), Some(&bias)),
            )
        };
        let outputs =
            half(&tape.activate(&half(&dispatch.spread(tape, u)?, 1)?, Activation::Gelu(Gelu::Tanh))?, 2)?;
        dispatch.combine(tape, &outputs, weights)
    }
}
