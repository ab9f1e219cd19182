//! Whisper's encoder, frozen, with a projector if the family has one.

use candle_core::{Device, Tensor};

use super::mel::log_mel;
use super::spec::{AudioSpec, KERNEL};
use crate::error::Result;
use crate::models::loading::BaseModel;
use crate::monitor::Monitor;
use crate::nn::{Layer, LayerInput, Params, Positions};
use crate::ops::{Activation, Backend, Gelu, Linear, Norm, Param, ParamSpec, Tape, Value};

pub struct Encoder {
    pub spec: AudioSpec,
    backend: Backend,
    monitor: Monitor,
    /// The convolutions as matmuls, whose input rows are a frame and its two neighbours.
    convolutions: [Linear; 2],
    positions: Param,
    layers: Vec<Layer>,
    norm: Norm,
    projector: Option<[Linear; 2]>,
}

impl Encoder {
    pub fn load(model: &BaseModel, backend: &Backend) -> Result<Self> {
        let spec = model.require_audio()?.clone();
        let params = spec.tensors().into_iter().map(|spec| {
            let value = model.read(&spec)?;
            let value = if value.rank() == 3 { value.flatten_from(1)? } else { value };
            let stored = model.stored()?[&spec.name].clone();
            let shape = value.dims().to_vec();
            let param = Param::frozen(ParamSpec { shape: shape.clone(), ..spec }, value, backend)?;
            Ok(param.rereading(std::sync::Arc::new(move || Ok(stored.read()?.reshape(&shape[..])?))))
        });
        let params: Vec<Param> = params.collect::<Result<_>>()?;
        let all = Params::new(&params);
        let own = all.under(spec.encoder.prefix);
        let (layer, norm) = spec.encoder.layer();
        let layers = (0..spec.encoder.num_hidden_layers)
            .map(|index| layer.build(&own.under(&format!("layers.{index}."))));
        Ok(Self {
            backend: backend.clone(),
            monitor: model.files.source.store.monitor.clone(),
            convolutions: ["conv1", "conv2"].map(|name| own.linear(name)),
            positions: own.get("embed_positions.weight"),
            layers: layers.collect(),
            norm: norm.build(&own),
            projector: spec
                .embedding
                .as_ref()
                .map(|own| own.projector.each_ref().map(|linear| linear.build(&all))),
            spec,
        })
    }

    /// The rows of all the clip's windows, in f32 on the host.
    pub fn encode(&self, samples: &[f32]) -> Result<Tensor> {
        let frames = 2 * self.spec.encoder.max_source_positions;
        let bins = self.spec.encoder.num_mel_bins;
        let mel = log_mel(samples, self.spec.windows(samples.len()) * frames, bins);
        let windows = mel.chunks(frames * bins).map(|mel| {
            self.window(self.backend.send(Tensor::from_slice(mel, (frames, bins), &Device::Cpu)?)?)
        });
        Ok(self
            .backend
            .widen(&Tensor::cat(&windows.collect::<Result<Vec<_>>>()?, 0)?)?
            .to_device(&Device::Cpu)?)
    }

    fn window(&self, mel: Tensor) -> Result<Tensor> {
        let tape = Tape::new(&self.backend, false);
        let mut x = Value::constant(mel);
        for (convolution, stride) in self.convolutions.iter().zip([1, 2]) {
            x = tape.activate(
                &tape.linear(&neighbourhoods(&x.detach(), stride)?, convolution)?,
                Activation::Gelu(Gelu::Erf),
            )?;
        }
        let frames = Vec::from_iter(0..self.spec.encoder.max_source_positions as u32);
        x = tape.add(&x, &tape.embedding(&self.positions, &frames)?)?;
        let input = LayerInput::new(Positions::packed(&frames));
        for layer in &self.layers {
            self.monitor.check_stop()?;
            x = layer.forward(&tape, &x, &input)?;
        }
        let output = tape.norm(&x, &self.norm)?.detach();
        let Some([first, second]) = &self.projector else { return Ok(output) };
        let joined = Value::constant(output.reshape((self.spec.output_shape()[0], ()))?);
        let hidden = tape.activate(&tape.linear(&joined, first)?, Activation::Gelu(Gelu::Erf))?;
        Ok(tape.linear(&hidden, second)?.detach())
    }
}

/// Every `stride`-th frame with its neighbours, in the order of a convolution's `[in, kernel]` weights.
fn neighbourhoods(x: &Tensor, stride: usize) -> candle_core::Result<Value> {
    let frames = x.dim(0)? as u32;
    let padded = x.pad_with_zeros(0, 1, 1)?;
    let taps = (0..KERNEL as u32).map(|tap| {
        padded.index_select(&Tensor::from_iter((tap..frames + tap).step_by(stride), x.device())?, 0)
    });
    Ok(Value::constant(
        Tensor::stack(&taps.collect::<Result<Vec<_>, _>>()?, 2)?.flatten_from(1)?.contiguous()?,
    ))
}
