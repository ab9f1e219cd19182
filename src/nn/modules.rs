//! Linear layers and norms: their tensors' names and shapes, and finding those among a model's parameters.

use std::collections::HashMap;

use crate::ops::{Linear, Lora, Norm, Param, ParamSpec, Role};

/// LoRA adapters by the names of their linear layers, such as `layers.3.mlp.up_proj`.
pub type Adapters = HashMap<String, Lora>;

/// A model's parameters by name, under a prefix such as `layers.3.`.
#[derive(Clone)]
pub struct Params<'a> {
    by_name: std::rc::Rc<HashMap<&'a str, &'a Param>>,
    adapters: Option<&'a Adapters>,
    prefix: String,
}

impl<'a> Params<'a> {
    pub fn new(params: &'a [Param]) -> Self {
        let by_name: HashMap<_, _> = params.iter().map(|param| (param.name(), param)).collect();
        Self { by_name: by_name.into(), adapters: None, prefix: String::new() }
    }

    pub fn adapted_by(self, adapters: Option<&'a Adapters>) -> Self {
        Self { adapters, ..self }
    }

    pub fn under(&self, prefix: &str) -> Self {
        Self { prefix: format!("{}{prefix}", self.prefix), ..self.clone() }
    }

    /// The same parameters without a prefix.
    pub fn root(&self) -> Self {
        Self { prefix: String::new(), ..self.clone() }
    }

    pub fn find(&self, name: &str) -> Option<Param> {
        self.by_name.get(format!("{}{name}", self.prefix).as_str()).map(|&param| param.clone())
    }

    pub fn get(&self, name: &str) -> Param {
        self.find(name).expect("a model is built from the tensors that its spec declares")
    }

    pub fn linear(&self, module: &str) -> Linear {
        Linear {
            weight: self.get(&format!("{module}.weight")),
            bias: self.find(&format!("{module}.bias")),
            lora: self.adapters.and_then(|all| all.get(&format!("{}{module}", self.prefix))).cloned(),
        }
    }
}

fn tensors(module: &str, shape: &[usize], role: Role, bias: bool) -> Vec<ParamSpec> {
    let mut tensors = vec![ParamSpec::new(format!("{module}.weight"), shape, role)];
    if bias {
        tensors.push(ParamSpec::new(format!("{module}.bias"), &shape[..1], Role::Vector));
    }
    tensors
}

#[derive(Debug, Clone)]
pub struct LinearSpec {
    pub name: String,
    pub in_features: usize,
    pub out_features: usize,
    pub bias: bool,
}

impl LinearSpec {
    pub fn new(name: impl Into<String>, in_features: usize, out_features: usize, bias: bool) -> Self {
        Self { name: name.into(), in_features, out_features, bias }
    }

    pub fn tensors(&self) -> Vec<ParamSpec> {
        tensors(&self.name, &[self.out_features, self.in_features], Role::Matrix, self.bias)
    }

    pub fn build(&self, params: &Params) -> Linear {
        params.linear(&self.name)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum NormKind {
    RmsNorm,
    /// An RMS norm that multiplies by 1 + its weight.
    ZeroCentered,
    LayerNorm {
        bias: bool,
    },
}

#[derive(Debug, Clone)]
pub struct NormSpec {
    pub name: String,
    pub kind: NormKind,
    pub size: usize,
    pub eps: f32,
}

impl NormSpec {
    pub fn new(name: impl Into<String>, kind: NormKind, size: usize, eps: f32) -> Self {
        Self { name: name.into(), kind, size, eps }
    }

    /// The same kind of norm under another name.
    pub fn named(&self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self.clone() }
    }

    /// The same kind of norm, with another name and size.
    pub fn resized(&self, name: impl Into<String>, size: usize) -> Self {
        Self { size, ..self.named(name) }
    }

    pub fn tensors(&self) -> Vec<ParamSpec> {
        tensors(&self.name, &[self.size], Role::Vector, self.kind == NormKind::LayerNorm { bias: true })
    }

    pub fn build(&self, params: &Params) -> Norm {
        let Linear { weight, bias, .. } = params.linear(&self.name);
        let norm = Norm::new(weight, bias, self.eps, matches!(self.kind, NormKind::LayerNorm { .. }));
        let offset = if self.kind == NormKind::ZeroCentered { 1.0 } else { 0.0 };
        Norm { offset, ..norm }
    }
}
