//! The schema that is derived from the config structs. Checking, merging, path resolution, run
//! ids and the reference page all read it, so that a key is declared in one place.
//!
//! Beside the standard keywords, a field may carry `x-displaces` (inherited keys that it removes),
//! `x-outside-id` (it is no part of a run's id) and `format` = `path` or `source`; a table with
//! kinds may carry `x-default-kind`, and a kind `x-lacks` (common keys that it does not have). `x-any`
//! marks a value that is checked elsewhere.

use std::sync::LazyLock;

use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use super::config::Recipe;

static SCHEMA: LazyLock<Value> = LazyLock::new(|| {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let mut schema = settings.into_generator().into_root_schema_for::<Recipe>().to_value();
    drop_nulls(&mut schema);
    add_mixture(&mut schema["properties"]["data"]);
    schema
});

/// A source of a mixture has the keys of `[data]`, and two of its own.
fn add_mixture(data: &mut Value) {
    let mut source = data.clone();
    source["properties"]["weight"] = json!({ "type": "number", "minimum": 0, "maximum": 1e15 });
    source["properties"]["name"] = json!({ "type": "string" });
    let description = "Several data sources to mix, each a `[[data.mix]]` table with any of these keys; it inherits the \
                       rest. Its `weight`, by default 1, sets its share of the samples. Its `name`, by default its file's, \
                       appears in the names of its metrics.";
    data["properties"]["mix"] = json!({ "description": description, "type": "array", "minItems": 1, "maxItems": 256, "items": source });
}

/// TOML has no null: an optional key is simply absent.
fn drop_nulls(schema: &mut Value) {
    match schema {
        Value::Array(items) => {
            items.retain(|item| {
                !item.is_null() && item != "null" && item.get("type").is_none_or(|kind| kind != "null")
            });
            items.iter_mut().for_each(drop_nulls);
        }
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(drop_nulls);
            if let Some([only]) = fields.get("type").and_then(Value::as_array).cloned().as_deref() {
                fields["type"] = only.clone();
            }
            if let Some([Value::Object(only)]) =
                fields.get("anyOf").and_then(Value::as_array).cloned().as_deref()
            {
                fields.shift_remove("anyOf");
                for (key, value) in only {
                    fields.entry(key).or_insert(value.clone());
                }
            }
        }
        _ => {}
    }
}

/// The schema of one key or table.
#[derive(Clone, Copy)]
pub struct Node(pub &'static Value);

impl Node {
    pub fn root() -> Self {
        Self(&SCHEMA)
    }

    pub fn is_table(self) -> bool {
        self.0["type"] == "object" || self.0["oneOf"].is_array()
    }

    /// The schema of each table, in a list of tables. A key names one of them by its number, from 0.
    pub fn tables(self) -> Option<Self> {
        Some(Self(&self.0["items"])).filter(|item| item.0["oneOf"].is_array())
    }

    /// Whether other keys lie inside it.
    pub fn has_keys(self) -> bool {
        self.is_table() || self.tables().is_some()
    }

    /// The nodes or names under a keyword that holds a list.
    pub fn list(self, keyword: &str) -> impl Iterator<Item = Self> + use<> {
        self.0[keyword].as_array().into_iter().flatten().map(Self)
    }

    pub fn text(self) -> &'static str {
        self.0.as_str().unwrap_or_default()
    }

    pub fn kinds(self) -> impl Iterator<Item = (&'static str, Self)> {
        self.list("oneOf").map(|kind| (Self(&kind.0["properties"]["kind"]["const"]).text(), kind))
    }

    pub fn kind(self, name: &str) -> Option<Self> {
        self.kinds().find(|(kind, _)| *kind == name).map(|(_, node)| node)
    }

    pub fn default_kind(self) -> Option<&'static str> {
        self.0["x-default-kind"].as_str()
    }

    pub fn own_keys(self) -> impl Iterator<Item = (&'static str, Self)> {
        self.0["properties"].as_object().into_iter().flatten().map(|(name, node)| (name.as_str(), Self(node)))
    }

    /// The table's keys under one kind, or under any of them.
    pub fn keys(self, kind: Option<&str>) -> impl Iterator<Item = (&'static str, Self)> {
        let kinds = self.kinds().filter(move |(name, _)| kind.is_none_or(|kind| kind == *name));
        let own = kind.and_then(|kind| self.kind(kind));
        let lacks =
            move |name: &str| own.is_some_and(|own| own.list("x-lacks").any(|lacked| lacked.text() == name));
        kinds
            .flat_map(|(_, node)| node.own_keys())
            .chain(self.own_keys().filter(move |(name, _)| !lacks(name)))
    }

    pub fn is_any(self) -> bool {
        self.0["x-any"] == true
    }

    pub fn key(self, name: &str, kind: Option<&str>) -> Option<Self> {
        if self.is_any() {
            return Some(self);
        } else if let Some(table) = self.tables() {
            return name.parse::<usize>().ok().map(|_| table);
        }
        let own = |node: Self| node.0.get("properties")?.get(name).map(Self);
        let mut kinds = self.kinds().filter(|(other, _)| kind.is_none_or(|kind| kind == *other));
        let is_lacked = || {
            kind.and_then(|kind| self.kind(kind))
                .is_some_and(|own| own.list("x-lacks").any(|lacked| lacked.text() == name))
        };
        kinds
            .find_map(|(_, node)| own(node))
            .or_else(|| own(self).filter(|_| !is_lacked()))
            .or_else(|| self.entries())
    }

    /// The schema of every entry, in a table whose keys the user chooses.
    pub fn entries(self) -> Option<Self> {
        self.0.get("additionalProperties").filter(|entries| entries.is_object()).map(Self)
    }

    /// What a value must be, in words.
    pub fn expects(self) -> String {
        let choices: Vec<String> = self.list("enum").map(|choice| format!("`{}`", choice.text())).collect();
        if self.0["anyOf"].is_array() {
            return self.list("anyOf").map(Self::expects).collect::<Vec<_>>().join(", or ");
        } else if !self.0["const"].is_null() {
            return format!("`{}`", self.0["const"]);
        } else if !choices.is_empty() {
            return format!("one of {}", choices.join(", "));
        }
        let limits =
            [("minimum", "≥"), ("exclusiveMinimum", ">"), ("maximum", "≤"), ("exclusiveMaximum", "<")];
        let limits =
            limits.iter().filter_map(|(keyword, sign)| Some(format!(" {sign} {}", self.0.get(keyword)?)));
        let limits = limits.collect::<Vec<_>>().join(" and");
        match Self(&self.0["type"]).text() {
            "integer" => format!("a whole number{limits}"),
            "number" => format!("a number{limits}"),
            "boolean" => "`true` or `false`".into(),
            "string" => "text".into(),
            "array" => match (
                self.0["minItems"].as_u64(),
                self.0["maxItems"].as_u64(),
                Self(&self.0["items"]).expects(),
            ) {
                (least, Some(count), item) if least == Some(count) => {
                    format!("a list of {count}, each {item}")
                }
                (least, Some(most), item) => {
                    format!("a list of {} to {most}, each {item}", least.unwrap_or(0))
                }
                (Some(1..), _, item) => format!("a list of one or more, each {item}"),
                (_, _, item) => format!("a list, each {item}"),
            },
            _ => "a table".into(),
        }
    }
}

