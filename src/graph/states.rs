//! Choosing whether to store the target's hidden states on disk or to run the target in every step ("live"),
//! and running the stage that stores them.

use std::sync::Arc;

use indicatif::DecimalBytes;

use super::estimate::{check_memory, estimate, guess};
use super::nodes::Input;
use super::nodes::sources::TARGET;
use super::nodes::states::{self, LoadTeacher};
use super::plan::Plan;
use super::wiring::{Graph, Phase};
use crate::cost::{Cost, SampleShape};
use crate::error::{Error, Result};
use crate::flow::Flow;
use crate::io::machine;
use crate::models::{HiddenLayer, StatesMode};
use crate::stages::{SampleCounts, StatesSpec};
use crate::teacher::StoredSource;

const NODE: &str = "target states";
/// The time of writing or reading a byte, in FLOPs of a CPU and of a GPU.
const DISK_FLOPS_CPU: f64 = 200.0;
const DISK_FLOPS_GPU: f64 = 2e5;
/// Storing has to save at least this, which is about a second of a CPU.
const MIN_GAIN: f64 = 1e11;

/// The estimated cost and benefit of storing the hidden states.
#[derive(Default)]
struct StorageEstimate {
    /// Their total size, and the part that has yet to be written.
    bytes: u64,
    missing_bytes: u64,
    /// The FLOPs of the forward passes that would compute the missing part.
    flops: f64,
    /// The time that it would save over the whole run, or with its sweep.
    gain: f64,
}

/// The FLOPs of the target's layers that have to run, on one sample.
fn pass_flops(spec: &StatesSpec, counts: SampleCounts) -> f64 {
    let [tokens, labels] =
        [counts.tokens, counts.labels].map(|all| all as f64 / counts.samples.max(1) as f64);
    let layers = spec.target.decoder.keep(&Vec::from_iter(0..spec.depth()));
    layers.footprint(SampleShape { tokens, labels, longest: tokens }).flops(tokens, 0)
}

/// `None` if the number of samples is not known yet.
fn estimate_storage(plan: &Plan, spec: &StatesSpec) -> Option<StorageEstimate> {
    let disk_flops = if plan.backend.is_gpu() { DISK_FLOPS_GPU } else { DISK_FLOPS_CPU };
    let mut storage = StorageEstimate::default();
    let (mut samples, mut saved_by_epoch) = (Vec::new(), 0.0);
    for (number, input) in plan.inputs().enumerate() {
        let Some((states, _)) = &input.states else { continue };
        let counts = input.forecast().or_else(|| {
            let (one, samples) = (guess(plan), input.rough_count()?);
            let [tokens, labels] = [one.tokens, one.labels].map(|count| count.saturating_mul(samples));
            Some(SampleCounts { samples, tokens, labels, ..one })
        })?;
        let [bytes, missing] = states.bytes(counts);
        let all_passes = counts.samples as f64 * pass_flops(spec, counts);
        if !(spec.records_answers() && input.awaits_answers() && plan.recipe.server().is_none()) {
            storage.flops += all_passes * missing as f64 / bytes.max(1) as f64;
        }
        storage.bytes = storage.bytes.saturating_add(bytes);
        storage.missing_bytes = storage.missing_bytes.saturating_add(missing);
        if number < plan.training.len() {
            samples.push(counts.samples);
            saved_by_epoch += all_passes - bytes as f64 * disk_flops;
        }
    }
    let steps =
        plan.recipe.train.total_steps(Some(plan.expected_sampler(&samples).ok()?.steps_per_epoch()))?;
    let draws = steps as f64 * plan.samples_per_step() as f64 * plan.environment.sharing_runs as f64;
    let epochs = draws / samples.iter().sum::<usize>().max(1) as f64;
    storage.gain = epochs * saved_by_epoch - storage.flops - storage.missing_bytes as f64 * disk_flops;
    Some(storage)
}

/// Why `auto` leaves the target live, if it does. A run that has begun keeps its `earlier` choice where it can.
fn reason_against(
    plan: &Plan,
    storage: &StorageEstimate,
    earlier: Option<StatesMode>,
) -> Option<&'static str> {
    let has_room = || {
        let others = estimate(plan).ok().and_then(|own| own.disk_bytes).unwrap_or(0);
        let free = machine::free_disk(&plan.environment.store.stages());
        free.is_some_and(|free| storage.missing_bytes <= free.saturating_sub(others) / 2)
    };
    if earlier == Some(StatesMode::Live) {
        Some("the run began that way")
    } else if plan.states().all(|states| states.is_cached()) {
        None
    } else if earlier.is_none() && storage.gain < MIN_GAIN {
        Some("storing them would save no time")
    } else {
        (!has_room()).then_some("they would take more than half of the free disk")
    }
}

