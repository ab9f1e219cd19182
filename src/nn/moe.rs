//! A mixture of experts: gated MLPs, of which a router chooses a few for each token. Only those are computed.

use candle_core::Result;

use super::mlp::{Mlp, MlpSpec};
use super::modules::{LinearSpec, NormSpec, Params};
use super::output::norm_if;
use super::sublayer::{LayerInput, Sublayer, Tensors};
use crate::ops::{Activation, Dispatch, Linear, Norm, Param, ParamSpec, Role, Tape, Value};

#[derive(Debug, Clone)]
pub struct RouterSpec {
    /// It gives a logit for each expert.
    pub linear: LinearSpec,
    pub top_k: usize,
    /// Whether the weights of the chosen experts add up to 1.
    pub renormalise: bool,
    /// Set for Gemma's router, which has its own norm and a scale for each expert: the name of the module that holds
    /// `scale` and `per_expert_scale`.
    pub scaled: Option<&'static str>,
}

/// A dense MLP that every token passes through, beside its experts.
#[derive(Debug, Clone)]
pub struct SharedExpertSpec {
    /// Its norm may be that of the experts.
    pub mlp: MlpSpec,
    /// The sigmoid of its one output multiplies the MLP's.
    pub gate: Option<LinearSpec>,
}

#[derive(Debug, Clone)]
pub struct MoeSpec {
    /// The norms of the experts' input, of their weighted sum, and of that sum plus the shared expert.
    pub norm: NormSpec,
    pub experts_norm: Option<NormSpec>,
    pub post_norm: Option<NormSpec>,
    pub router: RouterSpec,
    /// The module that holds the stacked `gate_up_proj` and `down_proj`.
    pub module: &'static str,
    pub intermediate_size: usize,
    pub activation: Activation,
    pub shared: Option<SharedExpertSpec>,
}

impl MoeSpec {
    /// SwiGLU experts under `mlp.experts`, with the router `mlp.gate`.
    pub fn new(
        norm: NormSpec,
        experts: usize,
        top_k: usize,
        intermediate_size: usize,
        renormalise: bool,
    ) -> Self {
        let linear = LinearSpec::new("mlp.gate", norm.size, experts, false);
        Self {
            norm,
            experts_norm: None,
            post_norm: None,
            router: RouterSpec { linear, top_k, renormalise, scaled: None },
            module: "mlp.experts",
            intermediate_size,
            activation: Activation::Silu,
            shared: None,
        }
    }

    fn stacks(&self) -> [ParamSpec; 2] {
        let count = self.router.linear.out_features;
        let width = self.norm.size;
        let inner = self.intermediate_size;
        [("gate_up_proj", [count, 2 * inner, width]), ("down_proj", [count, width, inner])]
            .map(|(name, shape)| ParamSpec::new(format!("{}.{name}", self.module), &shape, Role::Matrix))
    }

    fn router_scales(&self) -> Option<[ParamSpec; 2]> {
        let module = self.router.scaled?;
        let sizes = [("scale", self.norm.size), ("per_expert_scale", self.router.linear.out_features)];
        Some(sizes.map(|(name, size)| ParamSpec::new(format!("{module}.{name}"), &[size], Role::Vector)))
    }

    pub(super) fn tensors(&self) -> Tensors<'_> {
        let mut all = self.shared.as_ref().map(|shared| shared.mlp.tensors()).unwrap_or_default();
        all.linears.extend(self.shared.iter().flat_map(|shared| &shared.gate).chain([&self.router.linear]));
        all.norms.retain(|norm| norm.name != self.norm.name);
        all.norms.extend([&self.norm].into_iter().chain(&self.experts_norm).chain(&self.post_norm));
        all.others.extend(self.stacks().into_iter().chain(self.router_scales().into_iter().flatten()));
        all
    }

    /// The width of a dense MLP that does as much work for a token.
    pub fn active_size(&self) -> usize {
        self.router.top_k * self.intermediate_size
            + self.shared.as_ref().map_or(0, |shared| shared.mlp.up.out_features)
    }

    pub(super) fn build(&self, params: &Params) -> Moe {
        let [gate_up, down] = self.stacks().map(|stack| Linear::new(params.get(&stack.name), None));
        let scales = self.router_scales().map(|specs| specs.map(|spec| params.get(&spec.name)));
        Moe {
            spec: self.clone(),
            norm: self.norm.build(params),
            experts_norm: self.experts_norm.as_ref().map(|norm| norm.build(params)),
            post_norm: self.post_norm.as_ref().map(|norm| norm.build(params)),
            router: self.router.linear.build(params),
            router_norm: scales.clone().map(|[scale, _]| Norm::new(scale, None, self.norm.eps, false)),
            expert_scales: scales.map(|[_, scales]| scales),
            gate_up,
            down,
            shared: self.shared.as_ref().map(|shared| shared.mlp.build(params)),
            shared_gate: self.shared.as_ref().and_then(|shared| Some(shared.gate.as_ref()?.build(params))),
        }
    }
}

