//! `runner plan`

use std::path::Path;

use clap::Args;
use comfy_table::{ContentArrangement, Table, presets};
use indicatif::HumanCount;
use serde_json::{Value, json};

use super::output::{PENDING, bytes, duration, memory};
use super::run::RunArguments;
use super::sweep;
use crate::error::Result;
use crate::graph::{Environment, Estimate, Node, Plan, check_memory, estimate};
use crate::optim::ParamGroup;
use crate::recipe::launch::Slurm;
use crate::redact;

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
        let store = &environment.store;
        let one = |plan: &Plan, folder: &Path| {
            let estimate = estimate(plan)?;
            plan.recipe
                .launch
                .slurm()
                .map_or_else(|| check_memory(plan, 1), Slurm::check)
                .unwrap_or_else(|error| store.monitor.warn(error.to_string()));
            Ok(if self.json {
                format!("{:#}\n", as_json(plan, folder, &estimate))
            } else {
                as_text(plan, folder, &estimate)
            })
        };
        self.run.dispatch(
            environment,
            one,
            |_, _| Ok(()),
            |planned, folder| Ok(sweep::plan(planned, folder, self.json)),
        )
    }
}

fn parameters(group: &ParamGroup) -> usize {
    group.specs.iter().map(|spec| spec.count()).sum()
}

fn as_json(plan: &Plan, folder: &Path, estimate: &Estimate) -> Value {
    let optimizers = plan.groups.iter().map(|group| {
        let tensors: Vec<&String> = group.specs.iter().map(|spec| &spec.name).collect();
        (group.name, json!({ "parameters": parameters(group), "tensors": tensors }))
    });
    let (total, trained) = plan.parameters();
    json!({
        "format": 1,
        "name": plan.recipe.name(),
        "id": plan.id,
        "folder": folder.to_string_lossy(),
        "nodes": plan.nodes(),
        "parameters": total,
        "trained_parameters": trained,
        "optimizers": optimizers.collect::<Value>(),
        "estimate": estimate,
        "recipe": plan.recipe.without_secrets(),
    })
}

fn as_text(plan: &Plan, folder: &Path, estimate: &Estimate) -> String {
    let mut table = Table::new();
    table.load_style(presets::UTF8_FULL).set_content_arrangement(ContentArrangement::Dynamic);
    table.set_header(["part", "what", "reads", "gives"]).add_rows(plan.nodes().iter().map(row));
    let (total, trained) = plan.parameters();
    let mut text = format!("{} runs in {}\n{table}\n", plan.recipe.name(), folder.display());
    text += &format!("parameters: {} trained, of {}\n", HumanCount(trained as u64), HumanCount(total as u64));
    for group in &plan.groups {
        text += &format!(
            "{}: {} parameters in {}\n",
            group.name,
            HumanCount(parameters(group) as u64),
            tensors(group).join(", ")
        );
    }
    text += &format!(
        "steps:  {}\nmemory: {}\ndisk:   {}\ntime:   {}\n",
        estimate.steps.map_or(PENDING.into(), |steps| steps.to_string()),
        memory(estimate),
        bytes(estimate.disk_bytes),
        duration(estimate)
    );
    text + if estimate.data_known {
        ""
    } else {
        "The data has not been read yet, so these guess the samples' lengths.\n"
    }
}

fn row(node: &Node) -> [String; 4] {
    let state = node.cached.map_or("", |cached| if cached { " (cached)" } else { " (pending)" });
    let reads: Vec<&str> = node.needs.iter().map(|edge| edge.from.as_str()).collect();
    let gives: Vec<String> = node.gives.iter().map(ToString::to_string).collect();
    [node.name.clone(), redact::shown(&format!("{}{state}", node.detail)), reads.join("\n"), gives.join("\n")]
}

/// The group's tensors, with those that differ only in their layer's number as one entry.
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
