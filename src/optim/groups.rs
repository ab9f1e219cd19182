//! All the optimizers of a run, each with its weights and their state.

use std::rc::Rc;

use candle_core::{DType, Tensor};

use super::optimizer::{Optimizer, Update};
use crate::distributed::Ranks;
use crate::error::Result;
use crate::ops::{Backend, Clipping, Param, ParamSpec};

/// An optimizer and the tensors that it updates.
#[derive(Clone)]
pub struct ParamGroup {
    pub name: &'static str,
    pub optimizer: Rc<dyn Optimizer>,
    pub specs: Vec<ParamSpec>,
}

struct Member<'a> {
    group: &'a ParamGroup,
    param: Param,
    /// Empty until it is needed.
    state: Vec<Tensor>,
}

pub struct Optimizers<'a> {
    backend: Backend,
    pub groups: &'a [ParamGroup],
    members: Vec<Member<'a>>,
    pub updates: u64,
}

impl<'a> Optimizers<'a> {
    pub fn new(groups: &'a [ParamGroup], params: &[Param], backend: &Backend) -> Self {
        let members = params.iter().filter_map(|param| {
            let group = groups.iter().find(|group| group.specs.contains(param.spec()))?;
            Some(Member { group, param: param.clone(), state: Vec::new() })
        });
        Self { backend: backend.clone(), groups, members: members.collect(), updates: 0 }
    }

    /// Applies the sum of all ranks' gradients, clipped to `max_norm`, and leaves the gradients at zero.
    pub fn step(&mut self, ranks: &Ranks, lr_multiplier: f64, max_norm: Option<f64>) -> Result<Clipping> {
        let gradients: Vec<Tensor> =
            self.members.iter().map(|member| member.param.gradient()).collect::<Result<_, _>>()?;
        ranks.all_reduce(&gradients)?;
        let clipping = Clipping::new(&self.backend, &gradients, max_norm)?;
        self.updates += 1;
        self.members.iter_mut().try_for_each(Member::allocate)?;
        let update =
            Update { backend: &self.backend, lr_multiplier, count: self.updates, clipping: &clipping };
        for ParamGroup { name, optimizer, .. } in self.groups {
            let own = self.members.iter().filter(|member| member.group.name == *name);
            let params = Vec::from_iter(own.map(|member| (&member.param, &member.state[..])));
            if optimizer.is_fused() {
                optimizer.step(&update, &params)?;
                continue;
            }
            params.iter().try_for_each(|(param, _)| clipping.apply(&param.gradient()?))?;
            optimizer.step(&update, &params)?;
            params.iter().try_for_each(|(param, _)| param.gradient()?.zero_set())?;
        }
        Ok(clipping)
    }

    /// The state by name. The tensors share their memory with it, so writing to them restores it.
    /// There is none before the first update.
    pub fn state(&mut self) -> Result<Vec<(String, Tensor)>> {
        let mut all = Vec::new();
        if self.updates == 0 {
            return Ok(all);
        }
        for member in &mut self.members {
            member.allocate()?;
            let Member { group, param, state } = &*member;
            for ((name, _), tensor) in group.optimizer.state(param.spec()).iter().zip(state) {
                all.push((format!("{}.{name}.{}", group.name, param.name()), tensor.clone()));
            }
        }
        Ok(all)
    }
}

impl Member<'_> {
    fn allocate(&mut self) -> Result<()> {
        if self.state.is_empty() {
            for (_, mut shape) in self.group.optimizer.state(self.param.spec()) {
                // candle cannot write into a tensor that has no dimension.
                shape.resize(shape.len().max(1), 1);
                self.state.push(Tensor::zeros(shape, DType::F32, self.param.master()?.device())?);
            }
        }
        Ok(())
    }
}
