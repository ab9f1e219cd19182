//! Reverse-mode autograd. The tape records what each op needs for its backward pass, and plays that in reverse.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use candle_core::{Result, Tensor, Var, bail};

use super::cpu::{map_rows, read, row};
use super::{Backend, Param};

/// An activation. Only ops can compute with it, so nothing can silently cut its gradient.
#[derive(Debug, Clone)]
pub struct Value {
    pub(super) tensor: Tensor,
    /// Its id on the tape, if a gradient flows through it.
    id: Option<usize>,
}

impl Value {
    pub fn constant(tensor: Tensor) -> Self {
        Self { tensor, id: None }
    }

    /// The tensor, detached from the tape.
    pub fn detach(&self) -> Tensor {
        self.tensor.clone()
    }

    pub(super) fn is_tracked(&self) -> bool {
        self.id.is_some()
    }
}

/// Takes the outputs' gradients, accumulates the parameters' gradients, and returns the inputs' gradients.
type Backward = Box<dyn FnOnce(Vec<Tensor>) -> Result<Vec<Option<Tensor>>>>;

struct Node {
    inputs: Vec<Option<usize>>,
    outputs: Vec<(usize, candle_core::Shape)>,
    backward: Backward,
}

pub struct Tape {
    pub(super) backend: Backend,
    recording: bool,
    nodes: RefCell<Vec<Node>>,
    next_id: Cell<usize>,
}

impl Tape {
    pub fn new(backend: &Backend, recording: bool) -> Self {
        Self { backend: backend.clone(), recording, nodes: RefCell::default(), next_id: Cell::new(0) }
    }

    pub fn backend(&self) -> &Backend {
        &self.backend
    }

    /// A value whose gradient [`Tape::backward`] can return.
    pub fn leaf(&self, tensor: Tensor) -> Value {
        Value { tensor, id: self.recording.then(|| self.next_id.replace(self.next_id.get() + 1)) }
    }

    /// Adds an op with any number of outputs. If no input or parameter needs a gradient, `backward` is dropped.
    pub(super) fn record_many(
        &self,
        inputs: &[&Value],
        params: &[&Param],
        outputs: Vec<Tensor>,
        backward: impl FnOnce(Vec<Tensor>) -> Result<Vec<Option<Tensor>>> + 'static,
    ) -> Result<Vec<Value>> {
        let outputs = outputs.into_iter().map(|tensor| self.backend.round(tensor));
        if !self.tracks(inputs, params) {
            return outputs.map(|tensor| Ok(Value::constant(tensor?))).collect();
        }
        let outputs: Vec<Value> = outputs.map(|tensor| Ok(self.leaf(tensor?))).collect::<Result<_>>()?;
        self.nodes.borrow_mut().push(Node {
            inputs: inputs.iter().map(|input| input.id).collect(),
            outputs: outputs.iter().filter_map(|out| Some((out.id?, out.tensor.shape().clone()))).collect(),
            backward: Box::new(backward),
        });
        Ok(outputs)
    }

    pub(super) fn record(
        &self,
        inputs: &[&Value],
        params: &[&Param],
        output: Tensor,
        backward: impl FnOnce(Tensor) -> Result<Vec<Option<Tensor>>> + 'static,
    ) -> Result<Value> {
        Ok(self.record_many(inputs, params, vec![output], |mut grads| backward(grads.remove(0)))?.remove(0))
    }

    pub(super) fn tracks(&self, inputs: &[&Value], params: &[&Param]) -> bool {
        self.recording && (inputs.iter().any(|v| v.is_tracked()) || params.iter().any(|p| p.trains()))
    }

    /// Runs plain candle code on the inputs and then the parameters, in f32, and differentiates it with
    /// candle's own autograd. `f` must avoid candle's fused ops, which cut the gradient silently.
    pub fn plain(
        &self,
        inputs: &[&Value],
        params: &[&Param],
        f: impl FnOnce(&[Tensor]) -> Result<Tensor>,
    ) -> Result<Value> {
        let backend = self.backend.clone();
        if let Some(gpu) = &backend.gpu {
            gpu.meter.plain_op();
        }
        let watch = |tensor: Tensor, tracked: bool| match tracked && self.recording {
            true => Ok(Var::from_tensor(&backend.widen(&tensor)?)?.into_inner()),
            false => backend.widen(&tensor),
        };
        let values = inputs.iter().map(|input| watch(input.detach(), input.is_tracked()));
        let weights = params.iter().map(|param| watch(param.value()?, param.trains()));
        let arguments: Vec<Tensor> = values.chain(weights).collect::<Result<_>>()?;
        let output = f(&arguments)?;
        let owners: Vec<Param> = params.iter().map(|&param| param.clone()).collect();
        self.record(inputs, params, output.detach().contiguous()?, move |gradient| {
            let grads = (output * backend.widen(&gradient)?)?.backward()?;
            let of = |tensor: &Tensor| grads.get(tensor).map(|grad| grad.detach().contiguous()).transpose();
            let (values, weights) = arguments.split_at(arguments.len() - owners.len());
            for (param, weight) in owners.iter().zip(weights).filter(|(param, _)| param.trains()) {
                if let Some(grad) = of(weight)? {
                    param.add_gradient(&grad)?;
                }
            }
            values.iter().map(of).collect()
        })
    }

