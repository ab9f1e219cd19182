//! What an expression sees of the recipe.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};

use minijinja::value::{Enumerator, Object, ObjectRepr, Serde};
use toml::Value;

use super::schema::Node;
use super::template::is_template;

/// The keys and indices that lead to a value.
pub type Address = Vec<String>;

pub fn find<'a>(root: &'a Value, address: &[String]) -> Option<&'a Value> {
    address
        .iter()
        .try_fold(root, |outer, name| outer.get(name).or_else(|| outer.get(name.parse::<usize>().ok()?)))
}

#[derive(Default)]
pub struct Progress {
    /// The values of the templates that have been evaluated.
    pub results: HashMap<Address, Value>,
    /// The first template that the current expression read before it was evaluated.
    pub awaited: Option<Address>,
    /// The last key that it did not find.
    pub missing: Option<Address>,
    /// The values that have been read since the latest template was begun.
    pub read: BTreeSet<Address>,
}

/// A merged recipe whose templates are being evaluated.
pub struct Scope {
    pub values: Value,
    progress: Mutex<Progress>,
}

impl Scope {
    pub fn new(values: toml::Table) -> Arc<Self> {
        Arc::new(Self { values: values.into(), progress: Mutex::default() })
    }

    pub fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().expect("no holder of this lock panics")
    }

    /// A key's schema, under the kind that its table has.
    pub fn node(&self, address: &[String]) -> Option<Node> {
        address.iter().enumerate().try_fold(Node::root(), |node, (depth, name)| {
            let kind = find(&self.values, &address[..depth]).and_then(|table| table.get("kind")?.as_str());
            node.key(name, kind.filter(|kind| !is_template(kind)).or(node.default_kind()))
        })
    }

    /// A key that the recipe leaves out has its default.
    pub fn view(self: &Arc<Self>, address: Address) -> Option<minijinja::Value> {
        let plain = |value: &Value| match value {
            Value::Datetime(date) => date.to_string().into(),
            value => Serde(value).into(),
        };
        let found = find(&self.values, &address);
        if !matches!(found, Some(Value::Table(_) | Value::Array(_))) {
            self.progress().read.insert(address.clone());
        }
        match found {
            Some(Value::String(text)) if is_template(text) => {
                let mut progress = self.progress();
                let result = progress.results.get(&address).map(plain);
                if result.is_none() {
                    progress.awaited.get_or_insert(address);
                }
                result
            }
            Some(Value::Table(_) | Value::Array(_)) => {
                Some(minijinja::Value::from_object(View { scope: self.clone(), address }))
            }
            Some(value) => Some(plain(value)),
            None => match self.node(&address).and_then(|node| node.0.get("default")) {
                Some(default) => Some(Serde(default).into()),
                None => {
                    self.progress().missing = Some(address);
                    None
                }
            },
        }
    }
}

/// A table or a list.
struct View {
    scope: Arc<Scope>,
    address: Address,
}

impl std::fmt::Debug for View {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.address.join("."))
    }
}

impl Object for View {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        match find(&self.scope.values, &self.address) {
            Some(Value::Array(_)) => ObjectRepr::Seq,
            _ => ObjectRepr::Map,
        }
    }

    fn get_value(self: &Arc<Self>, key: &minijinja::Value) -> Option<minijinja::Value> {
        self.scope.view([&self.address[..], &[key.to_string()]].concat())
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        match find(&self.scope.values, &self.address) {
            Some(Value::Array(items)) => Enumerator::Seq(items.len()),
            Some(Value::Table(table)) => {
                Enumerator::Values(table.keys().map(|name| name.as_str().into()).collect())
            }
            _ => Enumerator::Empty,
        }
    }
}
