//! Which of the target's hidden states a run could store, and the teacher that reads them.

use std::rc::Rc;
use std::sync::Arc;

use candle_core::DType;

use super::sources::Models;
use crate::data::{DataConfig, Order};
use crate::distributed::Ranks;
use crate::error::{Error, Result};
use crate::flow::Flow;
use crate::io::Store;
use crate::models::{HiddenLayer, StatesMode};
use crate::ops::Backend;
use crate::recipe::Recipe;
use crate::stages::StatesSpec;
use crate::teacher::{LayerRows, StoredSource, StoredTeacher, Teacher};

pub type LoadTeacher = Rc<dyn Fn() -> Result<Rc<dyn Teacher>>>;

fn mode(recipe: &Recipe) -> StatesMode {
    recipe.target.as_ref().and_then(|target| target.states).unwrap_or_default()
}

/// Whether training never meets one of its samples twice.
fn has_random_windows(source: &DataConfig) -> bool {
    source.kind.is_endless() || source.kind.windows().is_some() && source.order == Order::Random
}

/// Which of the target's hidden states the steps read. `None` if they read none, or if the target has to run
/// in every step.
pub fn spec(
    recipe: &Recipe,
    models: &Models,
    backend: &Backend,
    ranks: &Ranks,
    store: &Store,
) -> Result<Option<Rc<StatesSpec>>> {
    let Some((config, target)) = recipe.target.as_ref().zip(models.target.clone()) else { return Ok(None) };
    let mut layers = Vec::new();
    let by_draft = models.model.spec.drafting().target_layers.into_iter().map(|layer| (layer, true));
    let is_compared = recipe.loss.parts().iter().any(|(_, term)| term.needs().contains(&Flow::TargetStates));
    for (layer, all_tokens) in by_draft.chain(is_compared.then_some((HiddenLayer::Final, false))) {
        if layers.iter().all(|known: &LayerRows| known.layer != layer) {
            layers.push(LayerRows { layer, all_tokens });
        }
    }
    let is_required = mode(recipe) == StatesMode::Stored;
    if layers.is_empty() || recipe.train.steps == Some(0) || mode(recipe) == StatesMode::Live {
        return Ok(None);
    } else if recipe.data.sources().into_iter().any(has_random_windows) {
        let error =
            Error::input("random windows of a token stream never repeat, so their states cannot be stored")
                .hint("remove this key; or read files of text or tokens with `order = \"shuffled\"`")
                .key("target.states");
        return if is_required { Err(error) } else { Ok(None) };
    }
    Ok(Some(Rc::new(StatesSpec {
        target,
        layers,
        dtype: if backend.bf16 || config.states_dtype.is_some() { DType::BF16 } else { DType::F32 },
        is_required,
        backend: backend.clone(),
        ranks: ranks.clone(),
        store: store.clone(),
    })))
}

/// Loads a teacher that reads the stored `sources`, and falls back to the `live` one for anything else.
pub fn teacher(spec: Rc<StatesSpec>, sources: Arc<[StoredSource]>, live: LoadTeacher) -> LoadTeacher {
    Rc::new(move || {
        Ok(Rc::new(StoredTeacher {
            head: spec.target.load_head(&spec.backend)?,
            sources: sources.clone(),
            dtype: spec.dtype,
            backend: spec.backend.clone(),
            monitor: spec.store.monitor.clone(),
            load: live.clone(),
            live: Default::default(),
        }))
    })
}