    /// Activation checkpointing: runs the pure function `f` without keeping its activations, and again in the
    /// backward pass. `params` are the parameters that it uses.
    pub fn recompute(
        &self,
        inputs: &[&Value],
        params: &[&Param],
        f: impl Fn(&Tape, &[Value]) -> Result<Vec<Value>> + 'static,
    ) -> Result<Vec<Value>> {
        let saved: Vec<Value> = inputs.iter().map(|&input| input.clone()).collect();
        let outputs = f(&Tape::new(&self.backend, false), &saved)?;
        let backend = self.backend.clone();
        self.record_many(inputs, params, outputs.iter().map(Value::detach).collect(), move |grads| {
            let tape = Tape::new(&backend, true);
            let again = |value: Value| if value.is_tracked() { tape.leaf(value.tensor) } else { value };
            let inputs: Vec<Value> = saved.into_iter().map(again).collect();
            let outputs = f(&tape, &inputs)?;
            tape.backward(outputs.into_iter().zip(grads).collect(), &inputs)
        })
    }

    /// [`Self::recompute`] if `wanted`, and otherwise a plain call of `f`.
    pub fn recompute_if(
        &self,
        wanted: bool,
        inputs: &[&Value],
        params: &[&Param],
        f: impl Fn(&Tape, &[Value]) -> Result<Vec<Value>> + 'static,
    ) -> Result<Vec<Value>> {
        if wanted {
            return self.recompute(inputs, params, f);
        }
        f(self, &inputs.iter().map(|&input| input.clone()).collect::<Vec<_>>())
    }

    pub fn add(&self, a: &Value, b: &Value) -> Result<Value> {
        self.record(&[a, b], &[], add(&self.backend, &a.tensor, &b.tensor)?, |grad| Ok(vec![Some(grad); 2]))
    }

    /// Backpropagates from `seeds`, which are outputs with their gradients, and frees each node as it goes.
    /// Parameters accumulate their own gradients, and those of `leaves` are returned.
    pub fn backward(self, seeds: Vec<(Value, Tensor)>, leaves: &[Value]) -> Result<Vec<Option<Tensor>>> {
        let Self { backend, nodes, .. } = self;
        let mut grads: HashMap<usize, Tensor> = HashMap::new();
        let accumulate =
            |grads: &mut HashMap<usize, Tensor>, id: Option<usize>, grad: Tensor| -> Result<()> {
                let Some(id) = id else { return Ok(()) };
                let total = match grads.remove(&id) {
                    Some(earlier) => add(&backend, &earlier, &grad)?,
                    None => grad,
                };
                grads.insert(id, backend.round(total)?);
                Ok(())
            };
        for (value, grad) in seeds {
            accumulate(&mut grads, value.id, grad)?;
        }
        for node in nodes.into_inner().into_iter().rev() {
            if node.outputs.iter().all(|(id, _)| !grads.contains_key(id)) {
                continue;
            }
            let upstream = node
                .outputs
                .iter()
                .map(|(id, shape)| grads.remove(id).map_or_else(|| backend.zeros(shape), Ok));
            let downstream = (node.backward)(upstream.collect::<Result<_>>()?)?;
            for (id, grad) in node.inputs.into_iter().zip(downstream) {
                if let Some(grad) = grad {
                    accumulate(&mut grads, id, grad)?;
                }
            }
        }
        Ok(leaves.iter().map(|leaf| grads.remove(&leaf.id?)).collect())
    }
}

fn add(backend: &Backend, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if a.shape() != b.shape() {
        bail!("add: {a:?} does not fit {b:?}");
    } else if let Some(gpu) = &backend.gpu {
        return gpu.add(a, b);
    } else if !backend.fast() {
        return a + b;
    }
    let (rows, width) = a.dims2()?;
    let a = &*read::<f32>(a)?;
    let b = &*read::<f32>(b)?;
    map_rows(rows, width, |index, out| {
        for ((out, a), b) in out.iter_mut().zip(row(a, index, width)).zip(row(b, index, width)) {
            *out = a + b;
        }
    })
}
