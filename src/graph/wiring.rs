//! Nodes, and the typed outputs that they hand to each other.

use std::cell::OnceCell;
use std::fmt;
use std::rc::Rc;

use serde::Serialize;

use crate::error::{Error, Result};
use crate::flow::Flow;

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Port {
    pub flow: Flow,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub width: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vocab: Option<usize>,
}

impl From<Flow> for Port {
    fn from(flow: Flow) -> Self {
        Self { flow, width: None, vocab: None }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = [("width", self.width), ("vocabulary", self.vocab)];
        let sizes: Vec<String> =
            sizes.iter().filter_map(|(name, size)| Some(format!("{name} {}", (*size)?))).collect();
        f.write_str(self.flow.description_and_hint().0)?;
        if sizes.is_empty() { Ok(()) } else { write!(f, " ({})", sizes.join(", ")) }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Source,
    Stage,
    Step,
    Evaluation,
}

/// Where something comes from.
#[derive(Debug, Clone, Serialize)]
pub struct Edge {
    pub flow: Flow,
    pub from: String,
}

/// One result of a node, and the work that makes it. The work asks the node's own inputs for theirs, so
/// asking the last node runs all that it depends on.
pub struct Output<T> {
    pub edge: Edge,
    pub port: Port,
    pub work: Rc<dyn Fn() -> Result<T>>,
}

impl<T> Clone for Output<T> {
    fn clone(&self) -> Self {
        Self { edge: self.edge.clone(), port: self.port, work: self.work.clone() }
    }
}

impl<T> Output<T> {
    pub fn get(&self) -> Result<T> {
        (self.work)()
    }
}

/// Memoizes `work`. Models are not wrapped in this, so that they are freed when their last user drops them.
pub fn once<T: Clone + 'static>(work: impl Fn() -> Result<T> + 'static) -> Rc<dyn Fn() -> Result<T>> {
    let cell = OnceCell::new();
    Rc::new(move || match cell.get() {
        Some(value) => Ok(T::clone(value)),
        None => work().map(|value| cell.get_or_init(|| value).clone()),
    })
}

#[derive(Debug, Clone, Serialize)]
pub struct Node {
    /// The recipe table that it comes from, optionally followed by a space and what it does, as in `data
    /// tokenize`.
    pub name: String,
    pub phase: Phase,
    pub detail: String,
    /// For a stage, whether its output is ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cached: Option<bool>,
    pub needs: Vec<Edge>,
    pub gives: Vec<Port>,
    /// For a stage, what identifies its output.
    #[serde(skip)]
    pub key: Option<String>,
    /// The revision of the node's code. It is part of the run's id once it is above 1.
    #[serde(skip)]
    pub revision: u32,
}

/// The error for a table that needs what no part gives.
pub fn missing(table: &str, flow: Flow) -> Error {
    let (what, hint) = flow.description_and_hint();
    Error::input(format!("[{table}] needs {what}, which nothing in the recipe provides"))
        .hint(hint)
        .key(table)
}

impl Node {
    /// Adds an edge from `output` to this node, and returns a handle with which the node's work can get the
    /// value.
    pub fn reads<T>(&mut self, output: &Output<T>) -> Output<T> {
        self.needs.push(output.edge.clone());
        output.clone()
    }

    /// Like `reads`, but fails with a hint if the recipe has no part that gives the output.
    pub fn requires<T>(&mut self, output: Option<&Output<T>>, flow: Flow) -> Result<Output<T>> {
        output.map(|output| self.reads(output)).ok_or_else(|| missing(self.table(), flow))
    }

    /// Adds an edge from every offer of each of the `flows`. Fails if nothing offers one of them.
    pub fn requires_all(&mut self, flows: &[Flow], offers: &[Edge]) -> Result<()> {
        for &flow in flows {
            let before = self.needs.len();
            self.needs.extend(offers.iter().filter(|offer| offer.flow == flow).cloned());
            if self.needs.len() == before {
                return Err(missing(self.table(), flow));
            }
        }
        Ok(())
    }

    pub fn gives<T>(&mut self, port: impl Into<Port>, work: Rc<dyn Fn() -> Result<T>>) -> Output<T> {
        let port = port.into();
        Output { edge: self.offers(port), port, work }
    }

    /// Declares an output with no work attached, for values that exist only inside a step, such as gradients.
    pub fn offers(&mut self, port: impl Into<Port>) -> Edge {
        Edge { flow: self.gives.push_mut(port.into()).flow, from: self.name.clone() }
    }

    fn table(&self) -> &str {
        table_of(&self.name)
    }
}

fn table_of(node: &str) -> &str {
    node.split(' ').next().unwrap_or_default()
}

/// Nodes in the order in which they run.
#[derive(Default)]
pub struct Graph(pub Vec<Node>);

impl Graph {
    pub fn add(&mut self, name: impl Into<String>, phase: Phase, detail: String) -> &mut Node {
        self.0.push_mut(Node {
            name: name.into(),
            phase,
            detail,
            cached: None,
            needs: Vec::new(),
            gives: Vec::new(),
            key: None,
            revision: 1,
        })
    }

    pub fn last(&mut self) -> &mut Node {
        self.0.last_mut().expect("a node has been added")
    }

    /// The output, if any node of this phase reads it.
    pub fn read_in<T>(&self, phase: Phase, output: &Output<T>) -> Option<Output<T>> {
        let mut edges = self.0.iter().filter(|node| node.phase == phase).flat_map(|node| &node.needs);
        // It may come through a stage of the same table.
        edges
            .any(|edge| edge.flow == output.edge.flow && table_of(&edge.from) == table_of(&output.edge.from))
            .then(|| output.clone())
    }

    pub fn is_read(&self, node: &str) -> bool {
        self.0.iter().flat_map(|reader| &reader.needs).any(|edge| edge.from == node)
    }
}
