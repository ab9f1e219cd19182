//! All the layers of a recipe together.

use std::path::Path;
use std::sync::Arc;

use toml::{Table, Value};

use super::config::{Recipe, Record};
use super::layer::{Layer, Overrides};
use super::merge::Stack;
use super::origins::Origins;
use super::schema::Node;
use super::stored_sweep::SweepRecipe;
use super::sweep::SweepConfig;
use super::variables::{Computed, Evaluator, conform};
use super::{axes, check, mixture, paths, pins, scope, template, unused, variants};
use crate::error::{Cause, Error, Result};
use crate::results::RECIPE;

/// All the layers of a recipe merged, which a sweep's axes may yet complete.
#[derive(Clone)]
pub struct Layered {
    /// Without `[sweep]`, and with its templates as they are written.
    values: Table,
    pub origins: Origins,
    pub sweep: Option<Arc<SweepConfig>>,
    file: String,
    record: Option<Record>,
}

/// Builds the `[sweep]` config, evaluating the expressions that define the sweep itself, such as its seeds or
/// a whole axis.
fn sweep_config(values: &Table, origins: &Origins) -> Result<Option<SweepConfig>> {
    let mut sweep = match values.get("sweep") {
        Some(Value::Table(sweep)) => sweep.clone(),
        Some(_) => return Err(Error::input("[sweep] as a whole cannot be an expression").key("sweep")),
        None => return Ok(None),
    };
    let mut evaluator = Evaluator::new(values.clone(), origins);
    let mut result = |key: &[&str]| {
        let address = Vec::from_iter(["sweep"].iter().chain(key).map(|name| name.to_string()));
        evaluator.value(&address).map(|value| value.expect("the key is there"))
    };
    for (name, content) in
        sweep.iter_mut().filter(|(name, _)| !["variants", "exclude"].contains(&name.as_str()))
    {
        let Some(group) = content.as_table_mut().filter(|_| axes::GROUPS.contains(&name.as_str())) else {
            *content = result(&[name])?;
            continue;
        };
        for (key, axis) in group.iter_mut().filter(|(_, axis)| axes::is_computed(axis)) {
            let own = format!("sweep.{name}.{key}");
            *axis = result(&[name, key])?;
            let locate = |path: &str, is_source| paths::locate(path, is_source, &origins.folder_of(&own));
            if key != "trials" {
                axes::normalize_axis(name, key, axis, &locate).map_err(|error| error.replace_key(&own))?;
            }
        }
    }
    variants::arrange(&mut sweep, origins)?;
    let mut layer = axes::nest("sweep", sweep.into());
    conform(Node::root().key("sweep", None), &mut layer["sweep"]);
    check::layer(Node::root(), &layer, "").map_err(|error| evaluator.explain(error))?;
    let mut config: SweepConfig = layer["sweep"].clone().try_into().map_err(|error: toml::de::Error| {
        Error::input(format!("[sweep]: {}", error.message())).key("sweep")
    })?;
    if let Some(random) = &mut config.random {
        let all = Value::from(values.clone());
        let is_whole = |axis: &&String| {
            axis.starts_with("vars.")
                && scope::find(&all, &check::segments(axis)).is_some_and(Value::is_integer)
        };
        random.whole_variables = random.axes.keys().filter(is_whole).cloned().collect();
    }
    Ok(Some(config))
}

