//! The rules of layering.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::error::Result;
use crate::ops::tests::seeded;

const BASE: &str = "name = 'base'
[target]
source = 'owner/model'
[prune]
keep = 2
by = 'importance'
[data]
kind = 'prompts'
path = '../rows.jsonl'
prompt_column = 'q'
max_new_tokens = 9
[loss.kl]
temperature = 2
[optimizer.adamw]
lr = 1
[train]
epochs = 2
[eval]
path = 'held.jsonl'
every = 3
";

struct Folder(tempfile::TempDir);

impl Folder {
    /// `child.toml`, which extends `parents/base.toml`.
    fn new(child: &str) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("parents/base.toml", BASE);
        folder.write("child.toml", &format!("extends = 'parents/base.toml'\n{child}"));
        folder
    }

    fn write(&self, name: &str, text: &str) {
        crate::io::atomic::write(&self.0.path().join(name), text).unwrap();
    }

    fn load(&self, overrides: &Overrides) -> Result<Recipe> {
        Ok(Recipe::load(&self.0.path().join("child.toml"), overrides)?.0)
    }

    fn values(&self, set: &[&str]) -> Value {
        json!(self.load(&sets(set)).unwrap())
    }
}

fn sets(set: &[&str]) -> Overrides {
    Overrides { set: set.iter().map(|text| text.to_string()).collect(), ..Overrides::default() }
}

#[test]
fn later_layers_win_and_paths_follow_their_file() {
    let folder = Folder::new("seed = 1\n[optimizer.adamw]\nlr = 2\neps = 3\nweight_decay = 4");
    let overrides =
        sets(&["seed=2", "optimizer.adamw.eps=1e-4", "seed=3", "description=2024", "data.order=random"]);
    let recipe = json!(folder.load(&overrides).unwrap());
    let adamw = &recipe["optimizer"]["adamw"];
    assert_eq!([&adamw["lr"], &adamw["eps"], &adamw["weight_decay"]], [2.0, 1e-4, 4.0]);
    assert_eq!(
        json!([recipe["seed"], recipe["name"], recipe["description"], recipe["data"]["order"]]),
        json!([3, "child", "2024", "random"])
    );
    let root = folder.0.path().canonicalize().unwrap();
    assert_eq!(recipe["data"]["path"], json!(root.join("rows.jsonl")));
    assert_eq!(recipe["eval"]["path"], json!(root.join("parents/held.jsonl")));
    assert_eq!(recipe["target"]["source"], "owner/model");
    assert_eq!(
        folder.values(&["data.path=x"])["data"]["path"],
        json!(std::env::current_dir().unwrap().join("x"))
    );
    assert_eq!(
        folder.values(&["data.path=~/x"])["data"]["path"],
        json!(std::env::home_dir().unwrap().join("x"))
    );
}

#[test]
fn layers_remove_and_displace() {
    let child = "unset = ['eval.path']\n[loss]\nkl = false\ntotal_variation = {}\n[train]\nsteps = 5\n[data]\nkind = 'chat'";
    let recipe = Folder::new(child).values(&[
        "prune.keep_layers=[1]",
        "eval.speculative=false",
        "train.clip_norm=false",
    ]);
    assert_eq!(
        json!([recipe["eval"]["path"], recipe["eval"]["every"], recipe["eval"]["speculative"]]),
        json!([null, 3, null])
    );
    assert_eq!(
        recipe["loss"],
        json!({"cross_entropy": null, "kl": null, "total_variation": {"weight": 1.0}, "lk": null, "confidence": null, "feature": null, "load_balance": null})
    );
    assert_eq!(
        json!([recipe["train"]["steps"], recipe["train"]["epochs"], recipe["train"]["clip_norm"]]),
        json!([5, null, false])
    );
    assert_eq!(
        json!([recipe["prune"]["keep_layers"], recipe["prune"]["keep"], recipe["prune"]["by"]]),
        json!([[1], null, null])
    );
    assert_eq!(
        json!([recipe["data"]["prompt_column"], recipe["data"]["max_new_tokens"]]),
        json!(["q", null])
    );
}

