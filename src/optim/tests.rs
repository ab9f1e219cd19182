//! The optimizer's contract, and AdamW against candle-nn's.

use std::rc::Rc;

use candle_core::{DType, Device, Tensor, Var};
use candle_nn::Optimizer as _;

use super::adamw::AdamW;
use super::*;
use crate::distributed::Ranks;
use crate::ops::tests::{assert_close, values};
use crate::ops::{Backend, Param, ParamSpec, Role};

#[path = "../../docs/examples/row_rms.rs"]
mod row_rms;

fn group(optimizer: impl Optimizer + 'static, spec: &ParamSpec) -> [ParamGroup; 1] {
    [ParamGroup { name: "only", optimizer: Rc::new(optimizer), specs: vec![spec.clone()] }]
}

fn matrix(rows: [[f32; 2]; 2]) -> Tensor {
    Tensor::new(&rows, &Device::Cpu).unwrap()
}

#[test]
fn the_manuals_optimizer_gets_clipped_gradients_and_state_of_its_own_shape() {
    for device in ["cpu", "host"] {
        let backend = Backend::choose(device, Some(false)).unwrap();
        let spec = ParamSpec::new("w", &[2, 2], Role::Matrix);
        let groups = group(row_rms::RowRms { lr: 0.1, params: None }, &spec);
        let param = Param::trained(spec, matrix([[1.0; 2]; 2]), &backend).unwrap();
        param.gradient().unwrap().slice_set(&matrix([[30.0, -30.0], [40.0, 40.0]]), 0, 0).unwrap();
        let mut optimizers = Optimizers::new(&groups, std::slice::from_ref(&param), &backend);
        optimizers.step(&Ranks::single(), 0.5, Some(50f64.sqrt())).unwrap();

        // Clipping leaves a tenth of the gradient, so the rows' mean squares are 9 and 16.
        let (name, state) = optimizers.state().unwrap().remove(0);
        assert_eq!(name, "only.mean_square.w");
        assert_close(&state, &Tensor::new(&[[0.09f32], [0.16]], &Device::Cpu).unwrap(), 1e-6, "state");
        assert_close(&param.value().unwrap(), &matrix([[0.5, 1.5], [0.5, 0.5]]), 1e-6, "weight");
        assert_eq!(values(&param.gradient().unwrap()), [0.0; 4]);
    }
}

#[test]
fn adamw_follows_candle_nn() {
    let spec = ParamSpec::new("w", &[2, 2], Role::Matrix);
    let ours: AdamW = toml::from_str("lr = 0.05\nbetas = [0.8, 0.9]\nweight_decay = 0.3").unwrap();
    let groups = group(ours, &spec);
    let start = || matrix([[1.0, -2.0], [0.5, 3.0]]);
    let param = Param::trained(spec, start(), &Backend::CPU).unwrap();
    let mut optimizers = Optimizers::new(&groups, std::slice::from_ref(&param), &Backend::CPU);
    let variable = Var::from_tensor(&start()).unwrap();
    let settings = candle_nn::ParamsAdamW { lr: 0.05, beta1: 0.8, beta2: 0.9, eps: 1e-8, weight_decay: 0.3 };
    let mut theirs = candle_nn::AdamW::new(vec![variable.clone()], settings).unwrap();
    for _ in 0..20 {
        theirs.backward_step(&variable.sin().unwrap().sum_all().unwrap()).unwrap();
        param.gradient().unwrap().slice_set(&param.value().unwrap().cos().unwrap(), 0, 0).unwrap();
        optimizers.step(&Ranks::single(), 1.0, None).unwrap();
    }
    assert_close(&param.value().unwrap(), variable.as_tensor(), 1e-5, "after 20 updates");
}

#[test]
fn small_updates_add_up_in_bf16_and_across_a_resume() {
    for device in ["cpu", "host"] {
        let backend = Backend::choose(device, Some(true)).unwrap();
        let spec = ParamSpec::new("norm.weight", &[1], Role::Vector);
        let groups = group(toml::from_str::<AdamW>("lr = 1e-4\nweight_decay = 0").unwrap(), &spec);
        let mut weight = Tensor::ones(1, DType::BF16, &Device::Cpu).unwrap();
        let mut saved = Vec::new();
        for done in [0, 50] {
            let param = Param::trained(spec.clone(), weight, &backend).unwrap();
            let mut optimizers = Optimizers::new(&groups, std::slice::from_ref(&param), &backend);
            optimizers.updates = done;
            for ((_, state), (_, saved)) in optimizers.state().unwrap().iter().zip(&saved) {
                state.slice_set(saved, 0, 0).unwrap();
            }
            for _ in 0..50 {
                param.gradient().unwrap().one_set().unwrap();
                optimizers.step(&Ranks::single(), 1.0, None).unwrap();
            }
            assert!(values(&param.value().unwrap())[0] < 1.0);
            weight = param.master().unwrap().clone();
            saved = optimizers.state().unwrap();
        }
        assert!((values(&weight)[0] - 0.99).abs() < 1e-5);
    }
}