/// Turns storing on or off from what is known of the data now, and returns a description of the choice for
/// `plan`.
fn choose(plan: &Plan, spec: &StatesSpec, earlier: Option<StatesMode>) -> String {
    let switch = |cost: Option<Cost>| {
        plan.states().for_each(|states| states.is_on.set(cost.is_some()));
        plan.states_cost.set(cost.unwrap_or_default());
    };
    switch(None);
    let Some(storage) = estimate_storage(plan, spec) else {
        switch(spec.is_required.then(Cost::default));
        let size = DecimalBytes((spec.layers.len() * spec.row_bytes()) as u64);
        let choice =
            if spec.is_required { "stored" } else { "stored or live, decided once the data is read" };
        return format!("{choice}, up to {size} per token");
    };
    let size = DecimalBytes(storage.bytes);
    if let Some(reason) = (!spec.is_required).then(|| reason_against(plan, &storage, earlier)).flatten() {
        return format!("live, since {reason} ({size})");
    }
    switch(Some(Cost { flops: storage.flops, memory: 0.0, disk: storage.missing_bytes as f64 }));
    let names = spec.layers.iter().map(|rows| match rows.layer {
        HiddenLayer::After(layer) => layer.to_string(),
        HiddenLayer::Final => "final".into(),
    });
    format!("stored, {size} of layers {}", Vec::from_iter(names).join(", "))
}

/// Adds the stage's node before the model's. Steps read the target through it if the states are stored.
pub(super) fn add_to(plan: &mut Plan) {
    let Some(spec) = plan.states().next().map(|states| states.spec.clone()) else { return };
    let detail = choose(plan, &spec, None);
    let mut own = Graph::default();
    let node = own.add(NODE, Phase::Stage, detail);
    node.reads(&plan.split.samples);
    let is_states = |flow: Flow| [Flow::TargetStates, Flow::TargetFeatures].contains(&flow);
    let outputs = [&plan.sources.features, &plan.sources.teacher].into_iter().flatten();
    for output in outputs.filter_map(|output| plan.graph.read_in(Phase::Step, output)) {
        node.reads(&output);
        node.offers(output.port);
    }
    node.needs.dedup_by(|a, b| a.from == b.from);
    if plan.stores_states() {
        node.cached = Some(plan.states().all(|states| states.is_cached()));
        node.key = Some(Vec::from_iter(plan.states().flat_map(|states| states.keys())).join(" "));
    }
    let nodes = &mut plan.graph.0;
    let in_steps = nodes.iter_mut().filter(|node| node.phase == Phase::Step).flat_map(|node| &mut node.needs);
    in_steps
        .filter(|edge| edge.from == TARGET && is_states(edge.flow))
        .for_each(|edge| edge.from = NODE.into());
    let place = nodes.iter().position(|node| node.phase == Phase::Step).unwrap_or(nodes.len());
    nodes.splice(place..place, own.0);
}

/// Makes the final choice, once the data has been checked and before the target answers. All ranks call it together.
pub fn choose_states_mode(plan: &Plan, earlier: Option<StatesMode>) -> Result<()> {
    let Some(spec) = plan.states().next().map(|states| &states.spec) else { return Ok(()) };
    choose(plan, spec, earlier);
    let is_on = spec.ranks.broadcast(plan.stores_states())?;
    plan.states().for_each(|states| states.is_on.set(is_on));
    // Answers may come out far shorter than they could be.
    let is_sure = spec.is_required && !plan.inputs().any(Input::awaits_answers);
    let (needed, folder) = (plan.states_cost.get().disk as u64, spec.store.stages());
    match machine::free_disk(&folder).filter(|&free| free < needed && is_sure) {
        Some(free) => Err(Error::input(format!(
            "the target's hidden states need about {}, and {} has {} free",
            DecimalBytes(needed),
            folder.display(),
            DecimalBytes(free)
        ))
        .hint("put RUNNER_CACHE on a larger disk, set `target.states_dtype = \"bf16\"`, or remove this key")
        .key("target.states")),
        None => Ok(()),
    }
}

/// How the steps and the evaluations get their teachers.
pub struct Teachers {
    pub step: Option<LoadTeacher>,
    pub evaluation: Option<LoadTeacher>,
}

/// If storing is on, computes and stores the missing hidden states. All ranks call it together.
pub fn prepare_teachers(plan: &Plan) -> Result<Teachers> {
    let mut sources = Vec::new();
    let ranks = &plan.environment.ranks;
    for (states, samples) in plan.inputs().filter_map(|input| input.states.as_ref()) {
        if ranks.broadcast(plan.stores_states())? {
            sources.extend(states.run(&samples()?)?);
        }
    }
    // A batch with one sample that is not stored runs the target anyway.
    if !ranks.broadcast(plan.stores_states())? && plan.states().next().is_some() {
        plan.states().for_each(|states| states.give_up());
        sources.clear();
        if plan.environment.checks_memory {
            check_memory(plan, ranks.local_world_size)?;
        }
    }
    let sources: Arc<[StoredSource]> = sources.into();
    let spec = plan.states().next().map(|states| &states.spec).filter(|_| !sources.is_empty());
    let behind = |live: LoadTeacher| match spec {
        Some(spec) => states::teacher(spec.clone(), sources.clone(), live),
        None => live,
    };
    Ok(Teachers {
        step: plan.step_teacher().map(|teacher| behind(teacher.work)),
        evaluation: plan.read_by_evaluations(&plan.sources.teacher).map(behind),
    })
}
