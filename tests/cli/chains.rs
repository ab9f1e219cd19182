//! Recipes, runs and sweeps as the models of other recipes.

use serde_json::{Value, json};

use crate::support::*;

const REST: &str = "data = { kind = 'tokenized', path = 'rows.jsonl', holdout = 4 }
optimizer.adamw.lr = 1e-3
train = { steps = 3, batch_size = 4 }
";

/// `recipe.toml` pretrains, `tune.toml` goes on from it, and `draft.toml` drafts for that.
pub fn project() -> Project {
    let project = Project::scratch("");
    project.edit("recipe.toml", "num_hidden_layers = 1", "num_hidden_layers = 3");
    project.write("tune.toml", format!("model.source = 'recipe.toml'\n{REST}"));
    project.write("draft.toml", format!("target.source = 'tune.toml'\nmodel.kind = 'eagle3'\n{REST}"));
    project
}

fn counts(project: &Project) -> [usize; 3] {
    ["recipe", "tune", "draft"].map(|name| project.list(&format!("results/{name}")).len())
}

fn plan(project: &Project, arguments: &str) -> Value {
    project.command(&format!("plan {arguments} --json")).expect(0, &[]).json()
}

#[test]
fn one_command_runs_what_is_missing_and_a_change_only_what_depends_on_it() {
    let project = project();
    let before = plan(&project, "draft.toml");
    assert_eq!([&before["parents"][0]["name"], &before["parents"][1]["name"]], ["recipe", "tune"]);
    assert!(before["id"].is_null() && before["parents"][1]["id"].is_null() && before["total"]["steps"] == 10);
    assert!(
        project.command("plan draft.toml").stdout.contains("Total, including the parents")
            && !project.path("results").exists()
    );

    project
        .command("draft.toml")
        .expect(0, &["the weights of `source` have been trained on 4 of the 4 held-out"]);
    let draft = project.folder_after("draft.toml");
    let after = plan(&project, "draft.toml");
    assert!(
        counts(&project) == [1; 3]
            && after["total"]["steps"] == 0
            && after["parameters"] == before["parameters"]
    );
    let (tune, id) = (after["parents"][1]["folder"].as_str().unwrap(), &after["parents"][1]["id"]);
    assert_eq!(
        project.json(&format!("{draft}/lock.json"))["parents"]["target"],
        json!({ "name": "tune", "id": id })
    );
    for name in [tune, &format!("{tune}/model"), &id.as_str().unwrap()[..7]] {
        assert_eq!(plan(&project, &format!("draft.toml --set target.source={name}"))["id"], after["id"]);
    }

    // Flags do not pass upstream.
    project.command("draft.toml --set train.steps=2").expect(0, &[]);
    assert_eq!(counts(&project), [1, 1, 2]);
    project.edit("tune.toml", "1e-3", "2e-3");
    project.command("draft.toml").expect(0, &[]);
    assert_eq!(counts(&project), [1, 2, 3]);
    project.edit("recipe.toml", "1e-2", "2e-2");
    project.command("draft.toml").expect(0, &[]);
    assert_eq!(counts(&project), [2, 3, 4]);
    assert!(!project.command("draft.toml").expect(0, &["already finished"]).stderr.contains("parent"));
}

#[test]
fn a_bad_chain_is_refused_before_anything_trains() {
    let project = project();
    project.command("draft.toml --set model.target_layers=[0,1,9]").expect(2, &["target_layers"]);
    project.write("broken.jsonl", "{");
    project.command("draft.toml --set data.path=broken.jsonl").expect(2, &["broken.jsonl"]);
    project.command("draft.toml --set target.source=lost.toml").expect(2, &["cannot read lost.toml"]);
    project.edit("recipe.toml", "kind = 'llama',", "kind = 'llama', init = 'tune.toml',");
    project
        .command("draft.toml")
        .expect(2, &["cycle: tune.toml, which builds on recipe.toml, which builds on tune.toml"]);
    project.edit("recipe.toml", "init = 'tune.toml'", "iniit = 1");
    project.command("draft.toml").expect(2, &["unknown key `model.iniit`", "recipe.toml:1"]);
    assert!(!project.path("results").exists());
    project.edit("recipe.toml", "iniit = 1,", "");
    project.edit("recipe.toml", "1e-2", "1e30");
    project.command("draft.toml").expect(1, &["the parent recipe.toml: ", "non-finite"]);
}

