//! `runner plan`

use std::path::Path;

use clap::Args;
use comfy_table::{ContentArrangement, Table, presets};
use indicatif::HumanCount;
use serde_json::{Value, json};

use super::output::{PENDING, bytes, duration, label, memory, table};
use super::run::{Planned, RunArguments};
use super::sweep;
use crate::chain::{Link, Parents, Work};
use crate::error::Result;
use crate::graph::{Environment, Estimate, Node, Plan, check_memory, estimate};
use crate::optim::ParamGroup;
use crate::recipe::Computed;
use crate::recipe::launch::Slurm;
use crate::redact;
use crate::run::Progress;

#[derive(Args)]
pub struct PlanArguments {
    #[command(flatten)]
    run: RunArguments,
    /// Print the plan as JSON
    #[arg(long)]
    json: bool,
}

impl PlanArguments {
    pub fn execute(self, environment: &Environment) -> Result<String> {
        let request = self.run.load(environment)?;
        let store = &request.environment.store;
        let mut parents = Parents::new(&request.environment, &|_, _| Ok(()));
        let Planned { work, folder, computed } = request.plan(&mut parents)?;
        let is_known = work.id().is_some() || request.environment.out.is_some();
        let shown = if is_known { folder.clone() } else { folder.with_file_name("ID") };
        let (mut json, text, left) = match &work {
            Work::Run(plan) => {
                let progress = parents.finished.progress(&plan.id, &plan.recipe, &folder, store);
                let left =
                    progress.left_of(&estimate(plan).map_err(|error| request.origins().locate(error))?);
                let fits = plan.recipe.launch.slurm().map_or_else(|| check_memory(plan, 1), Slurm::check);
                fits.unwrap_or_else(|error| store.monitor.warn(error.to_string()));
                (
                    as_json(plan, &computed, &progress),
                    as_text(plan, &shown, &computed, &progress, &left),
                    left,
                )
            }
            Work::Sweep(planned) => sweep::plan(planned, &shown, &planned.left(&folder, &parents.finished)),
        };
        let before: Vec<Estimate> =
            parents.links.iter().map(|link| link.left(&parents.finished)).collect::<Result<_>>()?;
        let total = Estimate::total(&[&before[..], std::slice::from_ref(&left)].concat(), 1);
        if !self.json {
            return Ok(if before.is_empty() {
                text
            } else {
                with_parents(&parents.links, &before, &text, &total)
            });
        }
        let links = parents.links.iter().zip(&before).map(|(link, left)| {
            json!({
                "recipe": redact::private(&link.file.to_string_lossy()), "name": link.work.name(), "id": link.work.id(),
                "folder": link.work.id().map(|_| link.folder.to_string_lossy()), "finished": link.progress.is_finished(),
                "estimate": left,
            })
        });
        let mut whole = json!({
            "format": 1, "name": work.name(), "id": work.id(), "folder": is_known.then(|| folder.to_string_lossy()),
            "estimate": left, "parents": Vec::from_iter(links), "total": total,
        });
        if let (Some(whole), Some(own)) = (whole.as_object_mut(), json.as_object_mut()) {
            whole.append(own);
        }
        Ok(format!("{whole:#}\n"))
    }
}

fn with_parents(links: &[Link], left: &[Estimate], own: &str, total: &Estimate) -> String {
    let rows = links.iter().zip(left).map(|(link, left)| {
        let state = match link.work.id() {
            _ if link.progress.is_finished() => "finished",
            Some(_) => "to run",
            None => "to run after its parents",
        };
        let folder = link.work.id().map(|_| link.folder.display().to_string()).unwrap_or_default();
        let steps = left.steps.map_or("pending".into(), |steps| steps.to_string());
        let costs = [steps, bytes(Some(left.memory_bytes)), bytes(left.disk_bytes), duration(left)];
        [link.file.display().to_string(), state.into(), folder].into_iter().chain(costs).collect()
    });
    format!(
        "Parent recipes, in the order in which they run:\n{}\n{own}\nTotal, including the \
         parents:\nmemory: {}\ndisk:   {}\ntime:   {}\n",
        table(["parent", "state", "folder", "steps left", "memory", "disk", "time"].map(String::from), rows),
        memory(total),
        bytes(total.disk_bytes),
        duration(total),
    )
}

