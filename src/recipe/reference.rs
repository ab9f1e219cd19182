//! Generates `docs/reference/keys.md` and `schemas/recipe.json`, and fails when they are stale.

use std::fmt::Write;
use std::path::Path;

use super::check::join;
use super::schema::{Node, published};

fn about(node: Node) -> String {
    Node(&node.0["description"]).text().replace('\n', " ")
}

fn key_table(page: &mut String, node: Node) {
    let keys: Vec<_> = node.own_keys().filter(|(name, key)| *name != "kind" && !key.is_table()).collect();
    if !keys.is_empty() {
        page.push_str("\n| Key | Value | Default | Meaning |\n|---|---|---|---|\n");
    }
    for (name, key) in keys {
        let default = match key.0.get("default") {
            _ if node.list("required").any(|required| required.text() == name) => "required".into(),
            default => default.map(|value| format!("`{value}`")).unwrap_or_default(),
        };
        writeln!(page, "| `{name}` | {} | {default} | {} |", key.expects(), about(key)).unwrap();
    }
}

fn section(page: &mut String, node: Node, path: &str) {
    let title = if path.is_empty() { "Top level".into() } else { format!("`[{path}]`") };
    writeln!(page, "\n## {title}\n\n{}", about(node)).unwrap();
    let each = node.entries().filter(|entry| entry.is_table()).unwrap_or(node);
    key_table(page, each);
    for (name, kind) in each.kinds() {
        let default = if node.default_kind() == Some(name) { ", the default" } else { "" };
        writeln!(page, "\n### `kind = \"{name}\"`{default}\n\n{}", about(kind)).unwrap();
        key_table(page, kind);
    }
    for (name, table) in node.own_keys().filter(|(_, key)| key.is_table()) {
        section(page, table, &join(path, name));
    }
}

#[test]
fn generated_files_are_current() {
    let command = "RUNNER_UPDATE=1 cargo test --lib recipe";
    let mut page = format!("# Recipe keys\n\nGenerated from the config structs by `{command}`.\n");
    section(&mut page, Node::root(), "");
    for (file, text) in [("docs/reference/keys.md", page), ("schemas/recipe.json", published())] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(file);
        if std::env::var_os("RUNNER_UPDATE").is_some() {
            crate::io::atomic::write(&path, &text).unwrap();
        }
        assert!(
            std::fs::read_to_string(path).is_ok_and(|found| found == text),
            "{file} is stale: run `{command}`"
        );
    }
}
