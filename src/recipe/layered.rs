//! All the layers of a recipe together.

use std::path::Path;

use super::config::{Recipe, Record};
use super::layer::{Layer, Overrides};
use super::merge::Stack;
use super::origins::Origins;
use super::schema::Node;
use super::sweep::SweepConfig;
use super::{axes, check, mixture, pins};
use crate::error::{Error, Result};
use crate::results::RECIPE;

/// All the layers of a recipe merged, which a sweep's axes may yet complete.
#[derive(Clone)]
pub struct Layered {
    stack: Stack,
    pub origins: Origins,
    pub sweep: Option<SweepConfig>,
    file: String,
    record: Option<Record>,
}

impl Layered {
    pub fn load(path: &Path, overrides: &Overrides) -> Result<Self> {
        let mut layers = Layer::files(path)?;
        let record = layers.last().and_then(|layer| layer.record.clone());
        let files = layers.len();
        layers.extend(Layer::overrides(overrides)?);
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let mut stack = Stack::default();
        let mut origins = Origins::default();
        let mut is_pinned = false;
        for (index, mut layer) in layers.into_iter().enumerate() {
            if index >= files
                && let Some(toml::Value::Table(mut sweep)) = stack.merged()?.remove("sweep")
                && pins::apply(&mut sweep, &layer)
            {
                is_pinned = true;
                stack.remove([vec!["sweep".into()]]);
                stack.push(Layer { values: axes::nest("sweep", sweep.into()), ..Layer::default() })?;
            }
            origins.0.extend(std::mem::take(&mut layer.origins.0));
            stack.push(layer).map_err(|error| origins.locate(error))?;
        }
        let mut values = stack.merged()?;
        let sweep = values.remove("sweep").map(toml::Value::try_into).transpose();
        stack.remove([vec!["sweep".into()]]);
        if !values.contains_key("name") {
            stack.push(Layer { values: axes::nest("name", stem.as_ref().into()), ..Layer::default() })?;
        }
        let sweep = sweep.map_err(|error: toml::de::Error| {
            origins.locate(Error::input(format!("[sweep]: {}", error.message())).key("sweep"))
        })?;
        let sweep = sweep.map(|sweep| SweepConfig { is_pinned, ..sweep });
        Ok(Self { stack, origins, sweep, file: path.display().to_string(), record })
    }

    /// With a value for each of these axes, which are then to blame for their keys. It leaves out of `values` those
    /// that another leaves no place for, so that the rest say what the recipe is.
    pub fn with(&self, values: &mut Vec<(String, toml::Value)>) -> Result<Self> {
        let nest = |(key, value): &(String, toml::Value)| axes::nest(key, value.clone());
        let layers = Vec::from_iter(values.iter().map(nest));
        values.retain(|(key, _)| !layers.iter().any(|layer| axes::rules_out(layer, key)));
        let mut layered = self.clone();
        for own @ (key, _) in values.iter() {
            let place =
                axes::GROUPS.iter().find_map(|group| self.origins.0.get(&format!("sweep.{group}.{key}")));
            layered.origins.0.extend(place.map(|place| (key.clone(), place.clone())));
            layered.stack.push(Layer { values: nest(own), ..Layer::default() })?;
        }
        let merged = layered.stack.merged()?;
        if let Some((key, _)) =
            values.iter().find(|own| !axes::holds(Node::root(), Some(&merged), &nest(own)))
        {
            let error =
                Error::input(format!("another axis overrides `{key}`, so its column would not be true"))
                    .hint("set each key, or its rival, on one axis only");
            return Err(layered.origins.locate(error.key(key)));
        }
        Ok(layered)
    }

    pub fn seed(&self) -> u64 {
        self.stack.merged().unwrap_or_default().get("seed").and_then(toml::Value::as_integer).unwrap_or(0)
            as u64
    }

    /// The settings that are part of a sweep's id: all that decide a run's but the `axes`.
    pub fn identity(&self, axes: &[&str]) -> serde_json::Value {
        let mut stack = self.stack.clone();
        stack.remove(axes.iter().map(|axis| check::segments(axis)));
        Node::root().identity(&serde_json::json!(stack.merged().unwrap_or_default()))
    }

    pub fn recipe(&self) -> Result<Recipe> {
        let mut recipe = self.stack.merged().and_then(Recipe::from_values).map_err(|error| {
            match self.origins.locate(error) {
                error if error.0.place.is_none() => error.within(&self.file),
                error => error,
            }
        })?;
        recipe.record.clone_from(&self.record);
        Ok(recipe)
    }
}

impl Recipe {
    /// One that is no sweep.
    pub fn load(path: &Path, overrides: &Overrides) -> Result<(Self, Origins)> {
        let layered = Layered::load(path, overrides)?;
        if layered.sweep.is_some() {
            let error = Error::input("this recipe is a sweep")
                .hint("name one of its trials/ID, or its best.toml; or set `sweep = false`");
            return Err(layered.origins.locate(error.key("sweep")));
        }
        Ok((layered.recipe()?, layered.origins))
    }

    /// The recipe of the run in `folder`.
    pub fn of_run(folder: &Path, overrides: &Overrides) -> Result<(Self, Origins)> {
        Self::load(&folder.join(RECIPE), overrides)
    }

    fn from_values(mut values: toml::Table) -> Result<Self> {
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
