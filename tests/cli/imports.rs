//! The order of imports: a folder of `src/` imports only from those below it in `lib.rs`, and no files import
//! each other. Test code is left out, and a `use` of a re-export counts as one of the file that defines the item.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use regex::Regex;

type ModulePath = Vec<String>;

struct Module {
    /// Every path that its code names, but for its re-exports.
    uses: Vec<ModulePath>,
    /// What its `use` items bring in, by name.
    aliases: BTreeMap<String, ModulePath>,
}

/// The paths of a `use` tree such as `a::{b, c::{self, d}}`.
fn expand(tree: &str) -> Vec<ModulePath> {
    let split = |path: &str| {
        Vec::from_iter(path.split("::").map(str::trim).filter(|part| !part.is_empty()).map(String::from))
    };
    let Some((prefix, rest)) = tree.split_once('{') else {
        return vec![split(tree.split(" as ").next().unwrap())];
    };
    let mut depth = 0;
    let branches = rest[..rest.rfind('}').unwrap()].split(|c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        c == ',' && depth == 0
    });
    let paths = branches.filter(|branch| !branch.trim().is_empty()).flat_map(expand);
    paths
        .map(|path| split(prefix).into_iter().chain(path.into_iter().filter(|part| part != "self")).collect())
        .collect()
}

fn parse(source: &str) -> Module {
    let regex = |pattern: &str| Regex::new(pattern).unwrap();
    let code = regex(r"(?m)^\s*//.*$").replace_all(source, "");
    let code = regex(r"(?ms)^#\[cfg\(test\)\]\n(?:[^{;]*;|.*?^\})").replace_all(&code, "");
    let item = regex(r"(?m)^\s*(pub(?:\([^)]*\))? )?use ([^;]+);");
    let mut module = Module { uses: Vec::new(), aliases: BTreeMap::new() };
    for found in item.captures_iter(&code) {
        for path in expand(&found[2]) {
            module.aliases.insert(path[path.len() - 1].clone(), path.clone());
            module.uses.extend(found.get(1).is_none().then_some(path));
        }
    }
    let rest = item.replace_all(&code, "");
    module.uses.extend(
        regex(r"\b[a-z_][a-z0-9_]*(?:::\w+)+").find_iter(&rest).flat_map(|path| expand(path.as_str())),
    );
    module
}

fn read_tree(folder: &Path, path: &[String], modules: &mut BTreeMap<ModulePath, Module>) {
    for entry in fs::read_dir(folder).unwrap() {
        let file = entry.unwrap().path();
        let stem = file.file_stem().unwrap().to_str().unwrap();
        let own = if stem == "mod" { path.to_vec() } else { [path, &[stem.into()]].concat() };
        if file.is_dir() {
            read_tree(&file, &own, modules);
        } else if file.extension().unwrap() == "rs"
            && !["tests", "testing", "properties", "lib", "main"].contains(&stem)
        {
            modules.insert(own, parse(&fs::read_to_string(&file).unwrap()));
        }
    }
}

/// The file that defines what `path` names in the module `from`, unless that is another crate's or a module.
fn resolve(modules: &BTreeMap<ModulePath, Module>, from: &[String], path: &[String]) -> Option<ModulePath> {
    let mut at = from.to_vec();
    for (index, part) in path.iter().enumerate() {
        let child = [&at[..], std::slice::from_ref(part)].concat();
        match (part.as_str(), modules.get(&at).and_then(|module| module.aliases.get(part))) {
            ("crate", _) => at.clear(),
            ("super", _) => _ = at.pop(),
            (_, _) if modules.contains_key(&child) && (index + 1 < path.len() || at.is_empty()) => at = child,
            (_, Some(alias)) if alias[0] != *part => {
                return resolve(modules, &at, &[alias, &path[index + 1..]].concat());
            }
            _ => return (index > 0 && !modules.contains_key(&child)).then_some(at),
        }
    }
    None
}

fn imports(modules: &BTreeMap<ModulePath, Module>) -> BTreeMap<ModulePath, BTreeSet<ModulePath>> {
    let each = modules.iter().map(|(from, module)| {
        let targets = module.uses.iter().filter_map(|path| resolve(modules, from, path));
        (from.clone(), targets.filter(|to| to != from && !to.is_empty()).collect())
    });
    each.collect()
}

/// The files that are on a cycle, or between two.
fn tangled(mut imports: BTreeMap<ModulePath, BTreeSet<ModulePath>>) -> Vec<String> {
    loop {
        let left = imports.clone();
        let is_inside = |file: &ModulePath, targets: &BTreeSet<ModulePath>| {
            targets.iter().any(|to| left.contains_key(to))
                && left.values().any(|others| others.contains(file))
        };
        imports.retain(|file, targets| is_inside(file, targets));
        if imports.len() == left.len() {
            let each = imports.iter().flat_map(|(from, targets)| {
                targets.iter().filter(|to| left.contains_key(*to)).map(move |to| (from, to))
            });
            return each.map(|(from, to)| format!("{} -> {}", from.join("/"), to.join("/"))).collect();
        }
    }
}

#[test]
fn folders_import_only_downwards_and_no_files_import_each_other() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut modules = BTreeMap::new();
    read_tree(&source, &[], &mut modules);
    let library = fs::read_to_string(source.join("lib.rs")).unwrap();
    let order =
        Vec::from_iter(library.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')));
    let level = |path: &ModulePath| order.iter().position(|name| *name == path[0]).unwrap();
    let imports = imports(&modules);
    assert!(imports.values().map(BTreeSet::len).sum::<usize>() > 1000, "the imports were not found");
    for (from, targets) in &imports {
        let upward = targets.iter().find(|to| level(to) < level(from));
        assert_eq!(upward, None, "{from:?} imports from above");
    }
    assert_eq!(tangled(imports), [""; 0]);
}

#[test]
fn a_cycle_through_a_re_export_is_found() {
    let files = [
        ("a", "mod b;\nmod c;\npub use b::B;"),
        ("a/b", "use super::{c::{self, C}};\npub struct B;"),
        ("a/c", "pub struct C(crate::a::B);\n#[cfg(test)]\nuse crate::d::D;"),
        ("d", "use crate::a::B;\npub struct D;"),
    ];
    let modules = files.map(|(path, source)| (path.split('/').map(String::from).collect(), parse(source)));
    assert_eq!(tangled(imports(&modules.into())), ["a/b -> a/c", "a/c -> a/b"]);
}

/// Otherwise a step or a decoded token could wait for a GPU without being counted.
#[test]
fn steps_and_decoding_read_from_the_device_only_through_the_backend() {
    let reads = Regex::new(r"\.to_(vec[0-3]|scalar)\b|::to_vec[0-3]\b|to_device\(&Device::Cpu\)").unwrap();
    let folders = "train loss optim teacher generate eval nn models/decoder models/drafts models/fractus";
    for folder in folders.split(' ') {
        let files = glob::glob(&format!("{}/src/{folder}/**/*.rs", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let files = Vec::from_iter(files.map(Result::unwrap).filter(|file| !file.ends_with("tests.rs")));
        assert!(!files.is_empty(), "{folder}");
        for file in files {
            let source = fs::read_to_string(&file).unwrap();
            assert!(!reads.is_match(source.split("#[cfg(test)]").next().unwrap()), "{}", file.display());
        }
    }
}
