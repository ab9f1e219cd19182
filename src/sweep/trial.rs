//! One planned trial of a sweep.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::space::Point;
use crate::error::Result;
use crate::graph::{self, Estimate, Plan};
use crate::recipe::axes::shareable;
use crate::recipe::{Computed, Meaning, Recipe};
use crate::redact;
use crate::results::{Entry, Lock};

pub struct Trial {
    /// Its run's id.
    pub id: String,
    /// The axes that apply to it.
    pub point: Point,
    /// Trials that differ only in their seeds share it.
    pub group: usize,
    pub estimate: Estimate,
    pub(super) pending_stages: Option<String>,
    pub recipe: Recipe,
    pub computed: Vec<Computed>,
    /// The metrics that it will give, and what they mean.
    pub(super) metrics: Vec<String>,
    pub(super) meaning: Meaning,
}

/// An axis's value for display: on one line, and text without its quotes.
fn label(axis: &str, value: &toml::Value) -> String {
    let value = shareable(axis, value);
    if let Some(extreme) =
        value.as_float().filter(|number| number.is_normal() && !(1e-6..1e15).contains(&number.abs()))
    {
        return format!("{extreme:e}");
    }
    redact::printable(&value.as_str().map_or_else(|| value.to_string(), String::from)).replace('\n', "\\n")
}

pub(super) fn describe(point: &Point) -> String {
    Vec::from_iter(point.iter().map(|(axis, value)| format!("{axis} = {}", label(axis, value)))).join(", ")
}

impl Trial {
    pub(super) fn new(plan: Plan, lock: &Lock, point: Point, computed: Vec<Computed>) -> Result<Self> {
        Ok(Self {
            id: plan.id.clone(),
            point,
            computed,
            group: 0,
            estimate: graph::estimate(&plan)?,
            pending_stages: plan.pending_stages(),
            metrics: plan.metrics(),
            meaning: Meaning::of(&plan.recipe, lock),
            recipe: plan.recipe,
        })
    }

    pub(super) fn describe(&self) -> String {
        describe(&self.point)
    }

    fn value(&self, axis: &str) -> Option<&toml::Value> {
        self.point.iter().find(|(name, _)| name == axis).map(|(_, value)| value)
    }

    /// Its value on each axis for display, empty where the axis does not apply.
    pub fn labels(&self, axes: &[String]) -> Vec<String> {
        axes.iter().map(|axis| self.value(axis).map(|value| label(axis, value)).unwrap_or_default()).collect()
    }

    pub fn values(&self, axes: &[String]) -> BTreeMap<String, Value> {
        axes.iter()
            .map(|axis| (axis.clone(), json!(self.value(axis).map(|value| shareable(axis, value)))))
            .collect()
    }

    pub(super) fn entry(&self, axes: &[String]) -> Entry {
        Entry::pending(&self.id, self.group, self.recipe.seed, self.values(axes), self.labels(axes))
    }
}
