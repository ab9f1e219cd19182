//! All the layers of a recipe together.

use std::path::Path;

use super::config::{Recipe, Record};
use super::layer::{Layer, Overrides};
use super::origins::Origins;
use super::schema::Node;
use super::sweep::SweepConfig;
use super::{axes, check, merge};
use crate::error::{Error, Result};
use crate::results::RECIPE;

/// All the layers of a recipe as one table, which a sweep's axes may yet complete.
#[derive(Clone)]
pub struct Layered {
    values: toml::Table,
    pub origins: Origins,
    pub sweep: Option<SweepConfig>,
    file: String,
    record: Option<Record>,
}

impl Layered {
    pub fn load(path: &Path, overrides: &Overrides) -> Result<Self> {
        let mut layers = Layer::files(path)?;
        let record = layers.last().and_then(|layer| layer.record.clone());
        layers.extend(Layer::overrides(overrides)?);
        let (mut values, mut origins) = (toml::Table::new(), Origins::default());
        for mut layer in layers {
            origins.0.extend(std::mem::take(&mut layer.origins.0));
            values = merge::apply(values, layer).map_err(|error| origins.locate(error))?;
        }
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        values.entry("name").or_insert(stem.as_ref().into());
        let sweep = values.remove("sweep").map(toml::Value::try_into).transpose();
        let sweep = sweep.map_err(|error: toml::de::Error| {
            origins.locate(Error::input(format!("[sweep]: {}", error.message())).key("sweep"))
        })?;
        Ok(Self { values, origins, sweep, file: path.display().to_string(), record })
    }

    /// With a value for each of these axes, which are then to blame for their keys.
    pub fn with<'a>(&self, values: impl Iterator<Item = &'a (String, toml::Value)>) -> Result<Self> {
        let mut layered = self.clone();
        for (key, value) in values {
            let place = ["grid", "zip", "random"]
                .iter()
                .find_map(|group| self.origins.0.get(&format!("sweep.{group}.{key}")));
            layered.origins.0.extend(place.map(|place| (key.clone(), place.clone())));
            layered.values = merge::apply(
                layered.values,
                Layer { values: axes::nest(key, value.clone()), ..Layer::default() },
            )?;
        }
        Ok(layered)
    }

    pub fn seed(&self) -> u64 {
        self.values.get("seed").and_then(toml::Value::as_integer).unwrap_or(0) as u64
    }

    /// The settings that are part of a sweep's id: all that decide a run's but the `axes`.
    pub fn identity(&self, axes: &[&str]) -> serde_json::Value {
        let unset = Layer { unset: axes.iter().map(|&axis| axis.into()).collect(), ..Layer::default() };
        Node::root()
            .identity(&serde_json::json!(merge::apply(self.values.clone(), unset).unwrap_or_default()))
    }

    pub fn recipe(&self) -> Result<Recipe> {
        let mut recipe =
            Recipe::from_values(self.values.clone()).map_err(|error| match self.origins.locate(error) {
                error if error.0.place.is_none() => error.within(&self.file),
                error => error,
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
