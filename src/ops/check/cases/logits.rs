//! The cases for losses and sampling.

use candle_core::{Device, Result, Tensor};

use super::inputs::{activation, concat_results, layer, random, trained};
use crate::ops::{
    self, Backend, Draw, NONE, Objective, Penalty, Proposal, Sampling, Tape, TeacherLogits, Truth,
};

/// Every objective, each with a weight.
pub const OBJECTIVES: &[(Objective, f32)] = &[
    (Objective::CrossEntropy { target_labels: false }, 0.3),
    (Objective::CrossEntropy { target_labels: true }, 0.9),
    (Objective::Kl { temperature: 2.0, reverse: false }, 0.5),
    (Objective::Kl { temperature: 0.7, reverse: true }, 1.5),
    (Objective::TotalVariation, 0.7),
    (Objective::Lk { log: false }, 0.4),
    (Objective::Lk { log: true }, 0.6),
];

pub fn losses(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let [rows, width, target_width] = [[7, 301, 299], [5, 20_011, 20_016]][size];
    let exact = backend.exact();
    let logits = |seed, width| exact.send((random(seed, &[rows, width])? * 6.0)?);
    let tokens = |step, gap| (0..rows as u32).map(move |row| if row % gap == 1 { NONE } else { row * step });
    let target = TeacherLogits {
        logits: logits(2, target_width)?,
        argmax: exact.send(Tensor::from_iter(tokens(11, 3), &Device::Cpu)?)?,
    };
    let truth = Truth { labels: &Vec::from_iter(tokens(37, 4)), target: Some(&target) };
    let scales = exact.send(random(3, &[rows])?)?;
    let mut results = Vec::new();
    for objectives in OBJECTIVES.chunks(1).chain([OBJECTIVES]) {
        let scored = ops::score(&exact, logits(1, width)?, &truth, objectives, Some(&scales))?;
        results.extend([scored.losses, scored.argmax].into_iter().chain(scored.gradient));
    }
    let [states, wanted] = [4, 5].map(|seed| activation(backend, seed, &[rows, 43]));
    let (distances, slopes) = ops::smooth_l1(&exact, &states?, &wanted?, Some(&scales))?;
    let argmax = ops::argmax(&exact, &target.logits, width - 9)?;

    // Logits that come from an LM head, since a GPU pads those.
    let tape = Tape::new(&exact, true);
    let states = tape.leaf(activation(backend, 6, &[rows, 8])?);
    let head = layer(&trained(backend, 7, &[width, 8])?, None);
    let logits = tape.linear(&states, &head)?;
    let scored = ops::score(&exact, logits.detach(), &truth, &OBJECTIVES[..3], Some(&scales))?;
    let seeds = Vec::from_iter(scored.gradient.map(|gradient| (logits, gradient)));
    results.extend(tape.backward(seeds, &[states])?.into_iter().flatten());
    results.extend([scored.losses, head.weight.gradient()?, distances, argmax]);
    Ok(results.into_iter().chain(slopes).collect())
}

/// Sampling from a target: plainly, against greedy proposals, and against those of a draft with a smaller vocabulary.
pub fn sampling(backend: &Backend, size: usize) -> Result<Vec<Tensor>> {
    let [rows, width] = [[9, 301], [6, 5003]][size];
    let logits = backend.send((random(1, &[rows, width])? * 6.0)?)?;
    let places = |step: usize| Vec::from_iter((0..(rows * width) as u32).step_by(step));
    ops::penalise(backend, &logits, &places(5), Penalty::Repetition(1.3))?;
    ops::penalise(backend, &logits, &places(7), Penalty::Ban)?;
    let columns = (0..width as u32 - 20).map(|token| if token % 4 == 3 { NONE } else { token });
    let columns = backend.send(Tensor::from_iter(columns, &Device::Cpu)?)?;
    let drafts = ops::probabilities(backend, &logits, width - 40, Some(&columns), Sampling::at(0.7))?;
    let proposed: Vec<u32> = backend.read(&ops::argmax(backend, &drafts, width - 20)?)?;
    let points: Vec<f32> = random(2, &[rows])?.abs()?.to_vec1()?;
    let draws = Vec::from_iter((0..rows).map(|index| {
        let proposal =
            Proposal { token: proposed[index], row: if index % 3 == 1 { NONE } else { index as u32 } };
        let coin = points[rows - 1 - index].into();
        Draw { point: points[index].into(), against: (index % 3 > 0).then_some((proposal, coin)) }
    }));
    let plain = Sampling::at(0.8);
    let settings = [
        plain,
        Sampling { top_k: 40, top_p: 0.8, ..plain },
        Sampling { top_p: 0.0, ..plain },
        Sampling { min_p: 0.3, ..plain },
    ];
    let each = settings.map(|sampling| {
        let probabilities = ops::probabilities(backend, &logits, width - 9, None, sampling)?;
        Ok(vec![ops::draw(backend, &probabilities, Some(&drafts), &draws)?, probabilities])
    });
    Ok([concat_results(each)?, vec![drafts]].concat())
}