impl Layered {
    pub fn load(path: &Path, overrides: &Overrides) -> Result<Self> {
        let mut layers = Layer::files(path)?;
        let record = layers.last().and_then(|layer| layer.record.clone());
        let files = layers.len();
        layers.extend(Layer::overrides(overrides)?);
        let mut stack = Stack::default();
        let mut origins = Origins::default();
        let mut is_pinned = false;
        for (index, layer) in layers.iter_mut().enumerate() {
            if index >= files
                && let Some(Value::Table(mut sweep)) = stack.merged()?.remove("sweep")
                && pins::apply(&mut sweep, layer)
            {
                is_pinned = true;
                stack.remove([vec!["sweep".into()]]);
                stack.push(Layer { values: axes::nest("sweep", sweep.into()), ..Layer::default() })?;
                for (key, place) in layer.origins.0.iter().filter(|(key, _)| key.starts_with("vars.")) {
                    origins
                        .0
                        .extend(axes::GROUPS.map(|group| (format!("sweep.{group}.{key}"), place.clone())));
                }
            }
            origins.0.extend(std::mem::take(&mut layer.origins.0));
            stack.push(layer.clone()).map_err(|error| origins.locate(error))?;
        }
        let mut values = stack.merged()?;
        let stem = template::escape(&path.file_stem().unwrap_or_default().to_string_lossy());
        values.entry("name").or_insert(stem.into());
        let sweep = sweep_config(&values, &origins).map_err(|error| origins.locate(error))?;
        let sweep = sweep.map(|sweep| SweepConfig { is_pinned, ..sweep }.into());
        let mut layered = Self { values, origins, sweep, file: path.display().to_string(), record };
        if let Err(error) = unused::check(&layers, &layered.values) {
            // Where a variable is misspelt in its only use, the unknown name says more.
            let misspelt = layered.sweep.is_none().then(|| layered.evaluate().err()).flatten();
            let misspelt = misspelt.filter(|own| own.0.cause == Some(Cause::UnknownName));
            return Err(misspelt.unwrap_or_else(|| layered.origins.locate(error)));
        }
        layered.values.remove("sweep");
        Ok(layered)
    }

    /// The layer that an axis's value stands for, and the key under which it is written.
    fn layer_of(&self, (axis, value): &(String, Value)) -> (Layer, String) {
        let variants = self.sweep.as_ref().and_then(|sweep| sweep.variants.get(axis));
        if let Some((variants, name)) = variants.zip(value.as_str()) {
            let values = variants.0[name].as_table().cloned().unwrap_or_default();
            return (Layer::of_variant(values), format!("sweep.variants.{axis}.{name}"));
        }
        let mut written = axes::GROUPS.iter().map(|group| format!("sweep.{group}.{axis}"));
        let written = written.find(|key| self.origins.0.contains_key(key)).unwrap_or(axis.clone());
        (Layer { values: axes::nest(axis, value.clone()), ..Layer::default() }, written)
    }

    fn is_variant(&self, axis: &str) -> bool {
        self.sweep.as_ref().is_some_and(|sweep| sweep.variants.contains_key(axis))
    }

    /// The recipe of one trial: applies each (axis, value) of `point` as a layer. Axes that have no effect in
    /// this trial, since another axis removes their table or their variable's use, are dropped from `point`.
    pub fn with(&self, point: &mut Vec<(String, Value)>) -> Result<Self> {
        let all = Vec::from_iter(point.iter().map(|own| self.layer_of(own).0));
        let is_ruled_out = |axis: &str, layer: &Layer| {
            let is_unset = |key: &String| check::segments(axis).starts_with(&check::segments(key));
            axes::rules_out(&layer.values, axis) || layer.unset.iter().any(is_unset)
        };
        point.retain(|(axis, _)| self.is_variant(axis) || !all.iter().any(|layer| is_ruled_out(axis, layer)));
        let layers = Vec::from_iter(point.iter().map(|own| self.layer_of(own)));
        let mut layered = self.clone();
        let mut stack = Stack::of(self.values.clone());
        for ((axis, _), (layer, written)) in point.iter().zip(&layers) {
            let keys = axes::leaves(&layer.values);
            match self.is_variant(axis) {
                true => layered.origins.redirect(keys, |key| format!("{written}.{key}")),
                false => layered.origins.redirect([keys, vec![axis.clone()]].concat(), |_| written.clone()),
            }
            stack.push(layer.clone()).map_err(|error| layered.origins.locate(error))?;
        }
        layered.values = stack.merged()?;
        for ((axis, value), (layer, written)) in point.iter().zip(&layers) {
            if !axes::holds(Node::root(), Some(&layered.values), &layer.values) {
                let what = if self.is_variant(axis) {
                    format!("a key of the variant {value}")
                } else {
                    format!("`{axis}`")
                };
                let error = Error::input(format!(
                    "another axis overrides {what}, so the results would show a \
                     value that was not used"
                ))
                .hint(
                    "set each key on one axis only; keys that exclude each other, such as \
                     `steps` and `epochs`, count as one",
                );
                return Err(self.origins.locate(error.key(written)));
            }
        }
        point.retain(|(axis, _)| !axis.starts_with("vars.") || unused::is_read(&layered.values, axis));
        Ok(layered)
    }