pub(super) struct Moe {
    spec: MoeSpec,
    norm: Norm,
    experts_norm: Option<Norm>,
    post_norm: Option<Norm>,
    router: Linear,
    router_norm: Option<Norm>,
    expert_scales: Option<Param>,
    gate_up: Linear,
    down: Linear,
    shared: Option<Mlp>,
    shared_gate: Option<Linear>,
}

impl Moe {
    /// The weighted sum of each token's experts.
    fn experts(&self, tape: &Tape, x: &Value, normed: &Value) -> Result<Value> {
        let MoeSpec { router, intermediate_size, activation, .. } = &self.spec;
        let logits = match &self.router_norm {
            Some(norm) => {
                tape.scale(&tape.linear(&tape.norm(x, norm)?, &self.router)?, (norm.size as f32).powf(-0.5))?
            }
            None => tape.linear(normed, &self.router)?,
        };
        let gates = tape.backend().widen(&logits.detach())?;
        let dispatch =
            Dispatch::new(tape.backend(), &gates, &Vec::from_iter(0..gates.dim(0)? as u32), router.top_k)?;
        let both = dispatch.project(tape, &dispatch.spread(tape, normed)?, &self.gate_up)?;
        let [gate, up] = tape.split(&both, [*intermediate_size; 2])?;
        let mut hidden = tape.glu(&gate, &up, *activation)?;
        if let Some(scales) = &self.expert_scales {
            hidden = dispatch.scale(tape, &hidden, &tape.weight(scales, 1)?)?;
        }
        let weights = dispatch.weights(tape, &logits, router.renormalise)?;
        dispatch.combine(tape, &dispatch.project(tape, &hidden, &self.down)?, &weights)
    }

    fn shared_expert(&self, tape: &Tape, mlp: &Mlp, x: &Value, normed: &Value) -> Result<Value> {
        let has_own_norm =
            self.spec.shared.as_ref().is_some_and(|shared| shared.mlp.norm.name != self.spec.norm.name);
        let normed = if has_own_norm { tape.norm(x, &mlp.norm)? } else { normed.clone() };
        let output = mlp.output.project(tape, &mlp.hidden(tape, &normed)?)?;
        let Some(gate) = &self.shared_gate else { return Ok(output) };
        tape.scale_rows(&output, &tape.activate(&tape.linear(&normed, gate)?, Activation::Sigmoid)?)
    }
}

impl Sublayer for Moe {
    fn params(&self) -> Vec<&Param> {
        let norms = [&self.experts_norm, &self.post_norm, &self.router_norm]
            .into_iter()
            .flatten()
            .chain([&self.norm]);
        let linears = [&self.router, &self.gate_up, &self.down].into_iter().chain(&self.shared_gate);
        let own =
            norms.flat_map(Norm::params).chain(linears.flat_map(Linear::params)).chain(&self.expert_scales);
        own.chain(self.shared.iter().flat_map(Mlp::params)).collect()
    }

    fn forward(&self, tape: &Tape, x: &Value, input: &LayerInput) -> Result<Value> {
        let x = input.select(tape, x)?;
        let normed = tape.norm(&x, &self.norm)?;
        let mut output = norm_if(tape, self.experts(tape, &x, &normed)?, self.experts_norm.as_ref())?;
        if let Some(mlp) = &self.shared {
            output = tape.add(&output, &self.shared_expert(tape, mlp, &x, &normed)?)?;
        }
        tape.add(&x, &norm_if(tape, output, self.post_norm.as_ref())?)
    }
}