fn parameters(group: &ParamGroup) -> usize {
    group.specs.iter().map(|spec| spec.count()).sum()
}

fn as_json(plan: &Plan, computed: &[Computed], progress: &Progress) -> Value {
    let optimizers = plan.groups.iter().map(|group| {
        let tensors: Vec<&String> = group.specs.iter().map(|spec| &spec.name).collect();
        (group.name, json!({ "parameters": parameters(group), "tensors": tensors }))
    });
    let (total, trained) = plan.parameters();
    json!({
        "finished": progress.is_finished(),
        "computed": sweep::computed_json(computed),
        "nodes": plan.nodes(),
        "parameters": total,
        "trained_parameters": trained,
        "optimizers": optimizers.collect::<Value>(),
        "recipe": plan.recipe.without_secrets(),
    })
}

fn as_text(
    plan: &Plan,
    folder: &Path,
    computed: &[Computed],
    progress: &Progress,
    estimate: &Estimate,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::UTF8_FULL).set_content_arrangement(ContentArrangement::Dynamic);
    table
        .set_header(["part", "description", "inputs from", "outputs"])
        .add_rows(plan.nodes().iter().map(row));
    let (total, trained) = plan.parameters();
    let mut text = format!("{} runs in {}\n{table}\n", plan.recipe.name(), folder.display());
    for own in computed {
        text += &format!("{} = {}, from {}\n", own.key, label(&json!(own.shown())), own.shown_template());
    }
    text += &format!("parameters: {} trained, of {}\n", HumanCount(trained as u64), HumanCount(total as u64));
    for group in &plan.groups {
        text += &format!(
            "{}: {} parameters in {}\n",
            group.name,
            HumanCount(parameters(group) as u64),
            tensors(group).join(", ")
        );
    }
    match progress {
        Progress::Finished => return text + "This run has finished, so nothing is left to run.\n",
        Progress::Elsewhere { folder, .. } => {
            return text
                + &format!(
                    "The same run has finished in {}, and will be copied from there.\n",
                    folder.display()
                );
        }
        Progress::Steps(0) => {}
        Progress::Steps(done) => text += &format!("This run resumes from step {done}. What is left:\n"),
    }
    text += &format!(
        "steps:  {}\nmemory: {}\ndisk:   {}\ntime:   {}\n",
        estimate.steps.map_or(PENDING.into(), |steps| steps.to_string()),
        memory(estimate),
        bytes(estimate.disk_bytes),
        duration(estimate)
    );
    if !estimate.data_known {
        text += "The data has not been read yet, so these estimates assume typical sample lengths.\n";
    }
    text
}

fn row(node: &Node) -> [String; 4] {
    let state = node.cached.map_or("", |cached| if cached { " (cached)" } else { " (pending)" });
    let reads: Vec<&str> = node.needs.iter().map(|edge| edge.from.as_str()).collect();
    let gives: Vec<String> = node.gives.iter().map(ToString::to_string).collect();
    [node.name.clone(), redact::shown(&format!("{}{state}", node.detail)), reads.join("\n"), gives.join("\n")]
}

/// The group's tensor names. Names that differ only in a layer index are shown once, as `layers.*.weight ×N`.
fn tensors(group: &ParamGroup) -> Vec<String> {
    let mut entries: Vec<(String, &str, usize)> = Vec::new();
    for spec in &group.specs {
        let parts = spec.name.split('.').map(|part| if part.parse::<usize>().is_ok() { "*" } else { part });
        let pattern = parts.collect::<Vec<_>>().join(".");
        match entries.iter_mut().find(|(known, ..)| *known == pattern) {
            Some((.., count)) => *count += 1,
            None => entries.push((pattern, &spec.name, 1)),
        }
    }
    entries
        .into_iter()
        .map(|(pattern, first, count)| if count == 1 { first.into() } else { format!("{pattern} ×{count}") })
        .collect()
}