    pub fn seed(&self) -> u64 {
        let seed = Evaluator::new(self.values.clone(), &self.origins).value(&["seed".into()]);
        seed.ok().flatten().and_then(|seed| seed.as_integer()).unwrap_or(0) as u64
    }

    /// The settings that are part of a sweep's id: those of a run's id, without the `axes`.
    pub fn identity(&self, axes: &[String]) -> serde_json::Value {
        let mut stack = Stack::of(self.values.clone());
        stack.remove(axes.iter().filter(|axis| !self.is_variant(axis)).map(|axis| check::segments(axis)));
        Node::root().identity(&serde_json::json!(stack.merged().unwrap_or_default()))
    }

    /// The keys that may differ between a sweep's trials, besides its axes: those of its variants, and its templates.
    pub fn varying_keys(&self) -> Vec<String> {
        let axes = self.sweep.iter().flat_map(|sweep| sweep.variants.values());
        let variants = axes.flat_map(|variants| variants.0.values().filter_map(Value::as_table));
        let values = Value::from(self.values.clone());
        let templates = template::all_in(&values).into_iter();
        variants.flat_map(axes::leaves).chain(templates.map(|(address, _)| address.join("."))).collect()
    }

    /// The recipe to store in the sweep's folder. Call `add` on it for each trial before writing it.
    pub fn sweep_recipe(&self) -> SweepRecipe {
        let mut values = self.values.clone();
        let sweep = self.sweep.as_deref().and_then(|sweep| Value::try_from(sweep).ok());
        if let Some(Value::Table(mut sweep)) = sweep {
            sweep.retain(|_, own| {
                !own.as_table().is_some_and(Table::is_empty) && !own.as_array().is_some_and(Vec::is_empty)
            });
            values.insert("sweep".into(), sweep.into());
        }
        SweepRecipe::new(values)
    }

    /// Evaluates the expressions. Returns the recipe, and the value of each expression.
    pub fn evaluate(&self) -> Result<(Recipe, Vec<Computed>)> {
        let mut evaluator = Evaluator::new(self.values.clone(), &self.origins);
        let mut recipe = evaluator.recipe().and_then(Recipe::from_values).map_err(|error| {
            match self.origins.locate(error) {
                error if error.0.place.is_none() => error.within(&self.file),
                error => error,
            }
        })?;
        recipe.record.clone_from(&self.record);
        Ok((recipe, evaluator.computed))
    }
}

impl Recipe {
    /// Loads the recipe of a single run. Fails for a sweep.
    pub fn load(path: &Path, overrides: &Overrides) -> Result<(Self, Origins)> {
        let layered = Layered::load(path, overrides)?;
        if layered.sweep.is_some() {
            let error = Error::input("this recipe is a sweep")
                .hint("name one of its trials/ID, or its best.toml; or set `sweep = false`");
            return Err(layered.origins.locate(error.key("sweep")));
        }
        Ok((layered.evaluate()?.0, layered.origins))
    }

    /// The recipe of the run in `folder`.
    pub fn of_run(folder: &Path, overrides: &Overrides) -> Result<(Self, Origins)> {
        Self::load(&folder.join(RECIPE), overrides)
    }

    fn from_values(mut values: toml::Table) -> Result<Self> {
        let eval = values.get("eval").and_then(Value::as_table);
        if !values.contains_key("data")
            && eval.is_some_and(|eval| eval.contains_key("tasks") || eval.contains_key("samples"))
        {
            values.insert("data".into(), axes::nest("kind", "none".into()).into());
            if let Value::Table(train) = values.entry("train").or_insert(Table::new().into())
                && !train.contains_key("epochs")
            {
                train.entry("steps").or_insert(0.into());
            }
        }
        mixture::expand(&mut values)?;
        check::whole(Node::root(), &mut values, "")?;
        let recipe: Self =
            values.try_into().map_err(|error: toml::de::Error| Error::input(error.message()))?;
        let name = recipe.name();
        if ["", ".", ".."].contains(&name)
            || name.len() > 200
            || name.contains(|c: char| c == '/' || c.is_control())
        {
            return Err(Error::input(format!("{name:?} cannot name a folder"))
                .hint("choose a short name with no `/`")
                .key("name"));
        }
        Ok(recipe)
    }
}