/// The schema for editors. A file is only one layer, so nothing is required, a table may be
/// `false`, and its kind may be inherited. Any value may be a text with an expression.
pub fn published() -> String {
    const EXPRESSION: &str = r"\$\{";

    fn or_expression(mut schema: Map<String, Value>) -> Value {
        if ["enum", "anyOf"].iter().any(|keyword| schema.contains_key(*keyword)) {
            let notes = ["description", "default"].map(|keyword| schema.shift_remove_entry(keyword));
            let choices = ("anyOf".into(), json!([schema, { "type": "string", "pattern": EXPRESSION }]));
            return notes.into_iter().flatten().chain([choices]).collect();
        } else if let Some(types) = schema.get_mut("type").filter(|own| **own != "string") {
            *types = types
                .as_array()
                .cloned()
                .unwrap_or(vec![types.clone()])
                .into_iter()
                .chain(["string".into()])
                .collect();
            schema.insert("pattern".into(), EXPRESSION.into());
        }
        schema.into()
    }

    fn relax(node: Node) -> Value {
        let mut out = node.0.as_object().cloned().unwrap_or_default();
        out.retain(|keyword, _| {
            !keyword.starts_with("x-") && !["required", "oneOf", "format"].contains(&keyword.as_str())
        });
        out.extend(node.0.get("items").map(|item| ("items".into(), relax(Node(item)))));
        if let Some(choices) = out.get_mut("anyOf") {
            *choices = node.list("anyOf").map(relax).collect();
        }
        if !node.is_table() {
            return or_expression(out);
        }
        let mut keys: Map<String, Value> =
            node.keys(None).map(|(name, key)| (name.into(), relax(key))).collect();
        if let Some(kind) = keys.get_mut("kind") {
            let describe =
                |(name, kind): (&str, Node)| json!({ "const": name, "description": kind.0["description"] });
            let kinds = node.kinds().map(describe).chain([json!({ "pattern": EXPRESSION })]);
            *kind = json!({ "type": "string", "oneOf": Vec::from_iter(kinds) });
        }
        out.shift_remove("default");
        out.insert("type".into(), json!(["object", "boolean"]));
        out.insert("not".into(), json!({ "const": true }));
        out.insert("properties".into(), keys.into());
        out.insert("additionalProperties".into(), node.entries().map_or(false.into(), relax));
        or_expression(out)
    }
    format!("{:#}\n", relax(Node::root()))
}