#[test]
fn a_stopped_parent_resumes_and_a_lost_model_is_written_again() {
    let project = project();
    project.edit("recipe.toml", "steps = 4", "steps = 300");
    let parent = plan(&project, "recipe.toml")["folder"].as_str().unwrap().to_owned();
    let mut child = project.spawn("tune.toml");
    wait_for(&mut child, || project.logged_lines(&parent) > 2);
    signal(&child, "TERM");
    Outcome::of(child).expect(143, &[]);
    assert!(plan(&project, "tune.toml")["parents"][0]["estimate"]["steps"].as_u64() < Some(299));
    project.command(&format!("tune.toml --set model.source={parent}")).expect(2, &["has not finished"]);
    project.command("tune.toml").expect(0, &["resuming from step"]);
    project.remove(&format!("{parent}/model"));
    project.command("tune.toml").expect(0, &["resuming from step 300", "already finished"]);
}

#[test]
fn a_sweep_stands_for_its_best_trial_and_an_axis_chooses_among_parents() {
    let project = project();
    project.write(
        "rates.toml",
        "extends = 'recipe.toml'\nexport.model = false\nsweep.grid.'optimizer.adamw.lr' = [1e-5, 1e-2]",
    );
    project.edit("tune.toml", "recipe.toml", "rates.toml");
    assert_eq!(plan(&project, "tune.toml")["total"]["steps"], 11);
    let tune = project.folder_after("tune.toml");
    let sweep = project.folder_after("rates.toml");
    let best = crate::sweeps::rows(&project, &sweep).remove(0);
    assert_eq!(project.json(&format!("{tune}/lock.json"))["parents"]["model"]["id"], best["trial"]);
    assert!(
        tune.ends_with(
            plan(&project, &format!("tune.toml --set model.source={sweep}"))["id"].as_str().unwrap()
        )
    );

    project.write("other.toml", "extends = 'recipe.toml'\nseed = 1");
    let both = "tune.toml --set sweep.grid.'model.source'=['recipe.toml','other.toml'] --out both";
    project.command(both).expect(0, &["reusing"]);
    let mut sources =
        Vec::from_iter(crate::sweeps::rows(&project, "both").iter().map(|row| row["model.source"].clone()));
    sources.sort();
    assert_eq!(sources, ["other.toml", "recipe.toml"]);
    assert!(project.command("reproduce both").expect(0, &[]).stdout.contains("verdict: bit-identical"));
}

#[test]
fn commands_and_warm_starts_take_recipes_too() {
    let project = project();
    let generate = |model: &str| {
        project.command(&format!("generate {model} --ids 5,6 --max-new-tokens 4")).expect(0, &[]).stdout
    };
    let with_draft = generate("tune.toml --draft draft.toml");
    assert_eq!(with_draft, generate(&project.folder_after("tune.toml")));
    project.write("longer.toml", "extends = 'draft.toml'\nmodel.init = 'draft.toml'");
    project.remove("results");
    project.command("longer.toml").expect(0, &[]);
    assert_eq!(counts(&project), [1; 3]);
}

#[test]
fn a_dry_run_shows_the_jobs_of_the_parents_that_can_start() {
    let project = project();
    project.write("recipe.toml", project.text("recipe.toml") + "launch.kind = 'slurm'");
    let scripts = project.command("draft.toml --dry-run").expect(0, &[]).stdout;
    assert!(
        scripts.matches("#!/bin/sh").count() == 1
            && scripts.contains("results/recipe/")
            && scripts.contains("waits for its parents")
    );
}