#[test]
fn mistakes_are_underlined_and_mended() {
    for (child, set, underlined, said) in [
        ("[optimizer.adamw]\nweight_dekay = 1", "", "weight_dekay = 1", "did you mean `weight_decay`?"),
        ("[trian]\nsteps = 1", "", "trian", "did you mean `train`?"),
        ("[train]\nlr = 1", "", "lr = 1", "`optimizer.adamw.lr`"),
        ("[lora]\ndropout = 0.1", "", "dropout = 0.1", "`model.dropout` exists only for the kind"),
        ("[train]\nsteps = '7'", "", "steps = '7'", "remove the quotes"),
        ("[train]\nsteps = 1\nepochs = 1", "", "steps = 1", "exclude each other"),
        ("[train]\nbatch_size = 0", "", "batch_size = 0", "a whole number ≥ 1"),
        ("[optimizer.adamw]\nlr = nan", "", "lr = nan", "a number ≥ 0"),
        ("[optimizer.adamw]\nbetas = [0.9, 1]", "", "betas = [0.9, 1]", "< 1"),
        ("[schedule]\nkind = 'cosin'", "", "kind = 'cosin'", "did you mean `cosine`?"),
        ("[schedule]\nfloor = 0.1", "", "floor = 0.1", "`linear`, `cosine`"),
        ("unset = ['eval.pth']", "", "unset = ['eval.pth']", "did you mean `path`?"),
        ("unset = ['optimizer.adamw.lr']", "", "adamw", "`optimizer.adamw.lr` is missing"),
        ("name = '../x'", "", "name = '../x'", "cannot name a folder"),
        ("seed = 1\nseed = 2", "", "seed", "duplicate key"),
        ("", "loss.kl.temprature=2", "loss.kl.temprature=2", "did you mean `temperature`?"),
        ("", "loss.kl.direction=backward", "loss.kl.direction=backward", "`forward`, `reverse`"),
        ("", "prune.keep_layers=0,1", "prune.keep_layers=0,1", "brackets"),
        ("", "data.response_column=a", "data.response_column=a", "does nothing"),
        ("", "seed", "seed", "KEY=VALUE"),
    ] {
        let error = Folder::new(child)
            .load(&sets(&Vec::from_iter([set].into_iter().filter(|set| !set.is_empty()))))
            .unwrap_err();
        let (place, text) = (error.0.place.as_ref().expect(said), format!("{error}; {:?}", error.0.hint));
        assert_eq!(&place.text[place.span.clone()], underlined);
        assert!(text.contains(said), "{text}");
    }
}

#[test]
fn a_parent_is_checked_and_cannot_loop() {
    let folder = Folder::new("");
    folder.write("parents/base.toml", &format!("{BASE}evry = 1"));
    assert!(folder.load(&sets(&["eval=false"])).unwrap_err().0.place.unwrap().origin.ends_with("base.toml"));
    folder.write("parents/base.toml", "extends = ['../child.toml']");
    assert!(folder.load(&sets(&[])).unwrap_err().to_string().contains("extends itself"));
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let folder = Folder::new("");
    let clean = folder.values(&[]);
    folder.write("parents/base.toml", &format!("\u{feff}{}", BASE.replace('\n', "\r\n")));
    assert_eq!(folder.values(&[]), clean);
}

#[test]
fn the_identity_leaves_out_defaults_and_incidentals() {
    let folder = Folder::new("");
    let identity = |set: &[&str]| folder.load(&sets(set)).unwrap().identity();
    let same = [
        "name=x",
        "train.threads=1",
        "train.recompute=true",
        "data.path=y",
        "loss.kl.weight=1",
        "schedule.kind=constant",
    ];
    assert_eq!(identity(&same), identity(&[]));
    assert_eq!(identity(&[])["loss"], json!({"kl": {"temperature": 2.0}}));
    assert_ne!(identity(&["loss.total_variation={}"]), identity(&[]));
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn a_resolved_recipe_loads_as_itself(set in prop::collection::vec(prop::sample::select(vec![
        "train.steps=3", "train.epochs=0.5", "prune.keep=1", "prune.keep_layers=[0,2]", "prune=false", "data.kind=tokenized",
        "data.kind=chat", "data.kind=prompts", "loss=false", "loss.cross_entropy.weight=2", "eval=false", "eval.best.minimize=a",
        "eval.best.maximize=b", "schedule={kind='cosine',floor=0.5}", "schedule.kind=constant", "schedule.warmup_steps=2",
        "schedule.warmup_fraction=0.1", "model.source=./m", "data.holdout=0.25", "data.path=['a','https://b/c.csv']",
    ]), 0..9)) {
        let folder = Folder::new("");
        let recipe = folder.load(&sets(&set)).unwrap();
        folder.write("child.toml", &recipe.stored_in(folder.0.path(), None).unwrap());
        assert_eq!(folder.values(&[]), json!(recipe));
    }
}
